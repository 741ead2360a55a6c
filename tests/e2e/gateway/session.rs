//! A client of the old generation that shows every message, and sends what the test says.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Purser, Running, wait_for, wait_until};

pub(super) struct Session {
    process: Running,
    last_id: u64,
    /// The result of `initialize`.
    pub(super) greeting: Value,
}

impl Session {
    /// Through `purser mcp`. It offers to answer questions.
    pub(super) fn open(purser: &Purser, agent: &str) -> Self {
        // A busy machine can take longer over a start than a list waits.
        wait_until("the tools", || purser.ps().tools.iter().all(|it| it.state != "starting"));
        Self::offering(purser, agent, json!({ "elicitation": {}, "sampling": {}, "roots": {} }))
    }

    pub(super) fn offering(purser: &Purser, agent: &str, capabilities: Value) -> Self {
        Self::of(purser.command(&["-c", "purser.toml", "mcp", agent]), capabilities)
    }

    pub(super) fn of(command: Command, capabilities: Value) -> Self {
        let mut session =
            Self { process: Running::spawn(command), last_id: 0, greeting: Value::Null };
        let hello = json!({ "protocolVersion": "2025-11-25", "capabilities": capabilities });
        session.greeting = session.result("initialize", hello);
        session.send(json!({ "method": "notifications/initialized" }));
        session
    }

    pub(super) fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.process.write(&format!("{message}\n"));
    }

    /// Sends a request, and returns its id.
    pub(super) fn start(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.send(json!({ "id": self.last_id, "method": method, "params": params }));
        self.last_id
    }

    /// Every call has the same progress token.
    pub(super) fn start_call(&mut self, tool: &str, arguments: Value) -> u64 {
        let meta = json!({ "progressToken": "same" });
        self.start("tools/call", json!({ "name": tool, "arguments": arguments, "_meta": meta }))
    }

    pub(super) fn cancel(&mut self, id: u64) {
        self.send(json!({ "method": "notifications/cancelled", "params": { "requestId": id } }));
    }

    /// All that has come so far.
    pub(super) fn messages(&self) -> Vec<Value> {
        let output = self.process.stdout();
        let lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// One member of the parameters of each message so far that has this method.
    pub(super) fn heard(&self, method: &str, member: &str) -> Vec<Value> {
        let messages = self.messages().into_iter().filter(|message| message["method"] == method);
        messages.map(|message| message["params"][member].clone()).collect()
    }

    /// Waits for the first message with this method.
    #[track_caller]
    pub(super) fn hear(&self, method: &str) -> Value {
        wait_for(method, || self.messages().into_iter().find(|it| it["method"] == method))
    }

    #[track_caller]
    pub(super) fn response(&self, id: u64) -> Value {
        let answer = || self.messages().into_iter().find(|message| message["id"] == id);
        wait_for(&format!("the answer to request {id}"), answer)
    }

    #[track_caller]
    pub(super) fn result(&mut self, method: &str, params: Value) -> Value {
        let id = self.start(method, params);
        let response = self.response(id);
        response.get("result").unwrap_or_else(|| panic!("{method}: {response}")).clone()
    }

    /// The text of a call that succeeds.
    #[track_caller]
    pub(super) fn text(&self, id: u64) -> String {
        let response = self.response(id);
        let text = response["result"]["content"][0]["text"].as_str();
        text.unwrap_or_else(|| panic!("{response}")).to_owned()
    }

    #[track_caller]
    pub(super) fn call(&mut self, tool: &str, arguments: Value) -> String {
        let id = self.start_call(tool, arguments);
        self.text(id)
    }

    /// `kind` is `tools` or `prompts`.
    #[track_caller]
    pub(super) fn names(&mut self, kind: &str) -> Vec<String> {
        let list = self.result(&format!("{kind}/list"), json!({}));
        assert_eq!(list.get("nextCursor"), None);
        let items = list[kind].as_array().unwrap().iter();
        items.map(|item| item["name"].as_str().unwrap().to_owned()).collect()
    }
}

pub(super) const PROGRESS: &str = "notifications/progress";
pub(super) const LOG: &str = "notifications/message";

/// For the tool `tell`.
pub(super) fn progress(message: &str) -> Value {
    let params = json!({ "progressToken": "$TOKEN", "progress": 1, "message": message });
    json!({ "method": PROGRESS, "params": params })
}

/// For the tool `tell`.
pub(super) fn log(level: &str, data: &str) -> Value {
    json!({ "method": LOG, "params": { "level": level, "data": data } })
}

/// The arguments of the tool `ask`.
pub(super) fn elicitation(message: &str) -> Value {
    json!({ "method": "elicitation/create", "params": { "message": message } })
}
