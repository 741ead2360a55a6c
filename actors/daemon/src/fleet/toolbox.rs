//! The tools that one agent has right now. The Supervisor keeps its services up to date, and the
//! Agent its transient tools. A client on the control socket has a toolbox of its own, with the
//! services of its project.

use futures_util::future::join_all;
use purser_mcp::Quota;
use purser_wire::Budget;
use tokio::sync::{mpsc, oneshot};

use crate::base::config::AgentName;
use crate::base::job::Prompt;
use crate::base::published::Publisher;
use crate::fleet::links::Links;
use crate::fleet::load::Load;
use crate::fleet::tally::Tally;
use crate::fleet::tool::{Session, Tool};
use crate::run::fault::Fault;

pub(crate) type Toolbox = Publisher<Tools>;

#[derive(Clone, Default)]
pub(crate) struct Tools {
    pub(crate) services: Vec<ToolEntry>,
    /// `None` while the agent has no run, or before the run's dependencies are known.
    pub(crate) transients: Option<Vec<ToolEntry>>,
    pub(crate) agents: Vec<AgentTool>,
    pub(crate) calls: Tally,
    pub(crate) links: Links,
    pub(crate) load: Load,
    pub(crate) quota: Quota,
    /// Shared by the agent's clients on HTTP, which do not have to say when they leave.
    pub(crate) http_session: Session,
}

#[derive(Clone, PartialEq)]
pub(crate) struct ToolEntry {
    /// Its name in the config, or the first digits of its template's id.
    pub(crate) name: String,
    /// An error says why this agent may not be attached to the tool.
    pub(crate) tool: Result<Tool, Fault>,
    /// Other agents may use the same container.
    pub(crate) is_shared: bool,
}

/// Another agent that this one has as a tool.
#[derive(Clone)]
pub(crate) struct AgentTool {
    pub(crate) name: AgentName,
    pub(crate) delegations: mpsc::UnboundedSender<Delegation>,
}

/// One agent's message to another.
pub(crate) struct Delegation {
    pub(crate) from: AgentName,
    pub(crate) to: AgentName,
    pub(crate) prompt: Prompt,
    /// Gets the reply's text. An error also says why the job is not done.
    pub(crate) answer: oneshot::Sender<Result<String, String>>,
}

impl Tools {
    pub(crate) fn new(agent: &AgentName, budget: &Budget) -> Self {
        let quota = Quota {
            requests: budget.share(format!("agent {agent}'s requests in flight")),
            answers: budget.share(format!("agent {agent}'s unread answers")),
        };
        Self { quota, ..Self::default() }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &ToolEntry> {
        self.services.iter().chain(self.transients.iter().flatten())
    }

    pub(crate) fn service_tools(&self) -> impl Iterator<Item = &Tool> {
        self.services.iter().flat_map(|entry| &entry.tool)
    }

    pub(crate) fn transient_tools(&self) -> impl Iterator<Item = &Tool> {
        self.transients.iter().flatten().flat_map(|entry| &entry.tool)
    }

    /// By its name, or else by its template's id.
    pub(crate) fn find(&self, name: &str) -> Option<&ToolEntry> {
        let by_id = || {
            self.entries()
                .find(|entry| entry.tool.as_ref().is_ok_and(|tool| tool.has_template(name)))
        };
        self.entries().find(|entry| entry.name == name).or_else(by_id)
    }
}

/// Resolves when these tools have handled all that they were sent. A tool's actor can be on another
/// thread, so without this a call could find the tool as it was before a change.
pub(crate) async fn flush<'a>(tools: impl Iterator<Item = &'a Tool>) {
    join_all(tools.map(Tool::flush)).await;
}

/// Copies the agent's transient tools, and the agents that it has as tools, into a client's toolbox.
pub(crate) fn follow_agent(agents: &Toolbox, clients: &Toolbox) {
    if agents == clients {
        return;
    }
    clients.modify_and_wake_if(|tools| {
        // Read under the lock, so that if two threads race, the later one writes the newer tools.
        let agents = agents.get();
        let (transients, agents) = (agents.transients.clone(), agents.agents.clone());
        let is_same = tools.transients.iter().flatten().eq(transients.iter().flatten())
            && tools.agents.iter().map(|it| &it.name).eq(agents.iter().map(|it| &it.name));
        (tools.transients, tools.agents) = (transients, agents);
        !is_same
    });
}
