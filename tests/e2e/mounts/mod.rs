//! An agent's files, live in its transient tools.

mod confinement;
mod lifetime;
mod programs;
mod semantics;

use crate::harness::Purser;

const WORKSPACE: &str = "mounts = [{ agent = '/workspace', tool = '/data' }]";

/// The agent `coder` and its transient toolbox `box`, each with these keys besides.
fn config(tool_keys: &str, agent_keys: &str) -> String {
    format!(
        "[tools.box]
        $TOOL
        type = 'transient'
        {tool_keys}
        [agents.coder]
        $AGENT
        tools = ['box']
        {agent_keys}"
    )
}

/// The tool works in `/data`, which is the agent's `/workspace`.
fn lending(tool_keys: &str, agent_keys: &str) -> Purser {
    Purser::start(&config(&format!("{WORKSPACE}\nworkdir = '/data'\n{tool_keys}"), agent_keys), &[])
}

impl Purser {
    /// All that a script printed in the agent. It must succeed.
    #[track_caller]
    fn in_agent(&self, script: &str) -> String {
        self.send("coder", &format!("exec 2>&1; set -e\n{script}")).ok().trim_end().to_owned()
    }

    /// All that a script printed in the tool.
    #[track_caller]
    fn in_tool(&self, script: &str) -> String {
        self.sh("coder", "box", &format!("exec 2>&1\n{script}")).ok().trim_end().to_owned()
    }
}
