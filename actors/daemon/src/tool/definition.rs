//! What a tool is, and what its owner wants of it.

use std::sync::Arc;
use std::time::Duration;

use purser_wire::Client;
use tracing::Span;

use crate::bindings::Bindings;
use crate::blueprint::Blueprint;
use crate::config::{AgentName, Grant, Lifetime, NameFilter, ServiceScope, ToolConfig};
use crate::daemon::Shared;
use crate::database::DatabaseScope;
use crate::fault::Fault;
use crate::loans::Lender;
use crate::vault::Holder;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Definition {
    /// By the config. Its image is looked up at each start.
    Listed(Arc<ToolConfig>),
    /// By an agent's program.
    Declared(Arc<Blueprint>),
}

impl Definition {
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Listed(tool) => tool.container.entry.name.clone(),
            Self::Declared(blueprint) => blueprint.template.id().short().to_owned(),
        }
    }

    pub(crate) fn lifetime(&self) -> Lifetime {
        match self {
            Self::Listed(tool) => tool.lifetime,
            Self::Declared(blueprint) => {
                blueprint.template.lifetime().unwrap_or(Lifetime::Transient)
            }
        }
    }

    pub(crate) fn permissions(&self) -> &[Grant] {
        match self {
            Self::Listed(tool) => &tool.permissions,
            Self::Declared(blueprint) => &blueprint.template.permissions,
        }
    }

    /// Gets the image, and a connection to run it on. `waiting` hears what takes time.
    pub(crate) async fn prepare(
        &self,
        shared: &Shared,
        actor: &Span,
        waiting: impl Fn(String),
    ) -> Result<(Blueprint, Client), Fault> {
        let blueprint = match self {
            Self::Declared(blueprint) => Blueprint::clone(blueprint),
            Self::Listed(tool) => Blueprint::of_tool(
                tool,
                shared.providers.resolve(&tool.container, actor, waiting).await?,
            ),
        };
        let provider = shared.providers.connect(&blueprint.placement).await?;
        Ok((blueprint, provider))
    }

    pub(super) fn timeout(&self) -> Duration {
        if let Self::Listed(tool) = self { tool.timeout } else { ToolConfig::DEFAULT_TIMEOUT }
    }

    pub(super) fn sleep_after(&self) -> Option<Duration> {
        if let Self::Listed(tool) = self { tool.sleep_after } else { None }
    }

    /// `None` if agents get all of its tools.
    pub(super) fn filter(&self) -> Option<&NameFilter> {
        if let Self::Listed(tool) = self {
            Some(&tool.filter).filter(|it| !it.is_open())
        } else {
            None
        }
    }

    /// Whether other agents may use the same container.
    pub(super) fn is_shared(&self) -> bool {
        matches!(self.lifetime(), Lifetime::Service(ServiceScope::Template | ServiceScope::Global))
    }

    pub(super) fn has_same_container_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Listed(one), Self::Listed(other)) => one.container == other.container,
            _ => self == other,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Assignment {
    pub(crate) definition: Definition,
    pub(crate) bindings: Bindings,
    pub(crate) database: DatabaseScope,
    /// The agents that it runs for.
    pub(crate) agents: Vec<AgentName>,
    /// The run whose files a transient tool mounts.
    pub(crate) lender: Option<Lender>,
}

impl Assignment {
    pub(super) fn holder(&self) -> Holder {
        let name = self.definition.name();
        Holder::Tool(match (self.definition.lifetime(), self.agents.first()) {
            (Lifetime::Transient | Lifetime::Service(ServiceScope::Instance), Some(agent)) => {
                format!("{name} of agent {agent}")
            }
            _ => name,
        })
    }
}
