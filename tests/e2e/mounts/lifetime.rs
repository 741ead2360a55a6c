//! Either side may die at any moment.

use super::lending;
use crate::harness::{Signal, assert_says, wait_for, wait_until};

#[test]
fn a_restarted_tool_has_its_mount_again_and_its_old_locks_are_gone() {
    let purser = lending("", "");
    let hold = "echo kept >f; flock f sh -c 'touch /shared/held; sleep 600' >/dev/null 2>&1 &";
    purser.in_tool(hold);
    purser.wait_for_file("shared/held");
    let first = purser.running("box");
    first.process().kill();
    wait_until("the tool to run again", || purser.running("box").run != first.run);
    assert_eq!(purser.in_tool("flock f cat f"), "kept");
}

#[test]
fn when_the_agent_dies_a_reader_gets_an_error_and_its_tool_ends() {
    let purser = lending("", "");
    purser.in_agent("echo text >f");
    let read = "touch /shared/reading; while cat f >/dev/null 2>/shared/why; do :; done; touch /shared/over";
    let mut reader = purser.sh("coder", "box", read);
    purser.wait_for_file("shared/reading");
    let tool = purser.running("box").process();
    purser.agent("coder").process().kill();
    reader.wait();
    wait_until("the tool to end", || !tool.is_alive());
    purser.wait_for_file("shared/over");
    assert_says(&purser.read("shared/why"), &["Input/output error"]);
}

#[test]
fn a_tool_that_waits_for_a_frozen_agent_can_still_be_killed() {
    let mut purser = lending("", "");
    purser.in_agent("echo text >f");
    let (agent, tool) = (purser.agent("coder").process(), purser.running("box").process());
    let read = "touch /shared/ready; until [ -e /shared/go ]; do :; done; exec cat f";
    let _reader = purser.sh("coder", "box", read);
    purser.wait_for_file("shared/ready");
    agent.signal(Signal::STOP);
    purser.write("shared/go", "");
    let reader = wait_for("the reader to wait for its answer", || {
        tool.descendants().into_iter().find(|it| it.file("wchan") == "request_wait_answer")
    });
    tool.kill();
    wait_until("the reader to end", || !reader.is_alive());
    purser.down(Signal::KILL);
}
