//! Registration on a tool's run.

use purser_wire::FrameType::{ChannelRequest, Response};
use serde_json::json;

use super::tap::Sender::{Client, Server};
use super::*;
use crate::harness::wait_until;

const FEED: u8 = 14;
const INACTIVE: u8 = 8;

/// Starts `coder` with one tool, which takes both secrets. Returns the tool's run.
fn dependency(rig: &Rig) -> Scope {
    let arguments = json!({ "secrets": { "API": "fixed", "LOGIN": "rotating" } });
    rig.run(json!({ "dependencies": [rig.template(json!({ "arguments": arguments }))] }), BINDINGS);
    rig.tap.nth_scope(TOOLS_RUN, 0)
}

#[test]
fn a_dependency_is_answered_with_values_resolved_through_the_keys_that_its_agent_binds() {
    let rig = Rig::start();
    let answer = answer(&dependency(&rig), TOOL_REGISTRATION);
    assert_eq!(answer.frame.payload[..], *b"\0{\"API\":\"fixed-value\",\"LOGIN\":\"token-0\"}");
}

#[test]
fn a_rotating_value_is_locked_to_the_container_until_the_inactive_that_hands_it_back() {
    let rig = Rig::start();
    let tool =
        rig.program(json!({ "secrets": { "LOGIN": "rotating" } })).replace("_agent", "_tool");
    rig.configure(&format!(
        "[tools.box]\n{tool}\nsecrets.LOGIN.mode = 'rotating'
        [agents.a]\ntools = ['box']\nbind.LOGIN = 'login'
        [agents.b]\ntools = ['box']\nbind.LOGIN = 'login'"
    ));
    let rotate = |agent| rig.daemon.call(agent, "box_rotate", json!({ "name": "LOGIN" }));
    for call in ["a", "b", "a", "b"].map(rotate) {
        call.ok();
    }
    rig.daemon.wait_for_value("login", "token-4");

    let mut handovers = Vec::new();
    for run in rig.tap.scopes(TOOLS_RUN) {
        let feeds = run.all(Client, ChannelRequest, FEED);
        handovers.extend(feeds.into_iter().chain(run.all(Server, Response, INACTIVE)));
        handovers.push(answer(&run, TOOL_REGISTRATION));
    }
    handovers.sort_by_key(|seen| seen.place);
    let mut value = json!({ "LOGIN": "token-0" });
    for pair in handovers.chunks(2) {
        assert_eq!((pair[0].sender, pair[1].sender), (Client, Server));
        assert_eq!(pair[0].json(), value);
        value = pair[1].json();
    }
    assert_eq!(value, json!({ "LOGIN": "token-4" }));
}

#[test]
fn a_fixed_value_is_read_and_never_taken_back() {
    let rig = Rig::start();
    let tool = dependency(&rig);
    assert_eq!(rig.ask(&tool, "rotate", json!({ "name": "API" })), "fixed-value");
    wait_until("the lock to be free", || !rig.holders().contains("coder"));
    let inactives = tool.all(Server, Response, INACTIVE);
    assert_eq!(inactives.last().unwrap().json(), json!({ "LOGIN": "token-0" }));
    assert_eq!(rig.ask(&tool, "secret", json!({ "name": "API" })), "fixed-value");
}
