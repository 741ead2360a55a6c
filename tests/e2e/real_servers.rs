//! Unmodified servers from npm and PyPI.

use serde_json::json;

use crate::harness::{Client, Generation, Purser, Registry, assert_says, fixture};

#[test]
fn servers_from_npm_and_pypi_answer_the_python_sdk_and_an_agent_through_one_endpoint() {
    let registry = Registry::start();
    registry.push("everything");
    let config = format!(
        "[tools.everything]
        image = '{}/everything'
        network = 'none'
        scope = 'global'
        start_timeout = '2m'
        [tools.time]
        image = 'host'
        command = ['/venv/bin/python', '-m', 'mcp_server_time', '--local-timezone', 'UTC']
        volumes = ['{}:/venv:ro']
        network = 'none'
        scope = 'global'
        start_timeout = '2m'
        [agents.editor]
        tools = ['everything', 'time']
        [agents.coder]
        image = 'host'
        command = ['purser', 'example', 'agent']
        tools = ['everything', 'time']",
        registry.address,
        fixture("venv").display()
    );
    let purser = Purser::start(&config, &[]);
    let noon =
        json!({ "source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo" });

    let message =
        format!("tools\neverything_get-sum {{\"a\": 2, \"b\": 3}}\ntime_convert_time {noon}");
    let reply = purser.send("coder", &message).ok();
    assert_says(
        &reply,
        &["everything_echo\n", "time_get_current_time\n", "is 5", "T21:00:00+09:00"],
    );

    let access = purser.access("editor");
    for mut client in [
        Client::http(Generation::Handshake, &access.url, &access.token),
        Client::http(Generation::Stateless, &access.url, &access.token),
        Client::stdio(Generation::Handshake, &purser, "editor"),
        Client::stdio(Generation::Stateless, &purser, "editor"),
    ] {
        assert_says(&client.tool_names().join(" "), &["everything_echo", "time_convert_time"]);
        assert_eq!(client.call("everything_echo", json!({ "message": "hé" })), "Echo: hé");
        assert_says(&client.call("time_convert_time", noon.clone()), &["T21:00:00+09:00"]);

        let uri = client.ask(json!(["list_resources"]))["resources"][0]["uri"].clone();
        let read = client.ask(json!(["read_resource", uri]));
        assert!(uri.is_string() && read["contents"][0]["uri"] == uri, "{read}");
    }
    let nowhere = json!({ "timezone": "Nowhere/Land" });
    purser.call("editor", "time_get_current_time", nowhere).fails(1, &[]);
    assert!(purser.ps().tools.iter().all(|tool| tool.restarts == 0));
}
