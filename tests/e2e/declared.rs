//! Tools that a native agent's program declares, and how far it is trusted.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::harness::{Purser, Registry, Signal, assert_says, cluster, wait_for, wait_until};

pub(crate) fn template(image: &Value, members: Value) -> Value {
    let mut template = json!({
        "type": "transient", "image": image, "memory": 256 << 20, "disk": 16 << 20, "arguments": {},
    });
    template.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
    template
}

/// The agent `coder`, whose program declares `templates`, and whose network is their registries.
pub(crate) fn declaring(templates: &[&Value], keys: &str) -> String {
    let registry = |template: &&Value| template.pointer("/image/references/0/registry").cloned();
    let network = Value::from_iter(templates.iter().filter_map(registry));
    let templates = toml::Value::try_from(templates).unwrap();
    format!(
        "[supervisor]
        service_idle = '100ms'
        [agents.coder]
        $NATIVE_AGENT
        network = {network}
        arguments.dependencies = {templates}
        {keys}"
    )
}

/// Has the agent's own program call a tool.
#[track_caller]
fn ask(purser: &Purser, tool: &str, name: &str, arguments: Value) -> String {
    purser.send("coder", &format!("ask {tool}_{name} {arguments}")).ok()
}

#[test]
fn the_client_runs_each_dependency_from_its_template_and_serves_it_under_the_templates_id() {
    let registry = Registry::start();
    let declared = template(&registry.push("toolbox"), json!({ "arguments": { "lang": "en" } }));
    let config = declaring(&[&declared], "tools = ['listed']\n[tools.listed]\n$TOOL");
    let purser = Purser::start(&config, &[]);
    let names = purser.send("coder", "ask list").ok();

    let row = purser.ps().tools.into_iter().find(|tool| tool.kind == "transient").unwrap();
    let id = row.template.unwrap();
    assert_says(&names, &[&format!("{}_echo", &id[..8]), "listed_echo"]);
    assert_eq!(
        ask(&purser, &id, "instance", json!({})),
        ask(&purser, &id[..8], "instance", json!({}))
    );
    purser.logged(&format!(r#"registered {{"arguments": {{"lang": "en"}}, "template": "{id}"}}"#));

    let look = "ls /shared /workspace 2>&1 | grep -c 'No such'; dd if=/dev/zero of=/big bs=1M count=20 2>&1";
    let seen = ask(&purser, &id, "sh", json!({ "command": look }));
    // A pod past its disk is evicted instead, and has some to spare.
    assert!(
        seen.starts_with("2\n") && seen.contains("No space left") != cluster::is_in_use(),
        "{seen}"
    );
    ask(
        &purser,
        &id,
        "sh",
        json!({ "command": "python3 -Sc 'import _socket as s; s.gethostbyname(\"unlisted.invalid\")'" }),
    );
    assert_eq!(purser.logged("refused unlisted.invalid")["tool"], id[..8]);
    purser.run(&["stop", "coder"]).ok();
    assert!(purser.tools(&row.name).is_empty());
}

#[test]
fn the_client_answers_a_dependencys_registration_through_the_keys_that_its_agent_binds() {
    let registry = Registry::start();
    let secrets = json!({ "API": "fixed", "LOGIN": "rotating" });
    let declared =
        template(&registry.push("toolbox"), json!({ "arguments": { "secrets": secrets } }));
    let keys = "bind = { API = 'api', LOGIN = 'login' }\nsecrets.API = {}";
    let vault = [("api", "fixed-value"), ("login", "token-0")];
    let purser =
        Purser::start(&declaring(&[&declared], &format!("{keys}\nsecrets.LOGIN = {{}}")), &vault);
    purser
        .send("coder", "hello")
        .fails(1, &["rotating secret \"LOGIN\"", "[agents.coder] does not allow"]);

    purser.reload(&declaring(&[&declared], &format!("{keys}\nsecrets.LOGIN.mode = 'rotating'")));
    assert_eq!(purser.send("coder", "hello").ok(), "hello");
    let tool = purser.ps().tools.remove(0).name;
    assert_eq!(ask(&purser, &tool, "secret", json!({ "name": "API" })), "fixed-value");
    assert_eq!(ask(&purser, &tool, "rotate", json!({ "name": "LOGIN" })), "token-0");
    purser.wait_for_value("login", "token-1");
}

#[test]
fn the_client_serves_the_agents_paths_that_a_transient_template_names_into_the_tool_live() {
    let registry = Registry::start();
    let mounts = json!({
        "fuse_directory_mounts": [{ "agent_path": ["tmp"], "tool_path": ["data"] }],
        "fuse_file_mounts": [{ "agent_path": ["shared", "note"], "tool_path": ["note"] }],
    });
    let purser =
        Purser::start(&declaring(&[&template(&registry.push("toolbox"), mounts)], ""), &[]);
    purser.write("shared/note", "one");
    let in_agent =
        |command| purser.send("coder", &format!("do sh {}", json!({ "command": command }))).ok();
    in_agent("printf ' two' >/tmp/in");
    let tool = purser.ps().tools.remove(0).name;
    ask(&purser, &tool, "sh", json!({ "command": "cat /note /data/in >/data/out" }));
    assert_eq!(in_agent("cat /tmp/out"), "one two");
}

#[test]
fn a_service_is_kept_from_the_registration_that_declares_it_until_one_that_no_longer_does() {
    let registry = Registry::start();
    let service = json!({ "type": "service", "scope": "instance" });
    let declared = template(&registry.push("toolbox"), service);
    let mut purser = Purser::start(&declaring(&[&declared], ""), &[]);
    assert!(purser.ps().tools.is_empty());
    purser.send("coder", "hello").ok();
    let first = purser.ps().tools.remove(0);
    purser.run(&["stop", "coder"]).ok();
    assert_eq!(purser.running(&first.name), first);

    first.process().kill();
    wait_until("it to be started again", || purser.running(&first.name).run != first.run);

    drop(registry);
    purser.down(Signal::KILL);
    purser.up();
    assert_eq!(purser.running(&first.name).attached, ["coder"]);
    assert_eq!(purser.agent("coder").state, "stopped");

    purser.reload(&declaring(&[], ""));
    assert_eq!(purser.running(&first.name).attached, ["coder"]);
    purser.send("coder", "hello").ok();
    wait_until("it to retire", || purser.ps().tools.is_empty());
}

#[test]
fn a_template_that_asks_for_more_than_its_agent_may_give_is_the_runs_error() {
    let image = json!({ "digest": format!("sha256:{}", "0".repeat(64)) });
    let mounts = json!([{ "agent_path": ["workspace"], "tool_path": ["data"] }]);
    let purser = Purser::start("", &[]);
    for (members, reason) in [
        (json!({ "arguments": { "purser": { "command": ["sh"] } } }), "reserved argument"),
        (json!({ "memory": 1_u64 << 40 }), "raise the agent's `memory`"),
        (json!({ "disk": 1_u64 << 40 }), "raise the agent's `disk`"),
        (
            json!({ "permissions": [{ "agents": { "actions": ["message"], "within": "any" } }] }),
            "`self`",
        ),
        (json!({ "volumes": ["/:/host"] }), "unknown field `volumes`"),
        (json!({ "sandbox": { "network": "public" } }), "unknown field `sandbox`"),
        (
            json!({ "type": "service", "scope": "global", "fuse_directory_mounts": mounts }),
            "only a transient",
        ),
        (
            json!({ "fuse_file_mounts": [{ "agent_path": [], "tool_path": ["f"] }] }),
            "from or to `/`",
        ),
        (json!({ "type": "service" }), "`scope`"),
        (json!({}), "cannot get the image"),
    ] {
        purser.reload(&declaring(&[&template(&image, members)], ""));
        purser.send("coder", "hello").fails(1, &["coder did not start", reason]);
        wait_until("no tool to be left", || purser.ps().tools.is_empty());
    }
}

#[test]
fn an_images_registry_its_redirects_and_its_token_server_are_held_to_the_agents_network() {
    let [listed, unlisted] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    [&listed, &unlisted].iter().for_each(|server| server.set_nonblocking(true).unwrap());
    let [inside, outside] = [&listed, &unlisted].map(|server| server.local_addr().unwrap().port());
    let declared = |port| {
        let references = json!([{ "registry": format!("localhost:{port}"), "name": "tool" }]);
        let digest = format!("sha256:{}", "0".repeat(64));
        template(&json!({ "digest": digest, "references": references }), json!({}))
    };
    let refusal = [&format!(":{outside} is outside the network"), "set network = ["];

    let config = declaring(&[&declared(outside)], "");
    let by_default = config.lines().filter(|line| !line.contains("network ="));
    let purser = Purser::start(&by_default.collect::<Vec<_>>().join("\n"), &[]);
    purser.send("coder", "hello").fails(1, &refusal);

    purser.reload(&declaring(&[&declared(inside)], ""));
    for answer in [
        format!("307 Moved\r\nLocation: http://127.0.0.1:{outside}/"),
        format!("307 Moved\r\nLocation: http://localhost:{outside}/"),
        format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://127.0.0.1:{outside}/\""),
    ] {
        let mut send = purser.send("coder", "hello");
        // A pull that the last run withdrew may have left a connection.
        wait_for("the pull to fail", || {
            if let Ok((mut peer, _)) = listed.accept() {
                BufReader::new(&peer).lines().map_while(Result::ok).find(String::is_empty);
                write!(peer, "HTTP/1.0 {answer}\r\nContent-Length: 0\r\n\r\n").ok();
            }
            (!send.is_running()).then_some(())
        });
        send.fails(1, &refusal);
    }
    assert!(unlisted.accept().is_err());
}
