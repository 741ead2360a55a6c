//! Who is calling the API, and what they may do. Whatever is not granted is denied.

use std::rc::Rc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::config::{AgentName, Grant, Target};
use crate::fleet::tool::Assignment;

/// How many requests one tool may have under way. A message counts until its loop has ended.
pub(crate) const MAX_REQUESTS: usize = 64;

#[derive(Clone)]
pub(crate) enum Account {
    /// Whoever can open the control socket. The operator may call every method.
    Operator,
    Tool(Rc<ToolAccount>),
}

pub(crate) struct ToolAccount {
    /// Called for each request, so that a detach or a reload also affects open connections.
    assignment: Box<dyn Fn() -> Assignment>,
    requests: std::sync::Arc<Semaphore>,
}

impl Account {
    pub(crate) fn of_tool(assignment: impl Fn() -> Assignment + 'static) -> Self {
        Self::Tool(Rc::new(ToolAccount {
            assignment: Box::new(assignment),
            requests: Semaphore::new(MAX_REQUESTS).into(),
        }))
    }

    /// The account's current grants for one method. `None` if it has none.
    pub(crate) fn authority(&self, method: &str) -> Option<Authority> {
        let Self::Tool(tool) = self else { return Some(Authority::Operator) };
        let (kind, action) = method.split_once('.')?;
        let assignment = (tool.assignment)();
        let grants: Vec<_> = assignment
            .definition
            .permissions()
            .iter()
            .filter(|grant| grant.names(kind, action))
            .cloned()
            .collect();
        (!grants.is_empty()).then(|| Authority::Tool {
            name: assignment.definition.name(),
            grants,
            agents: assignment.agents,
        })
    }

    /// Takes a permit for one more request. Fails if a tool has too many under way.
    pub(crate) fn admit(
        &self,
    ) -> Result<Option<OwnedSemaphorePermit>, tokio::sync::TryAcquireError> {
        let Self::Tool(tool) = self else { return Ok(None) };
        tool.requests.clone().try_acquire_owned().map(Some)
    }
}

/// An account's grants of one action.
pub(crate) enum Authority {
    Operator,
    Tool {
        name: String,
        grants: Vec<Grant>,
        /// The agents that `within = "self"` stands for.
        agents: Vec<AgentName>,
    },
}

impl Authority {
    pub(crate) fn reaches(&self, target: Target) -> bool {
        match self {
            Self::Operator => true,
            Self::Tool { grants, .. } => grants.iter().any(|grant| grant.reaches(target)),
        }
    }

    /// Whether the grants cover a target whose only tag is its name.
    pub(crate) fn reaches_named(&self, name: &str) -> bool {
        self.reaches(Target::Existing { tags: &[name], is_own: false })
    }

    pub(crate) fn reaches_agent(&self, name: &str, template: Option<&str>) -> bool {
        let is_own = matches!(self, Self::Tool { agents, .. } if agents.iter().any(|agent| &**agent == name));
        self.reaches(Target::Existing { tags: &[name, template.unwrap_or(name)], is_own })
    }

    pub(crate) fn is_operator(&self) -> bool {
        matches!(self, Self::Operator)
    }
}
