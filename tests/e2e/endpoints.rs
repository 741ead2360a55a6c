//! An agent's tools over HTTP and over `purser mcp`.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::harness::{Client, Generation, Purser, Signal, assert_says, wait_until};

const CONFIG: &str = "
    [tools.box]
    $TOOL
    [tools.web]
    $HTTP_TOOL
    [tools.own]
    $NATIVE_TOOL
    [agents.editor]
    tools = ['box', 'web', 'own']
    [agents.other]";

/// The status of a `tools/list` with these headers, which may replace `Host`.
fn status(url: &str, headers: &[&str]) -> u16 {
    let (address, path) = url.strip_prefix("http://").unwrap().split_once('/').unwrap();
    let body = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;
    let mut head = format!("POST /{path} HTTP/1.1\r\nContent-Length: {}\r\n", body.len());
    head += "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n";
    if !headers.iter().any(|header| header.starts_with("Host:")) {
        head += &format!("Host: {address}\r\n");
    }
    head.extend(headers.iter().flat_map(|header| [header, "\r\n"]));
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(format!("{head}\r\n{body}").as_bytes()).unwrap();
    let line = BufReader::new(stream).lines().next().unwrap().unwrap();
    line.split(' ').nth(1).unwrap().parse().unwrap()
}

#[test]
fn http_needs_that_agents_token_and_a_local_host_and_origin() {
    let purser = Purser::start(CONFIG, &[]);
    let bearer = |agent| format!("Authorization: Bearer {}", purser.access(agent).token);
    let (merged, own, others) = (purser.access("editor").url, bearer("editor"), bearer("other"));
    for url in [&merged, &merged.replace("/mcp", "/tools/box/mcp")] {
        assert_eq!(status(url, &[&own]), 200);
        assert_eq!(status(url, &[]), 401);
        assert_eq!(status(url, &[&others]), 401);
        assert_eq!(status(url, &[&own, "Origin: https://site.example"]), 403);
        assert_eq!(status(url, &[&own, "Host: site.example"]), 403);
    }
    assert_eq!(status(&merged.replace("editor", "nobody"), &[&own]), 401);

    purser.run(&["url", "editor", "--renew"]).ok();
    assert_eq!((status(&merged, &[&own]), status(&merged, &[&bearer("editor")])), (401, 200));
}

#[test]
fn stdio_http_and_native_tools_with_the_same_names_are_all_listed_and_routed() {
    let purser = Purser::start(CONFIG, &[]);
    let access = purser.access("editor");
    let mut client = Client::http(Generation::Stateless, &access.url, &access.token);
    for (tool, program) in [("box", "stdio_server"), ("web", "http_server"), ("own", "native_tool")]
    {
        let parent = json!({ "command": "cat /proc/$PPID/cmdline" });
        assert_says(&client.call(&format!("{tool}_sh"), parent), &[program]);
        purser.running(tool);
        assert!(client.tool_names().contains(&format!("{tool}_echo")));
    }
    let resources = client.ask(json!(["list_resources"]));
    let listed = ["", "#purser-tool=web", "#purser-tool=own"]
        .map(|mark| json!({ "uri": format!("test:greeting{mark}"), "name": "greeting" }));
    assert_eq!(resources["resources"], json!(listed));
    assert_eq!(
        client.ask(json!(["read_resource", "test:greeting"]))["contents"][0]["text"],
        "hello"
    );
}

#[test]
fn one_tools_endpoint_has_its_own_names_and_goes_by_its_name_or_its_templates_id() {
    let purser = Purser::start(CONFIG, &[]);
    let (access, id) = (purser.access("editor"), purser.running("box").template.unwrap());
    let instance = purser.call("editor", "box_instance", json!({})).ok();
    for name in ["box", &id, &id[..8]] {
        let url = access.url.replace("/mcp", &format!("/tools/{name}/mcp"));
        let mut client = Client::http(Generation::Handshake, &url, &access.token);
        assert_eq!(client.tool_names()[0], "echo");
        assert_eq!(client.call("instance", json!({})), instance);
    }
}

#[test]
fn an_agent_cannot_call_a_tool_that_only_another_has() {
    let purser = Purser::start(CONFIG, &[]);
    let id = purser.running("box").template.unwrap();
    for name in ["box", &id] {
        purser.call("other", &format!("{name}_echo"), json!({})).fails(1, &["there is no tool"]);
    }
}

#[test]
fn a_session_of_purser_mcp_and_a_token_outlast_a_restart_of_the_daemon() {
    let mut purser = Purser::start(CONFIG, &[]);
    let token = purser.access("editor").token;
    let mut client = Client::stdio(Generation::Handshake, &purser, "editor");
    for signal in [Signal::TERM, Signal::KILL] {
        let before = client.call("box_instance", json!({}));
        purser.down(signal);
        purser.up();
        assert_ne!(client.call("box_instance", json!({})), before);
    }
    assert_eq!(purser.access("editor").token, token);
}

#[test]
fn purser_mcp_passes_on_that_a_list_changed_and_ends_with_its_input() {
    let purser = Purser::start(CONFIG, &[]);
    wait_until("all to run", || purser.ps().tools.iter().all(|tool| tool.state == "running"));
    let client = json!({ "name": "test", "version": "1" });
    let hello =
        json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client });
    let mut mcp = purser.run(&["-c", "purser.toml", "mcp", "editor"]);
    for message in [
        json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello }),
        json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }),
        json!({ "jsonrpc": "2.0", "id": 2, "method": "tools/list" }),
    ] {
        mcp.write(&format!("{message}\n"));
    }
    wait_until("the list", || mcp.stdout().contains("box_echo"));
    purser.call("editor", "box_notify", json!({})).ok();
    wait_until("the notification", || mcp.stdout().contains("notifications/tools/list_changed"));
    mcp.ok();
}

#[test]
fn purser_mcp_ignores_a_config_in_the_working_folder() {
    Purser::start(CONFIG, &[]).run(&["mcp", "editor"]).fails(2, &["-c"]);
}

#[test]
fn a_large_message_passes_whole_and_noise_on_standard_output_is_only_logged() {
    let purser = Purser::start(CONFIG, &[]);
    purser.call("editor", "box_print", json!({ "text": "not JSON", "stream": 1 })).ok();
    purser.logged("not JSON");
    let text = "é".repeat(1 << 20);
    let mut echo = purser.run(&["call", "editor", "box_echo", "-"]);
    echo.write(&json!({ "text": text }).to_string());
    assert!(echo.ok() == text);
}
