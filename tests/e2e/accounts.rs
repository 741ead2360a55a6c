//! What a tool may ask of the daemon, through the documented Python client.

use serde_json::{Value, json};

use crate::harness::{Purser, wait_until};

const CLIENT: &str = include_str!("../../docs/examples/programs/daemon.py");
const MESSAGE_SELF: &str = "{ agents = { actions = ['message'], within = 'self' } }";

/// The tool `alarm`, with these keys, and the agents `a` and `b`, of which `attached` list it.
fn config(tool: &str, attached: &[&str]) -> String {
    let agents = ["a", "b"].map(|agent| {
        let tools = if attached.contains(&agent) { "['alarm']" } else { "[]" };
        format!("[agents.{agent}]\n$AGENT\ntools = {tools}")
    });
    format!("[tools.alarm]\n$TOOL\n{tool}\n{}", agents.join("\n"))
}

fn start(tool: &str, attached: &[&str]) -> Purser {
    let purser =
        Purser::start(&config(tool, attached), &[("bank/login", "canary"), ("notes/key", "n1")]);
    purser.write("shared/daemon.py", CLIENT);
    purser
}

/// The responses that agent `a`'s container of `alarm` gets, or the error alone.
#[track_caller]
fn ask(purser: &Purser, method: &str, params: Value) -> Vec<Value> {
    let lines = purser
        .sh("a", "alarm", &format!("python3 -S /shared/daemon.py {method} '{params}' 2>&1"))
        .ok();
    lines.trim().lines().map(|line| serde_json::from_str(line).expect(&lines)).collect()
}

#[track_caller]
fn assert_denied(purser: &Purser, method: &str, params: Value) {
    assert_eq!(ask(purser, method, params), [json!({ "kind": "denied" })], "{method}");
}

fn touch(agent: &str, file: &str) -> Value {
    json!({ "agent": agent, "text": format!("touch /shared/{file}") })
}

fn members<'a>(rows: &'a [Value], member: &str) -> Vec<&'a str> {
    rows.iter().map(|row| row[member].as_str().unwrap()).collect()
}

#[test]
fn a_tool_with_message_within_self_messages_its_agent_and_can_do_nothing_else() {
    let purser = start(&format!("type = 'transient'\npermissions = [{MESSAGE_SELF}]"), &["a", "b"]);
    let stored = ask(&purser, "agents.message", touch("a", "woken"));
    assert_eq!(stored, [json!({ "id": purser.jobs()[0]["id"] })]);
    purser.wait_for_file("shared/woken");
    assert_eq!(purser.logged("agents.message on a")["tool"], "alarm");

    assert_denied(&purser, "agents.message", touch("b", "other"));
    assert_denied(&purser, "agents.message", touch("nobody", "other"));
    assert_denied(&purser, "vault.get", json!({ "key": "bank/login" }));
    for method in
        ["agents.list", "vault.list", "agents.url", "agents.mcp", "daemon.reload", "no.such"]
    {
        assert_denied(&purser, method, json!({}));
    }
    assert_eq!(purser.agent("b").state, "stopped");
}

