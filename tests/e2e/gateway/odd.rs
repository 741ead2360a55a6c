//! One odd server spoils nothing else.

use std::process::Command;

use serde_json::{Value, json};

use super::QUIRKY;
use super::session::{LOG, Session};
use crate::harness::{Purser, Running, assert_says, fixture};

/// The tools `one` and `two`. Each also lists its `extra`, in which `HALF` is half of an emoji.
fn start(schemes: [&str; 2], extra: [Value; 2]) -> Purser {
    let tools = ["one", "two"].into_iter().zip(schemes).zip(extra).map(|((name, scheme), extra)| {
        format!("[tools.{name}]\n{QUIRKY}\nenv.SCHEME = '{scheme}'\nenv.WHO = '{name}'\nenv.EXTRA = '{extra}'\n")
    });
    Purser::start(&format!("{}[agents.a]\ntools = ['one', 'two']", tools.collect::<String>()), &[])
}

/// Each client prints `[tools, prompts, resources, the text of a call]`.
const TYPESCRIPT: &str = r#"
    const [client, transport, url, token] = process.argv.slice(1);
    const it = new (await import(client)).Client({ name: "test", version: "1" });
    const requestInit = { headers: { Authorization: `Bearer ${token}` } };
    await it.connect(new (await import(transport)).StreamableHTTPClientTransport(new URL(url), { requestInit }));
    const lists = [(await it.listTools()).tools, (await it.listPrompts()).prompts, (await it.listResources()).resources];
    const call = await it.callTool({ name: "two_cut" });
    console.log(JSON.stringify([...lists.map((list) => list.map((item) => item.name)), call.content[0].text]));
    await it.close();"#;
const PYTHON: &str = r#"
import asyncio, json, sys
from mcp import Client
from sdk_client import server
async def main():
    for mode in "legacy", "auto":
        async with Client(server("http", *sys.argv[1:]), mode=mode) as it:
            lists = (await it.list_tools()).tools, (await it.list_prompts()).prompts, (await it.list_resources()).resources
            call = await it.call_tool("two_cut")
    print(json.dumps([*([item.name for item in items] for items in lists), call.content[0].text]))
asyncio.run(main())"#;

#[test]
fn the_official_clients_accept_the_lists_and_the_cut_texts_of_an_odd_server() {
    let output = |of_a: Value| json!({ "type": "object", "properties": { "a": of_a } });
    let extra = json!({
        "tools": [
            { "name": "cut", "description": "cut HALF" },
            { "name": "untyped", "inputSchema": { "oneOf": [{ "required": ["a"] }] }, "title": null },
            { "name": "loose", "inputSchema": { "properties": { "a": true }, "required": "a" } },
            { "name": "hints", "annotations": { "readOnlyHint": "yes" }, "icons": [{}], "_meta": [] },
            { "name": "dangling", "outputSchema": output(json!({ "$ref": "#/definitions/no" })) },
            { "name": "pattern", "outputSchema": output(json!({ "type": "string", "pattern": "(?P<a>b)" })) },
            { "name": "rows", "outputSchema": { "type": "array" } },
            { "name": "scalar", "inputSchema": { "type": "string" } },
        ],
        "prompts": [{ "name": "loose", "arguments": [{ "name": "a", "required": null }] }],
        "resources": [{ "uri": "two://b", "size": 1.5, "annotations": { "lastModified": "today" } }],
    });
    let purser = start(["one", "two"], [json!({}), extra]);
    let mut session = Session::open(&purser, "a");
    let access = purser.access("a");

    let node = |folder: &str, modules: [&str; 2]| {
        let mut node = Command::new("node");
        node.current_dir(fixture(folder)).args(["--input-type=module", "-e", TYPESCRIPT]);
        node.args(modules.map(|module| format!("@modelcontextprotocol/{module}")));
        node
    };
    let mut python = Command::new(fixture("venv").join("bin/python"));
    python.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"));
    python.args(["-B", "-c", PYTHON]);
    let first = node("npm", ["sdk/client/index.js", "sdk/client/streamableHttp.js"]);
    let clients = [first, node("typescript", ["client"; 2]), python].map(|mut client| {
        client.args([&access.url, &access.token]);
        Running::spawn(client)
    });
    for client in clients {
        let seen = client.json();
        let tools = seen[0].as_array().unwrap();
        for name in
            "one_tell two_cut two_untyped two_loose two_hints two_dangling two_pattern two_rows"
                .split(' ')
        {
            assert!(tools.contains(&json!(name)), "{name} in {seen}");
        }
        assert!(!tools.contains(&json!("two_scalar")));
        assert_eq!(seen[1], json!(["one_greet", "two_greet", "two_loose"]));
        assert_eq!((&seen[2], &seen[3]), (&json!(["a", "a", "two://b"]), &json!("cut \u{fffd}")));
    }
    let warning = purser.logged("\"scalar\" is left out").to_string();
    assert_says(&warning, &["two", "`inputSchema`", "does not describe an object"]);

    session.result("logging/setLevel", json!({ "level": "info" }));
    let failed = session.start_call("two_cut", json!({ "fails": true }));
    assert_eq!(session.response(failed)["error"]["message"], "cut \u{fffd}");
    assert_eq!(session.hear(LOG)["params"]["data"], "cut \u{fffd}");
}

#[test]
fn a_link_an_interface_and_a_uri_that_two_tools_have_each_reach_their_own_server() {
    let app =
        json!({ "tools": [{ "name": "app", "_meta": { "ui": { "resourceUri": "ui://app" } } }] });
    let purser = start(["same"; 2], [app.clone(), app]);
    let mut session = Session::open(&purser, "a");
    let reader = |session: &mut Session, uri: &Value| {
        let read = session.result("resources/read", json!({ "uri": uri }));
        assert_eq!(read["contents"][0]["uri"], *uri);
        read["contents"][0]["text"].clone()
    };
    assert_eq!(reader(&mut session, &json!("ui://app")), "one");

    let tools = session.result("tools/list", json!({}));
    let resources = session.result("resources/list", json!({}));
    let templates = session.result("resources/templates/list", json!({}));
    for (place, name) in ["one", "two"].into_iter().enumerate() {
        let mut tools = tools["tools"].as_array().unwrap().iter();
        let app = tools.find(|tool| tool["name"] == format!("{name}_app")).unwrap();
        let template = templates["resourceTemplates"][place]["uriTemplate"].as_str().unwrap();
        let mut uris = vec![
            app["_meta"]["ui"]["resourceUri"].clone(),
            resources["resources"][place]["uri"].clone(),
            template.replace("{name}", "x").into(),
        ];
        for uri in [&format!("report:{name}"), "report:latest", "same://a"] {
            let call = session.start_call(&format!("{name}_link"), json!({ "uri": uri }));
            uris.push(session.response(call)["result"]["content"][0]["uri"].clone());
        }
        assert_eq!(uris[3], format!("report:{name}"));
        uris.iter().for_each(|uri| assert_eq!(reader(&mut session, uri), name, "{uri}"));
    }

    let (second, updated) = (&resources["resources"][1]["uri"], "notifications/resources/updated");
    session.result("resources/subscribe", json!({ "uri": second }));
    let update = json!({ "method": updated, "params": { "uri": "same://a" } });
    session.call("two_tell", json!({ "notifications": [update] }));
    assert_eq!(session.hear(updated)["params"]["uri"], *second);
}
