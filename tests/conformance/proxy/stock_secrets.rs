//! A stock program's secrets: placed, collected, checkpointed, and kept from a program that is frozen.

use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Channel;
use serde_json::{Value, json};

use crate::container::*;

const FILE: &str = "/login/token";

fn holding(value: Value) -> Container {
    let secrets = json!({ "TOKEN": { "mode": "rotating", "file": ["login", "token"] } });
    let mut tool = Container::stdio(boot(), json!({ "secrets": secrets }));
    tool.feed(token(value));
    tool
}

fn token(value: impl Into<Value>) -> Value {
    json!({ "TOKEN": value.into() })
}

#[test]
fn a_fixed_secret_goes_to_its_variable_and_its_file_as_text() {
    let secrets = json!({ "KEY": { "mode": "fixed", "env": "API_KEY", "file": ["run", "key"] } });
    let mut tool = Container::stdio(boot(), json!({ "secrets": secrets }));
    for (value, text) in [(json!("a\"b\n"), "a\"b\n"), (json!({ "a": 1 }), r#"{"a":1}"#)] {
        tool.feed(json!({ "KEY": value }));
        assert_eq!(tool.sh(r#"printf %s "$API_KEY"; cat /run/key"#), text.repeat(2));
    }
    let feed = tool.open(Channel::Secrets, json!({ "KEY": "a\0b" }));
    assert!(tool.answer(feed).1.to_string().contains("use `file`"));
}

#[test]
fn a_file_may_be_rewritten_renamed_over_or_deleted_and_created() {
    let mut tool = holding("old".into());
    for (command, new) in [
        ("printf a > token", "a"),
        ("printf b > new; mv new token", "b"),
        ("rm token; printf c > token", "c"),
    ] {
        let command = format!("cd /login; {command}");
        assert_eq!(tool.activity("sh", json!({ "command": command })).1, token(new));
        tool.feed(token(new));
    }
}

#[test]
fn a_value_that_was_fed_as_json_comes_back_as_json() {
    let mut tool = holding(json!({ "r": 1 }));
    let (old, values) = tool.activity("rotate", json!({ "name": FILE, "value": "{\"r\": 2}\n" }));
    assert_eq!((old.as_str(), values), (r#"{"r":1}"#, token(json!({ "r": 2 }))));
}

#[test]
fn an_unchanged_file_comes_back_as_it_was_fed_with_no_checkpoint() {
    let mut tool = holding(" padded\r\n".into());
    let call = tool.call("sh", json!({ "command": "cd /login; cp token new; mv new token" }));
    tool.expect([Active]);
    tool.text(call);
    tool.expect([Inactive(token(" padded\r\n"))]);
}

#[test]
fn a_file_that_holds_no_value_fails_the_collect_and_is_never_checkpointed() {
    for (damage, why) in [
        ("rm token", "is missing"),
        (": > token", "is empty"),
        (r#"printf '{"r":"half-written' > token"#, "was JSON"),
        ("yes | head -c 1048577 > new; mv new token", "larger than 1 MiB"),
        ("rm token; mkfifo token", "not a regular file"),
        ("ln -sf /etc/passwd token", "not a regular file"),
    ] {
        let mut tool = holding(r#"{"r":"old-token"}"#.into());
        let call = tool.call("sh", json!({ "command": format!("cd /login; {damage}") }));
        tool.expect([Active]);
        tool.text(call);
        let error = tool.error();
        assert!(error.contains("TOKEN") && error.contains(why), "{error}");
        assert!(!error.contains("half-written") && !error.contains("old-token"), "{error}");
    }
}

#[test]
fn a_program_that_is_frozen_while_it_saves_a_token_may_finish() {
    let command = "exec > /login/token; \
        (trap 'printf new; exit' CONT; : > /tmp/set; while :; do :; done) & \
        until [ -e /tmp/set ]; do :; done";
    let values = holding("old".into()).activity("sh", json!({ "command": command })).1;
    assert_eq!(values, token("new"));
}

#[test]
fn a_feed_follows_no_link_that_the_program_left() {
    let secrets = json!({ "KEY": { "mode": "fixed", "file": ["run", "key"] } });
    let mut tool = Container::stdio(boot(), json!({ "secrets": secrets }));
    tool.feed(json!({ "KEY": "first" }));
    tool.sh("ln -sf /shared/a /run/key");
    tool.feed(json!({ "KEY": "second" }));
    assert_eq!(tool.sh("cat /run/key; ls /shared"), "second");
}

#[test]
fn a_checkpoint_precedes_the_answer_of_the_call_that_rotated() {
    let mut tool = holding("token-0".into());
    for turn in 1..=20 {
        let new = token(format!("token-{turn}"));
        let call = tool.call("rotate", json!({ "name": FILE }));
        tool.expect([Active, Checkpoint(new.clone())]);
        tool.text(call);
        tool.expect([Inactive(new.clone())]);
        tool.feed(new);
    }
}

#[test]
fn a_finished_change_is_checkpointed_in_the_middle_of_a_call() {
    let mut tool = holding("old".into());
    let command = "printf a > /login/token; until [ -e /shared/go ]; do sleep .01; done; \
                   printf b > /login/new; mv /login/new /login/token; sleep 999";
    tool.call("sh", json!({ "command": command }));
    tool.expect([Active, Checkpoint(token("a"))]);
    tool.touch("go");
    tool.expect([Checkpoint(token("b"))]);
}

#[test]
fn every_process_is_frozen_from_the_collect_until_fed_and_the_same_feed_replaces_none() {
    let mut tool = holding("token-1".into());
    let (instance, values) = tool.activity("instance", json!({}));
    tool.feed(values);
    // One that is still being read from the disk is in state D, with its stop pending.
    tool.sh("setsid sh -c ': > /tmp/set; while :; do :; done' >/dev/null & \
             until [ -e /tmp/set ]; do :; done");
    assert_eq!(tool.states(), "TT");
    tool.feed(token("token-1"));
    assert!(!tool.states().contains('T'));
    let rotated = tool.activity("rotate", json!({ "name": FILE })).1;
    tool.feed(rotated);
    assert_eq!(tool.activity("instance", json!({})).0, instance);
}

#[test]
fn a_feed_that_differs_replaces_every_process_and_notifications_go_on() {
    let mut tool = holding("mine".into());
    let notifications = tool.open(Channel::Notifications, Value::Null);
    tool.sh("(trap ': > /shared/woke' CONT TERM; : > /tmp/set; while :; do :; done) >/dev/null & \
             until [ -e /tmp/set ]; do :; done");
    tool.feed(token("another's"));
    assert_eq!((tool.states(), tool.shared("woke").exists()), (String::new(), false));
    assert_eq!(tool.activity("secret", json!({ "name": FILE })).0, "another's");

    tool.feed(token("a third"));
    tool.call("block", json!({}));
    tool.expect([Active]);
    tool.call("notify", json!({}));
    let seen = [(); 3].map(|()| tool.next());
    let changed = json!({ "method": "notifications/tools/list_changed" });
    assert!(seen.contains(&Reply(notifications, 0, changed)), "{seen:?}");
}

#[test]
fn a_repeated_feed_does_not_undo_a_rotation() {
    let mut tool = holding("token-1".into());
    let slow = tool.call("block", json!({ "until": "/shared/go" }));
    let call = tool.call("rotate", json!({ "name": FILE }));
    tool.expect([Active, Checkpoint(token("token-2"))]);
    tool.text(call);
    tool.feed(token("token-1"));
    tool.touch("go");
    tool.text(slow);
    tool.expect([Inactive(token("token-2"))]);
}

#[test]
fn a_program_that_dies_in_an_activity_is_still_collected_from() {
    let mut tool = holding("old".into());
    let call = tool.call("sh", json!({ "command": "printf new > /login/token; kill -9 $PPID" }));
    tool.expect([Active, Checkpoint(token("new"))]);
    assert_eq!(tool.answer(call).0, 1);
    tool.expect([Inactive(token("new")), Finish]);
    assert_eq!(tool.status(), 137);
}

#[test]
fn a_held_exchange_is_undelivered_when_the_frozen_program_is_killed() {
    let mut tool = holding("old".into());
    tool.activity("echo", json!({}));
    let held = tool.call("echo", json!({}));
    tool.expect([Active]);
    let program = rustix::process::Pid::from_raw(tool.processes()[1] as i32).unwrap();
    rustix::process::kill_process(program, rustix::process::Signal::KILL).unwrap();
    assert_eq!(tool.answer(held).1["code"], McpError::UNDELIVERED);
    tool.expect([Inactive(token("old")), Finish]);
}

#[test]
fn a_last_checkpoint_ends_the_program_and_takes_no_more_feeds() {
    let mut tool = holding("old".into());
    tool.call("sh", json!({ "command": "printf new > /login/token; while :; do :; done" }));
    tool.expect([Active, Checkpoint(token("new"))]);
    let last = tool.open(Channel::Checkpoint, Value::Null);
    assert_eq!(tool.answer(last), (0, token("new")));
    let feed = tool.open(Channel::Secrets, token("new"));
    assert_eq!(tool.answer(feed).0, 1);
    assert_eq!(tool.states(), "");
}