#[test]
fn a_message_that_a_tool_sends_returns_once_it_is_queued() {
    let purser = start(&format!("permissions = [{MESSAGE_SELF}]"), &["a"]);
    // The agent waits for this call, so it cannot take the message before the call has returned.
    purser.write(
        "shared/alarm",
        &format!("python3 -S /shared/daemon.py agents.message '{}'", touch("a", "later")),
    );
    purser
        .send("a", r#"ask 'alarm_sh {"command": "sh /shared/alarm"}'; test ! -e /shared/later"#)
        .ok();
    purser.wait_for_file("shared/later");
}

#[test]
fn self_reaches_every_agent_attached_to_a_service_and_loses_one_on_detach() {
    let tool = "scope = 'global'\npermissions = [{ agents = { actions = ['list', 'message'], within = 'self' } }]";
    let purser = start(tool, &["a", "b"]);
    assert_eq!(members(&ask(&purser, "agents.list", json!({})), "name"), ["a", "b"]);
    assert!(ask(&purser, "agents.message", touch("b", "attached"))[0]["id"].is_string());
    purser.wait_for_file("shared/attached");

    let run = purser.running("alarm").run;
    purser.reload(&config(tool, &["a"]));
    assert_eq!(members(&ask(&purser, "agents.list", json!({})), "name"), ["a"]);
    assert_denied(&purser, "agents.message", touch("b", "detached"));
    assert_eq!(purser.running("alarm").run, run);
}

#[test]
fn a_tool_with_no_permissions_is_denied_everything() {
    let purser = start("", &["a"]);
    assert_denied(&purser, "agents.message", touch("a", "woken"));
    assert_denied(&purser, "events.list", json!({}));
}

#[test]
fn vault_grants_reach_only_the_keys_that_they_name() {
    let over = "{ vault = { actions = ['get', 'list', 'insert', 'delete'], within = { any_tags = ['notes/key'] } } }";
    let purser = start(&format!("permissions = [{over}, {{ vault = ['insert'] }}]"), &["a"]);
    assert_eq!(members(&ask(&purser, "vault.list", json!({})), "key"), ["notes/key"]);
    assert_eq!(ask(&purser, "vault.get", json!({ "key": "notes/key" })), ["n1"]);
    for key in ["notes/key", "fresh"] {
        ask(&purser, "vault.insert", json!({ "key": key, "value": "n2" }));
        assert_eq!(purser.vault_get(key), "n2");
    }
    assert_denied(&purser, "vault.get", json!({ "key": "bank/login" }));
    assert_denied(&purser, "vault.insert", json!({ "key": "bank/login", "value": "mine" }));
    assert_denied(&purser, "vault.delete", json!({ "key": "bank/login" }));
    assert_denied(&purser, "vault.delete", json!({ "key": "notes/key", "purge": true }));
    ask(&purser, "vault.delete", json!({ "key": "notes/key" }));
    purser.run(&["vault", "get", "notes/key"]).fails(1, &["is empty"]);
    assert_eq!(purser.vault_get("bank/login"), "canary");
}

#[test]
fn a_response_that_comes_in_fragments_is_read_whole() {
    let grant = "{ vault = { actions = ['get'], within = { any_tags = ['large'] } } }";
    let purser = start(&format!("permissions = [{grant}]"), &["a"]);
    // With the frame's header it is more than one fragment.
    let value = "x".repeat((1 << 20) - 4);
    purser.vault_set("large", &value);
    assert!(ask(&purser, "vault.get", json!({ "key": "large" })) == [value]);
}

#[test]
fn the_other_grants_are_served() {
    let grants = "permissions = [
        { agents = { actions = ['get', 'logs', 'delete'], within = { any_tags = ['b'] } } },
        { agents_templates = { actions = ['get', 'list'], within = 'any' } },
        { dependency_tools = { actions = ['get', 'list'], within = 'any' } },
        { accounts = { actions = ['get', 'list'], within = 'any' } },
        { events = ['list'] },
    ]";
    let purser = start(grants, &["a"]);
    purser.send("b", "echo printed-by-b >&2").ok();
    assert_eq!(members(&ask(&purser, "agents.get", json!({ "agent": "b" })), "state"), ["running"]);
    assert_denied(&purser, "agents.logs", json!({ "agent": "a" }));
    wait_until("its output", || {
        members(&ask(&purser, "agents.logs", json!({ "agent": "b" })), "message")
            .contains(&"printed-by-b")
    });
    assert!(ask(&purser, "agents.delete", json!({ "agent": "b" })).is_empty());
    assert_eq!(purser.agent("b").state, "stopped");

    assert_eq!(members(&ask(&purser, "agents_templates.list", json!({})), "name"), ["a", "b"]);
    assert_eq!(
        ask(&purser, "agents_templates.get", json!({ "template": "b" })),
        [json!({ "name": "b", "agents": ["b"] })]
    );
    for kind in ["dependency_tools", "accounts"] {
        assert_eq!(members(&ask(&purser, &format!("{kind}.list"), json!({})), "name"), ["alarm"]);
        assert_eq!(
            members(&ask(&purser, &format!("{kind}.get"), json!({ "tool": "alarm" })), "name"),
            ["alarm"]
        );
    }
    let events = ask(&purser, "events.list", json!({}));
    assert!(
        members(&events, "message").contains(&"attached")
            && !members(&events, "origin").contains(&"output")
    );
}

#[test]
fn a_grant_that_purser_does_not_serve_is_a_config_error() {
    let purser = Purser::new(&config("permissions = [{ agents = ['create'] }]", &["a"]));
    purser.run(&["check"]).fails(
        2,
        &["purser.toml:", "no grant of \"create\" over \"agents\"", "it serves get, list"],
    );
}

#[test]
fn a_tool_reads_only_the_volumes_and_providers_that_its_grants_name() {
    let keys = "permissions = [{ volumes = { actions = ['get', 'stat'], within = { any_tags = ['workspace@a', 'none'] } } }, \
        { providers_outgoing = { actions = ['get'], within = { any_tags = ['embedded'] } } }]";
    let purser = start(keys, &["a"]);
    purser.send("a", "head -c 100000 /dev/urandom >/workspace/f").ok();
    let named = |name| json!({ "name": name });
    assert_eq!(
        members(&ask(&purser, "volumes.get", named("workspace@a")), "provider"),
        ["embedded"]
    );
    assert!(ask(&purser, "volumes.stat", named("workspace@a"))[0].as_u64() >= Some(100_000));
    assert_eq!(members(&ask(&purser, "volumes.get", named("none")), "kind"), ["missing"]);
    assert_denied(&purser, "volumes.stat", named("workspace@b"));
    assert_denied(&purser, "volumes.delete", named("workspace@a"));

    let provider = |name| json!({ "provider": name });
    assert_eq!(ask(&purser, "providers_outgoing.get", provider("embedded"))[0]["reachable"], true);
    assert_denied(&purser, "providers_outgoing.get", provider("far"));
}

#[test]
fn a_postgres_grant_shows_the_scopes_and_opens_none() {
    let purser = start("permissions = [{ postgres = ['list', 'get'] }]", &["a"]);
    purser.sql("b", "select").ok();
    let scope = || json!({ "scope": "b" });
    assert_eq!(members(&ask(&purser, "postgres.list", json!({})), "scope"), ["b"]);
    assert!(ask(&purser, "postgres.get", scope())[0]["bytes"].as_u64().unwrap() > 0);
    assert_denied(&purser, "postgres.login", scope());
    assert_denied(&purser, "postgres.delete", scope());
}
