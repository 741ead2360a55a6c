//! One test for each rule of `tools::begin`.

use purser_wire::payload::Kind;
use purser_wire::tags::{Channel, Exchange};
use purser_wire::{Frame, FrameType};
use serde_json::{Value, json};

use crate::container::*;

fn tool(arguments: Value) -> Container {
    Container::native(Kind::Tool).begun(arguments)
}

fn with_both_modes() -> Container {
    let mut tool = tool(json!({ "secrets": { "KEY": "fixed", "TOKEN": "rotating" } }));
    tool.feed(json!({ "KEY": "key-value", "TOKEN": "token-1" }));
    tool
}

#[test]
fn the_server_answers_tag_1_with_exactly_one_begun_carrying_the_secrets_by_name_to_mode() {
    let mut tool = Container::native(Kind::Tool);
    let request = r#"{"arguments":{"secrets":{"Z":"rotating","A":"fixed"}},"template":"t"}"#;
    tool.send(Frame::new(FrameType::Request, SCOPE, 0, format!("\x01{request}")));
    let begun = tool.receive().unwrap();
    assert_eq!(begun.payload, "\0{\"secrets\":{\"Z\": \"rotating\", \"A\": \"fixed\"}}");
    tool.expect_nothing();
}

#[test]
fn a_request_that_does_not_decode_is_answered_by_a_finish_that_no_response_precedes() {
    let mut tool = Container::native(Kind::Tool);
    for payload in ["", "\x01", "\x01{\"arguments\":1}", "\x63{}"] {
        tool.send(Frame::new(FrameType::Request, SCOPE, 0, payload));
        tool.expect([Finish]);
    }
    assert_eq!(tool.begin(json!({})), Begun(json!({})));
}

#[test]
fn a_begin_on_a_connection_that_has_begun_is_answered_by_the_error_and_the_first_continues() {
    let mut tool = tool(json!({}));
    tool.request_begin(2, json!({}));
    let frames = [(); 2].map(|()| tool.receive().unwrap());
    assert_eq!(
        frames.map(|frame| (frame.frame_type, frame.scope, frame.payload.first().copied())),
        [(FrameType::Response, 2, Some(1)), (FrameType::ResponseFinish, 2, None)]
    );
    assert_eq!(tool.activity("echo", json!({ "text": "hi" })).0, "hi");
}

