//! The official clients, Inspector and conformance suite.

use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Purser, Running, fixture, wait_until};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// The arguments of `typescript/server.mjs`: each generation on stdio, and the new one on HTTP.
const SERVERS: [&str; 3] = ["old", "new", "web"];

fn with_typescript_servers() -> Purser {
    let mut node = Command::new("node");
    node.args(["--print", "process.execPath"]);
    let node = Running::spawn(node).ok();
    let folder = Path::new(node.trim()).parent().unwrap().display();
    let tools = SERVERS.map(|name| {
        format!(
            "[tools.{name}]
            image = 'host'
            command = ['/node/node', '/typescript/server.mjs', '{name}']
            volumes = ['{folder}:/node:ro', '{}:/typescript:ro']
            start_timeout = '2m'
            {}\n",
            fixture("typescript").display(),
            if name == "web" { "program = 'http'\nport = 8080" } else { "" },
        )
    });
    let purser = Purser::start(&format!("{}[agents.a]\ntools = {SERVERS:?}", tools.concat()), &[]);
    SERVERS.iter().for_each(|name| drop(purser.running(name)));
    purser
}

fn purser_mcp(purser: &Purser) -> [String; 5] {
    let config = purser.path("purser.toml").display().to_string();
    [env!("CARGO_BIN_EXE_purser"), "-c", &config, "mcp", "a"].map(String::from)
}

/// What a tour must see.
fn sights(version: &str) -> Value {
    let of_each = |forms: &[&str]| -> Vec<_> {
        SERVERS.iter().flat_map(|name| forms.iter().map(move |it| format!("{name}{it}"))).collect()
    };
    let mut sights = json!({
        "version": version,
        "tools": of_each(&["_work", "_ask", "_tick"]),
        "prompts": of_each(&["_recipe"]),
        "resources": of_each(&["://clock"]),
        "templates": of_each(&["://notes/{id}"]),
    });
    for name in SERVERS {
        sights[name] = json!({
            "work": format!("{name} worked"),
            "progress": [1, 2],
            "logs": ["trouble"],
            "ask": "Ada roses file:///home",
            "note": format!("{name} note 7"),
            "updated": format!("{name}://clock"),
            "prompt": format!("{name} fig pie"),
            "fruits": ["pear"],
            "ids": ["27"],
        });
    }
    sights
}

#[test]
fn the_python_and_typescript_clients_use_all_of_old_and_new_servers_in_each_generation() {
    let purser = with_typescript_servers();
    let access = purser.access("a");
    let http = ["http".to_owned(), access.url, access.token];
    let stdio = [&["stdio".to_owned()][..], &purser_mcp(&purser)].concat();
    for (program, tour) in [
        (PathBuf::from("node"), fixture("typescript").join("tour.mjs")),
        (fixture("venv").join("bin/python"), Path::new(FIXTURES).join("sdk_tour.py")),
    ] {
        for (mode, version) in [("legacy", "2025-11-25"), ("auto", "2026-07-28")] {
            for way in [&http[..], &stdio] {
                let mut command = Command::new(&program);
                command.arg(&tour).arg(mode).args(way);
                let seen = Running::spawn(command).json();
                assert_eq!(seen, sights(version), "{tour:?} on {}", way[0]);
            }
        }
    }
    assert!(purser.ps().tools.iter().all(|tool| tool.restarts == 0));
}

/// Runs a script of the fixture `conformance`, which needs a newer Node than the others do.
fn conformance(script: &str) -> Command {
    let folder = fixture("conformance");
    let mut command = Command::new(folder.join("node/bin/node"));
    command.arg(folder.join(script));
    command
}

#[test]
#[ignore = "it needs a large download; run tests/mcp-conformance"]
fn the_inspector_works_with_old_and_new_servers_in_each_generation() {
    let purser = with_typescript_servers();
    let (access, [command, arguments @ ..]) = (purser.access("a"), purser_mcp(&purser));
    let headers = json!({ "Authorization": format!("Bearer {}", access.token) });
    let ways = json!({ "mcpServers": {
        "http": { "type": "http", "url": access.url, "headers": headers },
        "stdio": { "command": command, "args": arguments },
    }});
    purser.write("inspector.json", &ways.to_string());
    for (way, era) in ["http", "stdio"].iter().flat_map(|way| [(way, "legacy"), (way, "modern")]) {
        let inspect = |method: &str| {
            let mut command = conformance("node_modules/.bin/mcp-inspector");
            command.env("HOME", purser.path("")).current_dir(purser.path(""));
            command.args(["--cli", "--config", "inspector.json", "--server", way]);
            command.args(["--protocol-era", era, "--method"]).args(method.split(' '));
            Running::spawn(command).json()
        };
        assert_eq!(inspect("tools/list")["tools"].as_array().unwrap().len(), 9);
        for name in SERVERS {
            let call = inspect(&format!("tools/call --tool-name {name}_work"));
            assert_eq!(call["content"][0]["text"], format!("{name} worked"));
        }
        let read = inspect("resources/read --uri new://notes/7");
        assert_eq!(read["contents"][0]["text"], "new note 7");
        let prompt = inspect("prompts/get --prompt-name old_recipe --prompt-args fruit=fig");
        assert_eq!(prompt["messages"][0]["content"]["text"], "old fig pie");
    }
}

#[test]
#[ignore = "it needs a large download; run tests/mcp-conformance"]
fn the_conformance_suite_passes_through_purser_what_it_passes_directly() {
    let config = format!(
        "[tools.fixtures]
        image = 'host'
        program = 'http'
        port = 8080
        command = ['/venv/bin/python', '/conformance/server.py']
        volumes = ['{}:/venv:ro', '{FIXTURES}/conformance:/conformance:ro']
        start_timeout = '2m'
        [agents.a]
        tools = ['fixtures']",
        fixture("venv").display()
    );
    let purser = Purser::start(&config, &[]);
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut direct = Command::new(fixture("venv").join("bin/python"));
    direct.arg(format!("{FIXTURES}/conformance/server.py")).env("PORT", address.port().to_string());
    let _direct = Running::spawn(direct);
    wait_until("the server to listen", || TcpStream::connect(address).is_ok());
    purser.running("fixtures");

    let access = purser.access("a");
    let mut compare = conformance("compare.mjs");
    compare.arg(format!("http://{address}/mcp"));
    compare.args([access.url.replace("/mcp", "/tools/fixtures/mcp"), access.token]);
    // It prints its counts, and the suite has its own deadlines.
    assert!(compare.status().unwrap().success());
}
