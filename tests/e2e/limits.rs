//! The table of `docs/limits.md`: what is within a limit passes, and what is past it is told so.

use std::time::{Duration, Instant};

use purser_wire::MAX_MESSAGE;
use serde_json::{Value, json};

use crate::declared::template;
use crate::harness::{Purser, Signal, assert_says, wait_for, wait_until};

const TOOLS: &str = "
    [tools.box]
    $TOOL
    [tools.bad]
    $HOSTILE_TOOL
    scope = 'global'
    [agents.editor]
    tools = ['box', 'bad']
    [agents.other]
    tools = ['bad']";

const STOP_TIME: Duration = Duration::from_secs(86);

#[test]
fn a_message_of_32_mib_passes_both_ways_and_one_past_the_limit_is_refused_unread() {
    let purser = Purser::start(TOOLS, &[]);
    let text = "0123456789abcdef".repeat(2 << 20);
    let echo = purser.run(&["call", "editor", "box_echo", "-"]);
    assert!(echo.input(&format!(r#"{{"text":"{text}"}}"#)).ok() == text);

    let controls = "\0".repeat(MAX_MESSAGE / 6 + 1);
    purser.run(&["send", "editor"]).input(&controls).fails(2, &["limit of 64 MiB"]);

    assert_says(&purser.post("editor", MAX_MESSAGE + 1, ""), &["413", "limit of 64 MiB"]);
}

#[test]
fn arguments_and_results_nest_to_any_depth_and_a_deep_schema_or_error_spoils_nothing_else() {
    let purser = Purser::start(TOOLS, &[]);
    purser.running("box");
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let call = purser.run(&["call", "editor", "bad_mirror", "-"]);
    assert!(call.input(&format!(r#"{{"a":{deep}}}"#)).ok().parse::<usize>().unwrap() > deep.len());
    assert!(purser.run(&["call", "editor", "bad_deep", "--json"]).ok().contains(&deep));
    purser.logged("\"tangle\" is left out, because it nests deeper than 120 levels");
    let tools = purser.run(&["tools", "editor"]).ok();
    assert!(tools.contains("box_echo") && !tools.contains("bad_tangle"), "{tools}");
    purser.call("editor", "bad_tangle", json!({})).fails(1, &["tangled", "limit of 64"]);

    let long = format!("box_{}", "x".repeat(8 << 10));
    purser.call("editor", &long, json!({})).fails(1, &["name is longer than the limit of 8 KiB"]);
}

#[test]
fn a_request_past_an_agents_limit_is_refused_at_once_until_another_ends() {
    let mut purser = Purser::new(TOOLS);
    purser.write("shared/tangle", "0");
    purser.up();
    purser.running("bad");
    let mut client = purser.run(&["-c", "purser.toml", "mcp", "editor"]);
    let call = |id: u32, name: &str| {
        let params = json!({ "name": name });
        format!(
            "{}\n",
            json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params})
        )
    };
    client.write(&(1..=1025).map(|id| call(id, "bad_never")).collect::<String>());
    wait_until("the refusal", || client.stdout().ends_with('\n'));
    assert_eq!(client.stdout().lines().count(), 1);
    assert_says(&client.stdout(), &["1024 requests in flight", "wait for an answer"]);
    assert_says(&purser.run(&["tools", "other"]).ok(), &["bad_tangle"]);

    drop(client);
    wait_until("room for a call", || purser.call("editor", "box_echo", json!({})).wait().success());
    purser.call("other", "bad_mirror", json!({})).ok();
}

#[test]
fn a_declaration_past_a_limit_is_the_runs_error_and_starts_nothing() {
    let purser = Purser::start("[agents.coder]\n$HOSTILE_AGENT", &[]);
    let image = json!({ "digest": format!("sha256:{}", "0".repeat(64)) });
    let tools = |count: usize, memory: u64| -> Vec<Value> {
        (0..count).map(|n| template(&image, json!({ "arguments": n, "memory": memory }))).collect()
    };
    let with = |arguments: Value| vec![template(&image, json!({ "arguments": arguments }))];
    for (dependencies, reason) in [
        (tools(65, 16 << 20), "more than 64 tools"),
        (tools(5, 1 << 30), "5.0 GiB of memory in all, above the agent's own 4.0 GiB"),
        (with("x".repeat(1 << 20).into()), "limit of 1 MiB"),
        (with(vec![0; 10_000].into()), "limit of 10000 values"),
        (with((0..65).fold(json!(0), |inner, _| json!([inner]))), "deeper than the limit of 64"),
    ] {
        purser.write("shared/registration", &json!({ "dependencies": dependencies }).to_string());
        purser.send("coder", "hello").fails(1, &["coder did not start", reason]);
        assert!(purser.ps().tools.is_empty());
    }
}

#[test]
fn output_past_the_rate_is_dropped_and_counted_and_a_long_line_is_cut() {
    let purser = Purser::start(TOOLS, &[]);
    let print = |text: &str, times: u64| {
        purser.call("editor", "box_print", json!({ "text": text, "times": times })).ok();
    };
    print("chatter", 200_000);
    print(&"long".repeat(10_000), 1);
    let long = purser.logged("longlong");
    assert!(long["message"].as_str().is_some_and(|it| it.len() <= 8 << 10 && it.ends_with('…')));

    let journal = purser.journal();
    let messages = || journal.iter().map(|record| record["message"].as_str().unwrap());
    let kept = messages().filter(|message| *message == "chatter").count();
    let dropped =
        messages().filter_map(|it| it.strip_suffix(" lines dropped")?.parse::<usize>().ok());
    assert_eq!(kept + dropped.sum::<usize>(), 200_000);
    assert!(kept < 100_000, "{kept}");
}

#[test]
fn a_stop_lets_a_call_in_flight_finish_and_takes_its_rotation_back() {
    let mut purser = Purser::start(
        "[tools.box]
        $TOOL
        secrets.LOGIN = { mode = 'rotating', file = '/login/token' }
        [agents.editor]
        tools = ['box']
        bind.LOGIN = 'login'",
        &[("login", "token-0")],
    );
    let script = "touch /shared/begun; until [ -e /shared/go ]; do sleep 0.01; done
        printf token-1 >/login/token; echo finished";
    let call = purser.sh("editor", "box", script);
    purser.wait_for_file("shared/begun");
    let go = purser.path("shared/go");
    purser.down_while(Signal::TERM, |daemon| {
        wait_until("the stop to begin", || daemon.stderr().contains("shutting down on SIGTERM"));
        std::fs::write(go, "").unwrap();
    });
    assert_eq!((call.ok(), purser.vault_get("login")), ("finished".into(), "token-1".into()));
}

#[test]
fn a_stop_ends_in_time_and_keeps_a_rotation_that_waits_behind_a_reply_that_nobody_reads() {
    let mut purser = Purser::start(
        "[agents.coder]
        $AGENT
        secrets.LOGIN = { mode = 'rotating', file = '/login/token' }
        bind.LOGIN = 'login'",
        &[("login", "token-0")],
    );
    // Each byte takes six in a chunk.
    let script = "after() { until [ -e /shared/$1 ]; do sleep 0.05; done; }; touch /shared/begun
        after stalled; cat /dev/zero &
        after full; printf token-1 >/login/token; touch /shared/rotated; wait";
    let reader = purser.send("coder", script);
    purser.wait_for_file("shared/begun");
    reader.process().signal(Signal::STOP);
    purser.write("shared/stalled", "");

    let container = purser.agent("coder").process();
    let cat = wait_for("the flood", || {
        container.descendants().into_iter().find(|it| it.file("comm") == "cat\n")
    });
    let written = || cat.file("io").split_whitespace().nth(3).unwrap().parse::<u64>().unwrap();
    let mut last = 0;
    wait_until("the link to be full", || {
        std::mem::replace(&mut last, written()) == last && last > (120 << 20) / 6
    });
    purser.write("shared/full", "");
    purser.wait_for_file("shared/rotated");

    let began = Instant::now();
    let log = purser.down(Signal::TERM);
    assert!(began.elapsed() < STOP_TIME && !log.contains("not stopped in time"), "{log}");
    assert_eq!(purser.vault_get("login"), "token-1");
}
