//! Registration on an agent's run: its own secrets, and its two kinds of dependency.

use purser_wire::FrameType::{ChannelRequest, Response};
use serde_json::json;

use super::tap::Sender::{Client, Server};
use super::*;
use crate::harness::{Signal, assert_says, wait_until};

const FEED: u8 = 10;
const INACTIVE: u8 = 9;

#[test]
fn the_client_answers_once_with_one_value_under_every_declared_name_and_finishes() {
    let rig = Rig::start();
    let keys = BINDINGS.replace("{ API", "{ OTHER = 'own', API") + "\nsecrets.OTHER = {}";
    let run = rig.run(json!({ "secrets": { "API": "fixed", "LOGIN": "rotating" } }), &keys);
    let answer = answer(&run, AGENT_REGISTRATION);
    assert_eq!(answer.frame.payload[..], *b"\0{\"API\":\"fixed-value\",\"LOGIN\":\"token-0\"}");
}

#[test]
fn a_client_that_cannot_deploy_answers_once_with_an_error_and_that_is_the_runs_error() {
    let rig = Rig::start();
    let program = rig.program(json!({ "secrets": { "UNBOUND": "fixed" } }));
    rig.configure(&format!("[agents.coder]\n{program}"));
    rig.daemon.send("coder", "hello").fails(1, &["UNBOUND"]);
    let run = rig.tap.nth_scope(AGENTS_RUN, 0);
    let answer = answer(&run, AGENT_REGISTRATION);
    assert_eq!(answer.frame.payload[0], 1);
    assert_says(&answer.json().to_string(), &["UNBOUND"]);
    wait_until("the run to end", || run.is_finished());
    assert!(run.all(Server, Response, 0).is_empty());
}

