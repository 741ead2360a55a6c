//! The command line, from a first run on.

use std::fs;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};

use serde_json::json;

use crate::harness::{Purser, Signal, assert_says, wait_until};

const CONFIG: &str = "
    [tools.box]
    $TOOL
    [agents.coder]
    $AGENT
    tools = ['box']
    [agents.editor]";

#[test]
fn the_demo_shows_a_call_a_placeholder_a_rotation_a_return_and_a_retirement_and_leaves_nothing() {
    let purser = Purser::empty();
    let tour = purser.run(&["demo"]).ok();
    assert_says(&tour, &["\n5\n", "token-2", "spent 2, issued 3", "retired"]);
    assert_says(&tour, &["got the real key", "got only the placeholder ghp_"]);
    let left: Vec<_> = fs::read_dir(purser.path("")).unwrap().flatten().collect();
    assert_eq!(left.len(), 1, "more than shared/: {left:?}");
}

#[test]
fn the_starter_config_does_what_its_comment_says() {
    let mut purser = Purser::empty();
    purser.run(&["init"]).ok();
    purser.configure(&purser.read("purser.toml"));
    purser.up();
    assert_eq!(purser.send("helper", r#"example_add {"a": 2, "b": 3}"#).ok(), "5");
    assert_eq!(purser.call("editor", "example_echo", json!({ "text": "hello" })).ok(), "hello");
    assert_says(&purser.run(&["tools", "editor"]).ok(), &["example_add", "Adds two numbers"]);
    assert_says(&purser.run(&["ps"]).ok(), &["\nhelper", "\neditor", "└─ example", "running"]);
}

#[test]
fn a_reply_streams_and_a_message_may_come_on_standard_input() {
    let purser = Purser::start(CONFIG, &[]);
    let send =
        purser.send("coder", "echo one; until [ -e /shared/go ]; do sleep 0.02; done; echo two");
    wait_until("the first line", || send.stdout() == "one\n");
    purser.write("shared/go", "");
    assert_eq!(send.ok(), "one\ntwo");
    assert_eq!(purser.run(&["send", "coder"]).input("echo piped").ok(), "piped");
}

#[test]
fn messages_sent_at_once_each_get_their_own_reply_from_one_run() {
    let mut purser = Purser::start(CONFIG, &[]);
    let sends: Vec<_> = (0..8).map(|n| purser.send("coder", &format!("echo {n}"))).collect();
    for (n, send) in sends.into_iter().enumerate() {
        assert_eq!(send.ok(), n.to_string());
    }
    purser.down(Signal::TERM);
    let journal = purser.journal();
    let starts = journal.iter().filter(|it| it["actor"] == "agent" && it["message"] == "starting");
    assert_eq!(starts.count(), 1);
}

#[test]
fn a_message_runs_on_without_its_sender_and_the_next_is_told_what_it_waits_for() {
    let purser = Purser::start("[agents.coder]\n$AGENT", &[]);
    let first = purser.send(
        "coder",
        "cd /shared; touch begun; until [ -e go ]; do sleep 0.05; done; echo done >result",
    );
    purser.wait_for_file("shared/begun");
    first.process().kill();
    let next = purser.send("coder", "cat /shared/result");
    wait_until("the note", || next.stderr().contains("waiting for an earlier message"));
    purser.write("shared/go", "");
    assert_eq!(next.ok(), "done");
}

#[test]
fn stop_ends_a_busy_run_and_tells_its_sender() {
    let purser = Purser::start(CONFIG, &[]);
    let send = purser.send("coder", "trap '' TERM; touch /shared/in; sleep 600");
    purser.wait_for_file("shared/in");
    let container = purser.agent("coder").process();
    purser.run(&["stop", "coder"]).ok();
    assert!(!container.is_alive());
    send.fails(1, &["told to stop"]);

    let agent = purser.agent("coder");
    assert_eq!((&*agent.state, agent.run, agent.pid), ("stopped", None, None));
    purser.run(&["stop", "coder"]).ok();
}

#[test]
fn restart_replaces_the_container_that_it_names_and_no_other() {
    let purser = Purser::start(CONFIG, &[]);
    purser.send("coder", "true").ok();
    let (agent, tool) = (purser.agent("coder"), purser.running("box"));
    purser.run(&["restart", "box"]).ok();
    let replaced = purser.tools("box").remove(0);
    assert!(replaced.state == "running" && replaced.run != tool.run, "{replaced:?}");
    assert_eq!(purser.agent("coder"), agent);

    purser.run(&["restart", "coder"]).ok();
    let restarted = purser.agent("coder");
    assert!(restarted.state == "running" && restarted.run != agent.run, "{restarted:?}");
    assert_eq!(purser.running("box"), replaced);
}

#[test]
fn a_failure_exits_with_1_and_a_mistake_in_the_command_with_2() {
    let purser = Purser::start(CONFIG, &[]);
    purser.call("coder", "box_fail", json!({ "text": "it broke" })).fails(1, &["it broke"]);
    purser.call("coder", "absent_echo", json!({})).fails(1, &["absent", "box"]);
    purser.run(&["call", "coder", "box_echo", "{text}"]).fails(2, &["JSON"]);
    purser.send("editor", "hello").fails(2, &["has no image"]);
    for command in ["send", "tools", "url", "stop", "restart"] {
        purser.run(&[command, "nobody"]).fails(2, &["\"nobody\""]);
    }
    purser.run(&["frobnicate"]).fails(2, &[]);
}

#[test]
fn with_no_daemon_up_a_command_says_how_to_start_one() {
    let mut purser = Purser::start(CONFIG, &[]);
    purser.down(Signal::KILL);
    for command in [&["ps"][..], &["reload"], &["send", "coder", "hi"], &["tools", "coder"]] {
        purser.run(command).fails(1, &["purser up"]);
    }
}

#[test]
fn the_control_socket_is_for_its_owner_alone() {
    let purser = Purser::start("", &[]);
    let entries = fs::read_dir(purser.path(".purser")).unwrap();
    let files = entries.map(|entry| entry.unwrap().metadata().unwrap());
    let sockets = files.filter(|file| file.file_type().is_socket());
    let modes: Vec<_> = sockets.map(|socket| socket.permissions().mode() & 0o777).collect();
    assert_eq!(modes, [0o600]);
}
