//! One tool call, which is counted and logged once, however it ends.

use std::time::Instant;

use purser_mcp::raw::Object;
use purser_wire::payload::mcp::Answer;
use tracing::info;

use crate::base::config::AgentName;
use crate::base::journal::CALL;
use crate::fleet::tally::{CallOutcome, Tally};
use crate::fleet::tool::Tool;
use crate::run::is_error;

/// Longer names are truncated in the log, since the caller controls them. MCP advises this limit.
const LONGEST_NAME: usize = 128;

/// Dropping this records the call, as cancelled unless [`end`](Self::end) was called.
pub(crate) struct Call {
    agent: AgentName,
    tally: Tally,
    began: Instant,
    tool: Option<Tool>,
    name: String,
    outcome: CallOutcome,
    code: Option<i64>,
}

impl Call {
    pub(crate) fn begin(agent: AgentName, tally: Tally) -> Self {
        let (began, outcome) = (Instant::now(), CallOutcome::Cancelled);
        Self { agent, tally, began, tool: None, name: String::new(), outcome, code: None }
    }

    pub(crate) fn set_name(&mut self, params: &Object) {
        self.name = params.get("name").unwrap_or_default();
        self.name.truncate(self.name.floor_char_boundary(LONGEST_NAME));
    }

    pub(crate) fn set_tool(&mut self, tool: &Tool) {
        self.tool = Some(tool.clone());
    }

    pub(crate) fn end(mut self, answer: &Answer) {
        (self.outcome, self.code) = match answer {
            Ok(result) if is_error(result) => (CallOutcome::ToolError, None),
            Ok(_) => (CallOutcome::Ok, None),
            Err(error) => (CallOutcome::Error, Some(error.code)),
        };
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let (took, tool) = (self.began.elapsed(), self.tool.as_ref().map_or("", Tool::name));
        self.tally.add(tool, self.outcome, took);
        let status = self.tool.as_ref().map(Tool::status);
        info!(
            target: CALL,
            parent: None,
            actor = "call",
            agent = &*self.agent,
            tool,
            project = status.as_ref().and_then(|it| it.assignment.project_path()),
            name = self.name.as_str(),
            outcome = self.outcome.name(),
            code = self.code,
            ms = took.as_micros() as f64 / 1e3,
            "called"
        );
    }
}
