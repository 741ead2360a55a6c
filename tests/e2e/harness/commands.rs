//! The commands that tests use most, with their output parsed.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Process, Purser, Running, cluster, wait_for};

/// `purser ps --json`. The rows are spelled out here because scripts depend on these names.
#[derive(Debug, Deserialize)]
pub(crate) struct Listing {
    pub(crate) agents: Vec<AgentRow>,
    pub(crate) tools: Vec<ToolRow>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct AgentRow {
    pub(crate) name: String,
    pub(crate) state: String,
    pub(crate) run: Option<String>,
    pub(crate) pid: Option<u32>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct ToolRow {
    pub(crate) name: String,
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) scope: Option<String>,
    pub(crate) project: Option<String>,
    pub(crate) template: Option<String>,
    pub(crate) state: String,
    pub(crate) attached: Vec<String>,
    pub(crate) restarts: u32,
    pub(crate) run: Option<String>,
    pub(crate) pid: Option<u32>,
}

impl AgentRow {
    /// Its container's PID 1.
    pub(crate) fn process(&self) -> Process {
        process(self.pid, self.run.as_deref())
    }
}

impl ToolRow {
    /// Its container's PID 1.
    pub(crate) fn process(&self) -> Process {
        process(self.pid, self.run.as_deref())
    }
}

fn process(pid: Option<u32>, run: Option<&str>) -> Process {
    let found = match cluster::is_in_use() {
        true => run.and_then(cluster::proxy_of),
        false => pid.and_then(Process::of),
    };
    found.expect("it has a container")
}

/// `purser url --json`.
#[derive(Deserialize)]
pub(crate) struct Access {
    pub(crate) url: String,
    pub(crate) token: String,
}

impl Purser {
    #[track_caller]
    pub(crate) fn ps(&self) -> Listing {
        serde_json::from_value(self.run(&["ps", "--json"]).json()).unwrap()
    }

    #[track_caller]
    pub(crate) fn agent(&self, name: &str) -> AgentRow {
        self.ps().agents.into_iter().find(|agent| agent.name == name).expect("the agent is listed")
    }

    /// The containers of one tool.
    #[track_caller]
    pub(crate) fn tools(&self, name: &str) -> Vec<ToolRow> {
        self.ps().tools.into_iter().filter(|tool| tool.name == name).collect()
    }

    /// Waits until a container of the tool is running.
    #[track_caller]
    pub(crate) fn running(&self, name: &str) -> ToolRow {
        wait_for(&format!("tool {name} to run"), || {
            self.tools(name).into_iter().find(|tool| tool.state == "running")
        })
    }

    pub(crate) fn call(&self, agent: &str, tool: &str, arguments: Value) -> Running {
        self.run(&["call", agent, tool, &arguments.to_string()])
    }

    /// Runs a shell command in the container of a toolbox.
    pub(crate) fn sh(&self, agent: &str, tool: &str, command: &str) -> Running {
        self.call(agent, &format!("{tool}_sh"), json!({ "command": command }))
    }

    pub(crate) fn send(&self, agent: &str, text: &str) -> Running {
        self.run(&["send", agent, text])
    }

    #[track_caller]
    pub(crate) fn reload(&self, config: &str) {
        self.configure(config);
        self.run(&["reload"]).ok();
    }

    #[track_caller]
    pub(crate) fn access(&self, agent: &str) -> Access {
        serde_json::from_value(self.run(&["url", agent, "--json"]).json()).unwrap()
    }

    #[track_caller]
    pub(crate) fn vault_set(&self, key: &str, value: &str) {
        self.run(&["vault", "set", key]).input(value).ok();
    }

    #[track_caller]
    pub(crate) fn vault_get(&self, key: &str) -> String {
        self.run(&["vault", "get", key]).ok()
    }

    /// The first value of the key in `vault ls --json`, once nobody holds it or waits for it.
    #[track_caller]
    pub(crate) fn free_value(&self, key: &str) -> Value {
        wait_for(&format!("{key} to be free"), || {
            let keys = self.run(&["vault", "ls", "--json"]).json();
            let row = keys.as_array()?.iter().find(|row| row["key"] == key)?;
            let value = &row["slots"][0];
            (value["holder"].is_null() && row["waiting"] == json!([])).then(|| value.clone())
        })
    }

    /// Waits for the key to have this value. A rotation is stored after the call that caused it is
    /// answered.
    #[track_caller]
    pub(crate) fn wait_for_value(&self, key: &str, value: &str) {
        wait_for(&format!("{key} to be {value}"), || (self.vault_get(key) == value).then_some(()));
    }

    /// The records of `purser logs --json`.
    #[track_caller]
    pub(crate) fn journal(&self) -> Vec<Value> {
        let lines = self.run(&["logs", "--json", "-n", "100000"]).ok();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits for the first record whose message has `text`.
    #[track_caller]
    pub(crate) fn logged(&self, text: &str) -> Value {
        let has_it = |record: &Value| record["message"].as_str().unwrap().contains(text);
        wait_for(&format!("{text:?} in the journal"), || self.journal().into_iter().find(has_it))
    }
}
