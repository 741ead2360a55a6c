//! The actors' lines, by which operators watch a daemon.

use serde_json::{Value, json};

use crate::harness::{Purser, Signal, assert_says, wait_until};

const CONFIG: &str = "
    [tools.box]
    $TOOL
    [agents.coder]
    $AGENT
    tools = ['box']";

#[test]
fn a_text_line_names_its_actor_its_tool_its_run_and_the_reason() {
    let purser = Purser::start(CONFIG, &[]);
    let run = purser.running("box").run.unwrap();
    purser.call("coder", "box_exit", json!({ "status": 5 })).fails(1, &[]);
    wait_until("the line", || purser.daemon().stderr().contains("status 5"));
    let log = purser.daemon().stderr();
    let line = log.lines().find(|line| line.contains("status 5")).unwrap();
    assert_says(line, &["WARN", "service_tool", "coder/box", &run[..8], "exiting"]);
    assert_eq!(purser.daemon().stdout(), "");
}

#[test]
fn json_lines_tell_each_change_of_state_and_each_call_once() {
    let mut purser = Purser::start(&format!("log.format = 'json'\n{CONFIG}"), &[]);
    purser.send("coder", "for n in 1 2 3 4 5; do ask box_instance; done").ok();
    let (agent, tool) = (purser.agent("coder").run, purser.running("box").run);
    let log = purser.down(Signal::TERM);
    let records: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();

    for (actor, run) in [("agent", agent), ("service_tool", tool)] {
        let own = records.iter().filter(|it| it["actor"] == actor && it["level"] == "info");
        let told: Vec<_> = own.map(|it| json!([it["agent"], it["run"], it["message"]])).collect();
        let states = ["starting", "running", "stopped: the daemon is shutting down"];
        assert_eq!(told, states.map(|message| json!(["coder", run, message])), "{log}");
    }
    let (calls, others): (Vec<_>, Vec<_>) = records.iter().partition(|it| it["origin"] == "call");
    assert!(calls.len() == 5 && others.len() < 20, "{log}");
    assert!(calls.iter().all(|it| it["agent"] == "coder" && it["tool"] == "box"), "{log}");
}

#[test]
fn logs_shows_a_containers_output_as_text_follows_it_and_outlasts_the_daemon() {
    let mut purser = Purser::start(CONFIG, &[]);
    let follower = purser.run(&["logs", "box", "-f"]);
    purser.call("coder", "box_print", json!({ "text": "from the tool \u{1b}[2J" })).ok();
    purser.send("coder", "echo from the agent >&2").ok();
    wait_until("the line to be followed", || follower.stdout().contains("| from the tool"));
    purser.down(Signal::TERM);

    let of_tool = purser.run(&["logs", "box"]).ok();
    assert_says(&of_tool, &["running", "| from the tool"]);
    assert!(!of_tool.contains("from the agent") && !of_tool.contains('\u{1b}'), "{of_tool}");
    assert_says(&purser.run(&["logs", "coder"]).ok(), &["| from the agent"]);
}
