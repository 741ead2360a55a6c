//! The output channel.

use purser_wire::payload::Kind;
use purser_wire::tags::Channel;
use serde_json::{Value, json};

use crate::container::*;

#[test]
fn standard_error_and_noise_on_standard_output_are_replayed_to_a_late_opener() {
    let mut tool = Container::stdio(boot(), json!({}));
    tool.sh(r"printf 'bad \377 byte\r\n' >&2");
    tool.await_output("byte");
    tool.activity("print", json!({ "text": "noise", "stream": 1 }));
    tool.await_output("noise");
    assert_eq!(tool.output, ["bad \u{fffd} byte", "noise"]);
}

#[test]
fn a_flood_does_not_block_the_program_and_is_cut_down_to_its_last_lines() {
    let mut tool = Container::stdio(boot(), json!({}));
    tool.sh("echo first >&2");
    tool.await_output("first");
    tool.sh(
        "seq 200000 >&2; head -c 1000000 /proc/self/exe | tr -c x x >&2; echo >&2; echo end >&2",
    );
    tool.await_output("end");
    let dropped = |line: &String| line.strip_suffix(" lines dropped")?.parse::<usize>().ok();
    let counts: Vec<_> = tool.output.iter().filter_map(dropped).collect();
    assert!(!counts.is_empty());
    assert_eq!(tool.output.len() - counts.len() + counts.iter().sum::<usize>(), 200_003);
    assert!(tool.output.iter().all(|line| line.len() < 10_000));
}

#[test]
fn held_earlier_and_just_rotated_values_are_scrubbed_from_output_but_not_from_results() {
    let secrets = json!({ "TOKEN": { "mode": "rotating", "file": ["login", "token"] } });
    let mut tool = Container::stdio(boot(), json!({ "secrets": secrets }));
    tool.feed(json!({ "TOKEN": "earlier" }));
    tool.activity("echo", json!({}));
    tool.feed(json!({ "TOKEN": "current" }));
    assert_eq!(tool.sh("echo earlier current | tee /dev/stderr"), "earlier current\n");
    tool.await_output("[secret]");

    // The file stays open, so no finished write announces the new value.
    tool.feed(json!({ "TOKEN": "current" }));
    let command = "exec > /login/token; printf rotated; echo got rotated >&2; sleep 999";
    tool.call("sh", json!({ "command": command }));
    tool.await_output("got");
    assert_eq!(tool.output, ["[secret] [secret]", "got [secret]"]);
}

/// A native tool in an activity that lasts until `go`, which has printed the value that it rotated to.
fn native_that_printed_its_new_value() -> Container {
    let mut tool = Container::native(Kind::Tool).begun(json!({ "secrets": { "A": "rotating" } }));
    tool.await_output("registered");
    tool.feed(json!({ "A": "token-1" }));
    tool.call("sh", json!({ "command": "until [ -e /shared/go ]; do sleep .01; done" }));
    tool.expect([Active]);
    for (action, arguments) in
        [("rotate", json!({ "name": "A" })), ("print", json!({ "text": "got token-2" }))]
    {
        let call = tool.call(action, arguments);
        tool.text(call);
    }
    // A line that was going to leave has left by then.
    wait_until("the proxy to be at rest", || tool.waits_without_limit());
    tool
}

#[test]
fn a_native_programs_output_waits_for_the_collect_that_tells_what_to_scrub() {
    let mut tool = native_that_printed_its_new_value();
    tool.touch("go");
    tool.await_output("got");
    assert_eq!(tool.output[1..], ["got [secret]"]);
}

#[test]
fn a_last_checkpoint_releases_a_native_programs_output_scrubbed() {
    let mut tool = native_that_printed_its_new_value();
    tool.open(Channel::Checkpoint, Value::Null);
    tool.await_output("got");
    assert_eq!(tool.output[1..], ["got [secret]"]);
}

#[test]
fn a_programs_last_words_precede_the_finish() {
    let mut tool = Container::stdio(boot(), json!({}));
    tool.sh("echo started >&2");
    tool.await_output("started");
    tool.call("exit", json!({}));
    while tool.next() != Finish {}
    assert_eq!(tool.output, ["started", "exiting"]);
}
