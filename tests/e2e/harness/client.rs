//! The official Python SDK's client.

use std::process::Command;

use serde_json::{Value, json};

use super::{BINARY, Purser, Running, fixture, wait_for};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/sdk_client.py");

/// Which version of MCP the client uses.
#[derive(Clone, Copy)]
pub(crate) enum Generation {
    /// With `initialize`.
    Handshake,
    /// The newest that `server/discover` offers.
    Stateless,
}

/// One session.
pub(crate) struct Client {
    process: Running,
    answered: usize,
}

impl Client {
    pub(crate) fn http(generation: Generation, url: &str, token: &str) -> Self {
        Self::start(generation, &["http", url, token])
    }

    /// Starts a client that connects through `purser mcp`.
    pub(crate) fn stdio(generation: Generation, purser: &Purser, agent: &str) -> Self {
        let config = purser.path("purser.toml");
        Self::start(generation, &["stdio", BINARY, "-c", config.to_str().unwrap(), "mcp", agent])
    }

    fn start(generation: Generation, server: &[&str]) -> Self {
        let mode = match generation {
            Generation::Handshake => "legacy",
            Generation::Stateless => "auto",
        };
        let mut command = Command::new(fixture("venv").join("bin/python"));
        command.args([SCRIPT, mode]).args(server);
        Self { process: Running::spawn(command), answered: 0 }
    }

    /// `request` is the name of one of the client's methods, then its arguments.
    #[track_caller]
    pub(crate) fn ask(&mut self, request: Value) -> Value {
        self.process.write(&format!("{request}\n"));
        let answer = wait_for(&format!("the answer to {request}"), || {
            assert!(self.process.is_running(), "the client ended:\n{}", self.process.stderr());
            let output = self.process.stdout();
            let line = output.split_inclusive('\n').nth(self.answered)?.strip_suffix('\n')?;
            Some(serde_json::from_str(line).unwrap())
        });
        self.answered += 1;
        answer
    }

    #[track_caller]
    pub(crate) fn tool_names(&mut self) -> Vec<String> {
        let list = self.ask(json!(["list_tools"]));
        let tools = list["tools"].as_array().unwrap_or_else(|| panic!("{list}"));
        tools.iter().map(|tool| tool["name"].as_str().unwrap().to_owned()).collect()
    }

    /// The text of a call that succeeds.
    #[track_caller]
    pub(crate) fn call(&mut self, tool: &str, arguments: Value) -> String {
        let result = self.ask(json!(["call_tool", tool, arguments]));
        let text = result["content"][0]["text"].as_str().filter(|_| result["isError"] != true);
        text.unwrap_or_else(|| panic!("{tool}: {result}")).to_owned()
    }
}
