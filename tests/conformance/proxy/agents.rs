//! `agents::begin`: the queue, the loop and the door.

use purser_wire::payload::{Kind, outcome};
use purser_wire::tags::Channel;
use purser_wire::{Frame, FrameType};
use serde_json::{Value, json};

use crate::container::*;

const DELIVERED: (u8, Value) = (0, Value::Null);
const DEQUEUED: (u8, Value) = (1, Value::Null);
const BLOCK: &str = r#"do block {"until":"/shared/go"}"#;

/// A stock agent whose message is a shell script.
fn shell(members: Value) -> Container {
    Container::start(Kind::Agent, boot()).begun(entry("command".into(), json!(["sh"]), members))
}

fn native(arguments: Value) -> Container {
    Container::native(Kind::Agent).begun(arguments)
}

fn user(key: &str, text: &str) -> Seen {
    Chunk(json!({ "type": "user_text_content", "key": key, "text": text }))
}

fn says(text: &str) -> Seen {
    Chunk(json!({ "type": "assistant_text_content", "text": text }))
}

impl Container {
    fn enqueue(&mut self, key: &str, text: &str) -> u32 {
        let message = json!({ "key": key, "content": [{ "type": "text", "text": text }] });
        self.open(Channel::Enqueue, message)
    }

    #[track_caller]
    fn expect_loop(&mut self, enqueue: u32, key: &str, text: &str) {
        self.expect([Active]);
        assert_eq!(self.answer(enqueue), DELIVERED);
        self.expect([user(key, text)]);
    }

    #[track_caller]
    fn start_loop(&mut self, text: &str) {
        let enqueue = self.enqueue("k", text);
        self.expect_loop(enqueue, "k", text);
    }

    #[track_caller]
    fn fatal(&mut self) -> Value {
        match self.next() {
            Chunk(mut chunk) if chunk["is_fatal"] == true => chunk["message"].take(),
            other => panic!("{other:?} is not fatal"),
        }
    }
}

#[test]
fn begun_carries_the_dependencies_and_secrets_of_a_native_agent_and_of_a_stock_ones_entry() {
    let declared = json!({ "dependencies": [{ "type": "service" }], "secrets": { "K": "fixed" } });
    assert_eq!(Container::native(Kind::Agent).begin(declared.clone()), Begun(declared.clone()));
    let secrets = json!({ "K": { "mode": "fixed", "env": "K" } });
    let members = json!({ "dependencies": declared["dependencies"], "secrets": secrets });
    let arguments = entry("command".into(), json!(["cat"]), members);
    assert_eq!(Container::start(Kind::Agent, boot()).begin(arguments), Begun(declared));
}

#[test]
fn a_declaration_that_cannot_be_read_refuses_the_begin() {
    for declared in [json!({ "secrets": { "K": "other" } }), json!({ "dependencies": 1 })] {
        let mut agent = Container::native(Kind::Agent);
        agent.request_begin(SCOPE, declared);
        assert!(agent.error().contains("answer to /register"));
    }
}

#[test]
fn a_loop_is_active_then_the_fates_then_the_chunks_then_inactive() {
    for (mut agent, text) in [(native(json!({})), "hi"), (shell(json!({})), "printf hi")] {
        for _ in 0..2 {
            agent.start_loop(text);
            agent.expect([says("hi"), Inactive(json!({}))]);
        }
    }
}

#[test]
fn the_gate_holds_messages_so_active_follows_fed_and_those_that_wait_start_one_loop_in_order() {
    let mut agent = native(json!({ "secrets": { "TOKEN": "rotating" } }));
    let rotate = r#"do rotate {"name":"TOKEN"}"#;
    for _ in 0..2 {
        let waiting = [agent.enqueue("a", rotate), agent.enqueue("b", "two")];
        agent.expect_nothing();
        agent.feed(json!({ "TOKEN": "t1" }));
        agent.expect([Active]);
        assert_eq!(waiting.map(|enqueue| agent.answer(enqueue)), [DELIVERED; 2]);
        agent.expect([user("a", rotate), user("b", "two"), says("t1"), says("two")]);
        agent.expect([Inactive(json!({ "TOKEN": "t2" }))]);
    }
}

