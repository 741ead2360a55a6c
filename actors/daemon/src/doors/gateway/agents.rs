//! Other agents as tools. Each offers one, `AGENT_message`, which sends a message and awaits the reply.

use purser_mcp::raw::Object;
use purser_wire::payload::json;
use purser_wire::payload::mcp::{Answer, McpError};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::oneshot;

use super::{Endpoint, invalid, names};
use crate::base::config::AgentName;
use crate::base::job::Prompt;
use crate::fleet::toolbox::{AgentTool, Delegation};

#[derive(Deserialize)]
struct Arguments {
    text: String,
    #[serde(default)]
    new: bool,
}

impl Endpoint {
    pub(super) fn list_agents(&self) -> Vec<Box<RawValue>> {
        self.toolbox.get().agents.iter().map(|agent| definition(&agent.name)).collect()
    }

    /// The agent that a call to the merged endpoint is for.
    pub(super) fn called_agent(&self, call: &Object) -> Option<AgentTool> {
        let tools = self.toolbox.get();
        let mut agents = tools.agents.iter().filter(|_| self.only.is_none());
        agents.find(|agent| call.get("name") == Some(merged_name(&agent.name))).cloned()
    }
}

/// There is no time limit besides the other agent's `timeout`.
pub(super) async fn message(from: &AgentName, to: AgentTool, call: &Object<'_>) -> Answer {
    let Arguments { text, new } = call
        .get("arguments")
        .ok_or_else(|| invalid("the arguments are `text`, a string, and optionally `new`"))?;
    let (answer, answered) = oneshot::channel();
    let prompt = Prompt { text: text.into(), is_new: new };
    to.delegations.send(Delegation { from: from.clone(), to: to.name, prompt, answer }).ok();
    let reply = answered.await.map_err(|_| McpError::internal("the daemon is shutting down"))?;
    let (Ok(text) | Err(text)) = &reply;
    Ok(json(&json!({ "content": [{ "type": "text", "text": text }], "isError": reply.is_err() })))
}

fn merged_name(agent: &str) -> String {
    names::merge(agent, "message")
}

fn definition(agent: &str) -> Box<RawValue> {
    let tool = json!({
        "name": merged_name(agent),
        "description": format!("Send a message to the agent {agent}, and await its reply."),
        "inputSchema": {
            "type": "object",
            "properties": {
                "text": { "type": "string", "description": "The message" },
                "new": { "type": "boolean", "description": "Start a new conversation" },
            },
            "required": ["text"],
        },
    });
    serde_json::value::to_raw_value(&tool).expect("it is JSON")
}