#[test]
fn the_server_hands_the_arguments_and_the_template_id_to_the_container() {
    let mut tool = tool(json!({ "lang": "en" }));
    tool.await_output("registered");
    assert_eq!(tool.output, [r#"registered {"arguments": {"lang": "en"}, "template": "t1"}"#]);
}

#[test]
fn a_container_that_refuses_is_answered_in_its_own_words_and_the_connection_has_not_begun() {
    let mut tool = Container::native(Kind::Tool);
    assert_eq!(tool.begin(json!({ "refuse": ["no", 1] })), Error(json!(["no", 1])));
    tool.expect([Finish]);
    let in_plain_text = json!({ "kind": "program", "status": 400, "error": "not so" });
    assert_eq!(tool.begin(json!({ "refuse": "not so" })), Error(in_plain_text));
    tool.expect([Finish]);
    assert_eq!(tool.begin(json!({})), Begun(json!({})));
}

#[test]
fn begun_comes_once_the_container_holds_its_arguments_and_before_any_channel_is_served() {
    let mut tool = Container::native(Kind::Tool);
    tool.request_begin(SCOPE, json!({ "register_after": "/shared/go" }));
    let early = tool.call("echo", json!({}));
    tool.expect([Done(early)]);
    tool.touch("go");
    tool.expect([Begun(json!({}))]);
}

#[test]
fn a_tools_list_of_dependencies_is_not_read_and_not_carried() {
    for dependencies in [json!([{ "type": "service" }]), json!("not even a list")] {
        let begun = Container::native(Kind::Tool).begin(json!({ "dependencies": dependencies }));
        assert_eq!(begun, Begun(json!({})));
    }
}

#[test]
fn from_begun_and_from_every_inactive_an_exchange_is_held_until_fed() {
    let mut tool = tool(json!({ "secrets": { "KEY": "fixed" } }));
    for value in ["first", "second"] {
        let call = tool.call("secret", json!({ "name": "KEY" }));
        tool.expect([Active]);
        tool.expect_nothing();
        tool.feed(json!({ "KEY": value }));
        assert_eq!(tool.text(call), value);
        tool.expect([Inactive(json!({}))]);
    }
}

#[test]
fn a_feed_that_is_not_answered_fed_opens_nothing() {
    let mut tool = tool(json!({ "secrets": { "KEY": "fixed" } }));
    let call = tool.call("secret", json!({ "name": "KEY" }));
    tool.expect([Active]);
    for (values, why) in [(json!({}), "KEY"), (json!({ "KEY": "refuse-this-feed" }), "500")] {
        let feed = tool.open(Channel::Secrets, values);
        let (byte, error) = tool.answer(feed);
        assert!(byte == 1 && error.to_string().contains(why), "{error}");
    }
    let undecodable = tool.open(Channel::Secrets, json!([]));
    tool.expect([Done(undecodable)]);
    tool.feed(json!({ "KEY": "good" }));
    assert_eq!(tool.text(call), "good");
}

#[test]
fn a_program_that_declared_no_secret_is_delivered_to_from_begun_and_from_every_inactive() {
    let mut tool = tool(json!({}));
    for text in ["first", "second"] {
        assert_eq!(tool.activity("echo", json!({ "text": text })), (text.into(), json!({})));
    }
}

#[test]
fn an_exchange_is_one_of_four_channels_from_its_request_to_its_answer() {
    let mut tool = tool(json!({}));
    for (exchange, params, member) in [
        (Exchange::ListTools, Value::Null, "tools"),
        (Exchange::ListResources, Value::Null, "resources"),
        (Exchange::CallTool, json!({ "name": "echo" }), "content"),
        (Exchange::ReadResource, json!({ "uri": "test:greeting" }), "contents"),
    ] {
        let channel = tool.open(Channel::Exchange(exchange), params);
        tool.expect([Active]);
        assert!(tool.answer(channel).1[member].is_array());
        tool.expect([Inactive(json!({}))]);
    }
}

#[test]
fn a_notifications_channel_is_no_exchange() {
    let mut tool = tool(json!({}));
    tool.open(Channel::Notifications, Value::Null);
    tool.expect_nothing();
    assert_eq!(tool.activity("echo", json!({})).1, json!({}));
}

#[test]
fn active_is_sent_when_the_count_goes_from_none_to_one_and_inactive_when_it_goes_back() {
    let mut tool = tool(json!({}));
    let slow = tool.call("block", json!({ "until": "/shared/go" }));
    tool.expect([Active]);
    let quick = tool.call("echo", json!({ "text": "quick" }));
    assert_eq!(tool.text(quick), "quick");
    tool.expect_nothing();
    tool.touch("go");
    assert_eq!(tool.text(slow), "released");
    tool.expect([Inactive(json!({}))]);
}

#[test]
fn active_is_on_the_link_before_the_exchange_is_delivered() {
    let mut tool = tool(json!({ "secrets": { "KEY": "fixed" }, "note_feeds": true }));
    tool.feed(json!({ "KEY": "early" }));
    tool.sh(r"(printf -- '---\n{}\n---\n'; yes | head -c 1000000) > /DIVERGE.md");
    tool.feed(json!({ "KEY": "early" }));
    // An answer that fills the link keeps Active behind it, until it is read.
    let info = tool.open(Channel::Info, Value::Null);
    let call = tool.call("secret", json!({ "name": "KEY" }));
    // A feed does not wait for the link, so it overtakes the call only if the call does.
    tool.open(Channel::Secrets, json!({ "KEY": "late" }));
    tool.await_file("fed-late");
    tool.answer(info);
    tool.expect([Active]);
    let result = std::iter::repeat_with(|| tool.next()).find_map(|seen| match seen {
        Reply(channel, _, result) if channel == call => Some(result),
        Closed => Some(Value::Null),
        _ => None,
    });
    assert_eq!(result.unwrap()["content"][0]["text"], "late");
}

#[test]
fn inactive_carries_the_value_of_every_rotating_secret_and_of_no_other() {
    let (old, values) = with_both_modes().activity("rotate", json!({ "name": "TOKEN" }));
    assert_eq!((old.as_str(), values), ("token-1", json!({ "TOKEN": "token-2" })));
}

#[test]
fn a_collect_that_lacks_a_value_is_answered_by_the_error_naming_the_secret_and_the_finish() {
    let mut tool = with_both_modes();
    let call = tool.call("forget", json!({ "name": "TOKEN" }));
    tool.expect([Active]);
    tool.text(call);
    let error = tool.error();
    assert!(error.contains("TOKEN") && !error.contains("key-value"), "{error}");
    assert_eq!(tool.status(), 1);
}

#[test]
fn the_scope_ends_with_the_server() {
    let mut tool = tool(json!({}));
    let call = tool.call("exit", json!({ "status": 3 }));
    tool.expect([Active]);
    assert_eq!(tool.answer(call).0, 1);
    tool.expect([Inactive(json!({})), Finish]);
    assert_eq!(tool.status(), 3);
}

#[test]
fn the_scope_is_finished_at_no_other_time_and_carries_only_the_two_words() {
    let mut tool = tool(json!({}));
    for unserved in [&b""[..], b"\x63", b"\x05not json", b"\0\0\0\0\x01", b"\x02\0\0\0\x01"] {
        let channel = tool.open_raw(unserved.into());
        tool.expect([Done(channel)]);
    }
    let call = tool.call("fail", json!({ "text": "no" }));
    tool.expect([Active]);
    assert_eq!(tool.answer(call).1["message"], "no");
    tool.expect([Inactive(json!({}))]);
    tool.expect_nothing();
}

#[test]
fn the_client_opens_a_channel_for_the_images_diverge_md() {
    let mut tool = tool(json!({}));
    let mut info_after = |command| {
        tool.sh(command);
        let info = tool.open(Channel::Info, Value::Null);
        tool.answer(info)
    };
    assert_eq!(info_after("true"), (1, Value::Null));
    assert_eq!(
        info_after(r#"printf -- '---\n{"type":"object"}\n---\n# Hi\n' > /DIVERGE.md"#),
        (0, json!({ "schema": { "type": "object" }, "body": "# Hi\n" }))
    );
    assert_eq!(info_after("rm /DIVERGE.md; mkfifo /DIVERGE.md").0, 2);
}

#[test]
fn a_tool_makes_no_tool_call_outward_and_its_program_is_answered_with_an_error() {
    let answer = tool(json!({})).sh("echo list | python3 -BS /programs/mcp_call.py 2>&1");
    assert_eq!(answer, "a tool cannot call tools\n");
}

#[test]
fn no_error_the_server_sends_carries_the_value_of_a_secret() {
    let mut tool = with_both_modes();
    let feed =
        tool.open(Channel::Secrets, json!({ "KEY": "refuse-this-feed", "TOKEN": "token-9" }));
    let error = tool.answer(feed).1.to_string();
    assert!(error.contains("500") && !error.contains("token-9"), "{error}");

    let call = tool.call("fail", json!({ "text": "key-value, token-1" }));
    tool.expect([Active]);
    let masked = "[secret], [secret]";
    assert_eq!(tool.answer(call).1, json!({ "code": -32000, "message": masked, "data": [masked] }));
}

#[test]
fn the_server_imposes_no_timeout_on_any_channel_or_on_the_scope() {
    let mut tool = tool(json!({ "secrets": { "KEY": "fixed" } }));
    let call = tool.call("block", json!({ "until": "/shared/go" }));
    tool.expect([Active]);
    wait_until("a held call to have no timer", || tool.waits_without_limit());
    tool.feed(json!({ "KEY": "key-value" }));
    tool.await_output("blocked");
    wait_until("a delivered call to have no timer", || tool.waits_without_limit());
    tool.touch("go");
    assert_eq!(tool.text(call), "released");
}

#[test]
fn a_feed_during_a_collect_is_answered_after_the_inactive_and_then_opens_the_gate() {
    let secrets = json!({ "TOKEN": "rotating" });
    let mut tool = tool(json!({ "secrets": secrets, "collect_after": "/shared/go" }));
    tool.feed(json!({ "TOKEN": "first" }));
    let call = tool.call("echo", json!({}));
    tool.expect([Active]);
    tool.text(call);
    tool.await_file("collecting");
    let feed = tool.open(Channel::Secrets, json!({ "TOKEN": "second" }));
    let call = tool.call("secret", json!({ "name": "TOKEN" }));
    tool.expect_nothing();
    tool.touch("go");
    tool.expect([Inactive(json!({ "TOKEN": "first" })), Active]);
    assert_eq!(tool.answer(feed).0, 0);
    assert_eq!(tool.text(call), "second");
    tool.expect([Inactive(json!({ "TOKEN": "second" }))]);
}

#[test]
fn a_cancelled_exchange_is_finished_at_once_and_counted_down_whether_held_or_delivered() {
    let mut tool = tool(json!({ "secrets": { "KEY": "fixed" } }));
    let held = tool.call("block", json!({}));
    tool.expect([Active]);
    tool.cancel(held);
    tool.expect([Inactive(json!({}))]);

    tool.feed(json!({ "KEY": "key-value" }));
    let delivered = tool.call("block", json!({}));
    tool.expect([Active]);
    tool.await_output("blocked");
    tool.cancel(delivered);
    tool.expect([Inactive(json!({}))]);
    tool.await_output("cancelled");
}

#[test]
fn a_dead_native_program_gets_the_collect_error() {
    let mut tool = with_both_modes();
    let call = tool.call("exit", json!({ "status": 4 }));
    tool.expect([Active]);
    assert_eq!(tool.answer(call).0, 1);
    assert!(tool.error().contains("TOKEN"));
    assert_eq!(tool.status(), 4);
}

#[test]
fn a_last_checkpoint_takes_whichever_rotating_values_a_native_program_gives() {
    let mut tool = tool(json!({ "secrets": { "A": "rotating", "B": "rotating" } }));
    tool.feed(json!({ "A": "a1", "B": "b1" }));
    tool.call("block", json!({}));
    tool.expect([Active]);
    for (action, name) in [("rotate", "A"), ("forget", "B")] {
        let call = tool.call(action, json!({ "name": name }));
        tool.text(call);
    }
    let last = tool.open(Channel::Checkpoint, Value::Null);
    assert_eq!(tool.answer(last), (0, json!({ "A": "a2" })));
}

#[test]
fn a_failed_collect_checkpoints_the_values_that_it_did_get() {
    let mut tool = tool(json!({ "secrets": { "A": "rotating", "B": "rotating" } }));
    tool.feed(json!({ "A": "a1", "B": "b1" }));
    let slow = tool.call("block", json!({ "until": "/shared/go" }));
    tool.expect([Active]);
    for (action, name) in [("rotate", "A"), ("forget", "B")] {
        let call = tool.call(action, json!({ "name": name }));
        tool.text(call);
    }
    tool.cancel(slow);
    tool.expect([Checkpoint(json!({ "A": "a2" }))]);
    assert!(tool.error().contains(r#"\"B\""#));
}