#[test]
fn a_refused_run_is_no_loop_and_every_message_gets_its_error_without_any_value() {
    let mut agent = native(json!({ "secrets": { "KEY": "fixed" } }));
    let waiting = [agent.enqueue("a", "refuse bad key-value"), agent.enqueue("b", "two")];
    agent.feed(json!({ "KEY": "key-value" }));
    for enqueue in waiting {
        assert_eq!(agent.answer(enqueue), (2, json!({ "kind": "agent", "error": "bad [secret]" })));
    }
    agent.start_loop(r#"do fail {"text":"key-value"}"#);
    assert_eq!(agent.fatal(), json!({ "error": "[secret]" }));
}

#[test]
fn a_running_loop_is_offered_messages_and_one_that_it_misses_starts_the_next() {
    let mut agent = native(json!({}));
    agent.start_loop(BLOCK);
    let offers = ["taken", "refuse no", "miss", "later"].map(|text| agent.enqueue(text, text));
    assert_eq!(agent.answer(offers[0]), DELIVERED);
    assert_eq!(agent.answer(offers[1]).0, 2);
    agent.await_output("offer missed");
    agent.touch("go");
    agent.expect([says("released"), user("taken", "taken"), says("taken"), Inactive(json!({}))]);
    agent.expect([Active]);
    assert_eq!([agent.answer(offers[2]), agent.answer(offers[3])], [DELIVERED; 2]);
    agent.expect([user("miss", "miss"), user("later", "later")]);
}

#[test]
fn a_dequeue_clears_the_proxys_queue_and_then_the_programs() {
    let mut agent = native(json!({}));
    agent.start_loop(BLOCK);
    let (offered, waiting) = (agent.enqueue("x", "hold"), agent.enqueue("x", "waits"));
    agent.await_output("holding");
    let dequeue = agent.open(Channel::Dequeue, json!({ "key": "x" }));
    assert_eq!(agent.answer(waiting), DEQUEUED);
    let seen = [(); 4].map(|()| agent.next());
    assert!(seen.contains(&Reply(offered, 1, Value::Null)), "{seen:?}");
    assert!(seen.contains(&Reply(dequeue, 0, Value::Null)), "{seen:?}");
    let again = agent.open(Channel::Dequeue, json!({ "key": "x" }));
    assert_eq!(agent.answer(again), (1, Value::Null));
}

#[test]
fn a_native_agent_that_dies_in_a_loop_fails_it_and_ends_the_scope() {
    let mut agent = native(json!({}));
    agent.start_loop(r#"do exit {"status":5}"#);
    assert_eq!(agent.fatal()["output"][1], "exiting");
    agent.expect([Inactive(json!({})), Finish]);
    assert_eq!(agent.status(), 5);
}

#[test]
fn a_stock_agent_takes_one_message_a_loop_and_those_that_wait_can_be_withdrawn() {
    let mut agent = shell(json!({}));
    agent.start_loop("printf early; until [ -e /shared/go ]; do sleep .01; done");
    agent.expect([says("early")]);
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|key| agent.enqueue(key, "true"));
    let dequeue = agent.open(Channel::Dequeue, json!({ "key": "a" }));
    assert_eq!([agent.answer(a), agent.answer(dequeue)], [DEQUEUED, (0, Value::Null)]);
    agent.cancel(b);
    agent.touch("go");
    for (enqueue, key) in [(c, "c"), (d, "d")] {
        agent.expect([Inactive(json!({}))]);
        agent.expect_loop(enqueue, key, "true");
    }
}

#[test]
fn a_command_reads_every_text_block_and_is_refused_any_other() {
    let arguments = entry("command".into(), json!(["cat"]), json!({}));
    let mut agent = Container::start(Kind::Agent, boot()).begun(arguments);
    let text = json!({ "type": "text", "text": "é".repeat(200_000) });
    let image = agent.open(Channel::Enqueue, json!({ "key": "k", "content": [text, {}] }));
    assert_eq!(agent.answer(image).0, 2);
    let empty = agent.open(Channel::Enqueue, json!({ "key": "k", "content": [] }));
    agent.expect([Done(empty)]);

    let both = agent.open(Channel::Enqueue, json!({ "key": "k", "content": [text, text] }));
    let text = text["text"].as_str().unwrap();
    agent.expect_loop(both, "k", text);
    agent.expect([user("k", text)]);
    let mut reply = String::new();
    while let Chunk(chunk) = agent.next() {
        reply += chunk["text"].as_str().unwrap();
    }
    assert!(reply == format!("{text}\n{text}"));
}

#[test]
fn a_command_that_fails_is_a_fatal_notification_and_the_container_lives_on() {
    let mut agent = shell(json!({ "secrets": { "KEY": { "mode": "fixed", "env": "KEY" } } }));
    for status in [3, 4] {
        agent.feed(json!({ "KEY": "key-value" }));
        agent.start_loop(&format!("echo bad $KEY >&2; exit {status}"));
        let failure = agent.fatal();
        assert_eq!(failure["status"], status);
        assert_eq!(failure["output"], json!(["bad [secret]"]));
        agent.expect([Inactive(json!({}))]);
    }
}

#[test]
fn a_child_that_holds_standard_output_does_not_hang_the_message() {
    let mut agent = shell(json!({}));
    agent.start_loop("(until [ -e /shared/go ]; do sleep .01; done; echo late) & printf done");
    agent.expect([says("done"), Inactive(json!({}))]);
    agent.touch("go");
    agent.await_output("late");
}

#[test]
fn a_commands_rotation_survives_its_failure() {
    let secrets = json!({ "LOGIN": { "mode": "rotating", "file": ["home", "auth"] } });
    let mut agent = shell(json!({ "secrets": secrets }));
    agent.feed(json!({ "LOGIN": "old" }));
    agent.start_loop("printf new > /home/auth; exit 1");
    let seen = [(); 3].map(|()| agent.next());
    assert!(seen.contains(&Checkpoint(json!({ "LOGIN": "new" }))), "{seen:?}");
    assert_eq!(seen[2], Inactive(json!({ "LOGIN": "new" })));
}

#[test]
fn an_agents_call_at_its_door_is_a_channel_of_the_proxys() {
    let arguments = entry("command".into(), python("mcp_call"), json!({}));
    let mut agent = Container::start(Kind::Agent, boot()).begun(arguments);
    agent.start_loop(r#"time_now {"zone":"UTC"}"#);
    let Opened(channel, CALL, params) = agent.next() else { panic!("no call") };
    assert_eq!(params, json!({ "name": "time_now", "arguments": { "zone": "UTC" } }));
    let result = outcome::ok(br#"{"content":[{"type":"text","text":"noon"}]}"#);
    agent.send(Frame::new(FrameType::ChannelResponse, SCOPE, channel, result));
    agent.send(Frame::new(FrameType::ChannelResponseFinish, SCOPE, channel, ""));
    agent.expect([says("noon"), Inactive(json!({}))]);

    let mut agent = shell(json!({}));
    agent.start_loop("printf $PURSER_MCP_URL");
    agent.expect([says("http://127.0.0.1:80/mcp")]);
}