#[test]
fn the_loops_inactive_hands_a_rotating_value_back_and_a_fixed_one_is_never_taken_back() {
    let rig = Rig::start();
    let run = rig.run(json!({ "secrets": { "API": "fixed", "LOGIN": "rotating" } }), BINDINGS);
    rig.daemon.send("coder", r#"do rotate {"name": "API"}"#).ok();
    rig.daemon.send("coder", r#"do rotate {"name": "LOGIN"}"#).ok();
    rig.daemon.wait_for_value("login", "token-1");
    let inactives = run.all(Server, Response, INACTIVE);
    assert_eq!(inactives.last().unwrap().json(), json!({ "LOGIN": "token-1" }));
    wait_until("the lock to be free", || !rig.holders().contains("coder"));

    rig.daemon.send("coder", "hello").ok();
    let feed = run.all(Client, ChannelRequest, FEED).pop().unwrap();
    assert_eq!(feed.json(), json!({ "API": "fixed-value", "LOGIN": "token-1" }));
    assert_eq!(rig.daemon.vault_get("api"), "fixed-value");
}

#[test]
fn each_dependency_is_a_tools_run_of_its_template_and_is_served_under_the_templates_id() {
    let rig = Rig::start();
    let template = rig.template(json!({ "arguments": { "lang": "en" } }));
    let agent = rig.run(json!({ "dependencies": [template] }), "");
    let tool = rig.tap.nth_scope(TOOLS_RUN, 0);
    let request = tool.request.json();
    for member in ["image", "memory", "disk", "arguments"] {
        assert_eq!(request[member], template[member]);
    }
    assert_eq!(request["template"], json!(rig.daemon.ps().tools[0].template));
    assert!(id(&tool).place < answer(&agent, AGENT_REGISTRATION).place);
    assert_eq!(rig.ask(&tool, "echo", json!({ "text": "served" })), "served");
}

#[test]
fn a_transient_tools_mounts_are_served_live_from_the_run_that_is_still_registering() {
    let rig = Rig::start();
    let mounts = json!([{ "agent_path": ["workspace"], "tool_path": ["data"] }]);
    let template = rig.template(json!({ "fuse_directory_mounts": mounts }));
    let agent = rig.run(json!({ "dependencies": [template] }), "");
    let (serve, tool) = (rig.tap.nth_scope(FUSE_SERVE, 0), rig.tap.nth_scope(TOOLS_RUN, 0));
    assert_eq!(
        serve.request.json(),
        json!({ "id": id(&agent).json()["id"], "path": ["workspace"] })
    );
    assert!(serve.first(Server, Response, 0).place < answer(&agent, AGENT_REGISTRATION).place);
    assert_eq!(tool.request.json()["fuse_directory_mounts"][0]["container_path"], json!(["data"]));

    rig.daemon.send("coder", r#"do sh {"command": "printf live >/workspace/note"}"#).ok();
    assert_eq!(rig.ask(&tool, "sh", json!({ "command": "cat /data/note" })), "live");
}

#[test]
fn a_service_names_no_mount() {
    let rig = Rig::start();
    let mounts = json!([{ "agent_path": ["workspace"], "tool_path": ["data"] }]);
    let service =
        json!({ "type": "service", "scope": "instance", "fuse_directory_mounts": mounts });
    let program = rig.program(json!({ "dependencies": [rig.template(service)] }));
    rig.configure(&format!("[agents.coder]\n{program}"));
    rig.daemon.send("coder", "hello").fails(1, &["only a transient"]);
    assert_eq!(answer(&rig.tap.nth_scope(AGENTS_RUN, 0), AGENT_REGISTRATION).frame.payload[0], 1);
    assert!(rig.tap.scopes(TOOLS_RUN).is_empty() && rig.tap.scopes(FUSE_SERVE).is_empty());
}

#[test]
fn a_transient_tool_is_deployed_for_one_run_and_stopped_with_it() {
    let rig = Rig::start();
    rig.run(json!({ "dependencies": [rig.template(json!({}))] }), "");
    let first = rig.tap.nth_scope(TOOLS_RUN, 0);
    assert!(first.all(Client, ChannelRequest, STOP).is_empty());
    rig.daemon.run(&["stop", "coder"]).ok();
    first.first(Client, ChannelRequest, STOP);
    rig.daemon.send("coder", "hello").ok();
    assert_ne!(id(&rig.tap.nth_scope(TOOLS_RUN, 1)).json(), id(&first).json());
}

#[test]
fn a_service_is_made_once_under_the_scope_key_that_its_scope_names() {
    let rig = Rig::start();
    let scopes = ["instance", "template", "global"];
    let service =
        |scope| json!({ "type": "service", "scope": scope, "arguments": { "is": scope } });
    let program =
        rig.program(json!({ "dependencies": scopes.map(|it| rig.template(service(it))) }));
    rig.configure(&format!(
        "[templates.twin]\n{program}
        [agents.a]\ntemplate = 'twin'
        [agents.b]\ntemplate = 'twin'
        [agents.c]\n{program}"
    ));
    for agent in ["a", "b", "c"] {
        rig.daemon.send(agent, "hello").ok();
    }
    let runs = rig.tap.scopes(TOOLS_RUN);
    let count =
        |scope| runs.iter().filter(|it| it.request.json()["arguments"]["is"] == scope).count();
    assert_eq!(scopes.map(count), [3, 2, 1]);
}

#[test]
fn a_service_is_started_again_when_its_container_ends_and_at_every_start_of_the_clients() {
    let mut rig = Rig::start();
    let service = rig.template(json!({ "type": "service", "scope": "instance" }));
    rig.run(json!({ "dependencies": [service] }), "");
    rig.daemon.run(&["stop", "coder"]).ok();
    let first = rig.tap.nth_scope(TOOLS_RUN, 0);
    assert!(!first.is_finished());

    rig.daemon.ps().tools[0].process().kill();
    let second = rig.tap.nth_scope(TOOLS_RUN, 1);
    id(&second);
    rig.daemon.down(Signal::TERM);
    rig.daemon.up();
    let third = rig.tap.nth_scope(TOOLS_RUN, 2);
    id(&third);
    assert_eq!(
        [second.request.json(), third.request.json()],
        [(); 2].map(|()| first.request.json())
    );
    assert_eq!(rig.tap.scopes(AGENTS_RUN).len(), 1);
}

#[test]
fn a_registration_that_no_longer_declares_a_service_detaches_it_and_it_is_retired() {
    let rig = Rig::start();
    let service = rig.template(json!({ "type": "service", "scope": "instance" }));
    rig.run(json!({ "dependencies": [service] }), "");
    let tool = rig.tap.nth_scope(TOOLS_RUN, 0);
    let agent = rig.run(json!({ "secrets": { "API": "fixed" } }), BINDINGS);
    let stop = tool.first(Client, ChannelRequest, STOP);
    assert!(agent.first(Server, ChannelRequest, AGENT_REGISTRATION).place < stop.place);
    wait_until("it to have no row", || rig.daemon.ps().tools.is_empty());
    assert_eq!(rig.tap.scopes(TOOLS_RUN).len(), 1);
}

#[test]
fn a_tool_is_given_a_database_scope_and_an_account_with_its_templates_permissions() {
    const CLIENT: &str = include_str!("../../../docs/examples/programs/daemon.py");
    let rig = Rig::start();
    let permissions = json!([{ "agents": { "actions": ["list"], "within": "self" } }]);
    rig.run(json!({ "dependencies": [rig.template(json!({ "permissions": permissions }))] }), "");
    let tool = rig.tap.nth_scope(TOOLS_RUN, 0);
    let python = |script: &str, words: &str| {
        let command = format!("python3 -S - {words} 2>&1 <<'END'\n{script}\nEND");
        rig.ask(&tool, "sh", json!({ "command": command }))
    };

    assert_says(&python(CLIENT, "agents.list {}"), &["coder"]);
    assert_says(&python(CLIENT, "vault.list {}"), &["denied"]);
    let (theirs, ours) =
        (tool.first(Server, ChannelRequest, 5), tool.first(Client, ChannelRequest, 7));
    assert_eq!(theirs.body(), ours.body());

    let ssl_request = "import socket
s = socket.create_connection(('127.0.0.1', 81))
s.sendall(bytes.fromhex('0000000804d2162f'))
print(s.recv(1).decode(), end='')";
    assert_eq!(python(ssl_request, ""), "N");
    let (theirs, ours) =
        (tool.first(Server, ChannelRequest, 4), tool.first(Client, ChannelRequest, 5));
    assert_eq!(theirs.body(), ours.body());
}
