//! Whose database it is.

use std::fmt;
use std::sync::Arc;

use crate::config::AgentName;
use crate::tool::Definition;

/// The name of one database scope, as the operator types it. No name of an agent, a template or a
/// tool has a `/` or a `:`, so two scopes never share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DatabaseScope(Arc<str>);

impl DatabaseScope {
    pub(crate) fn of_agent(agent: &AgentName) -> Self {
        Self((**agent).into())
    }

    /// Of a tool that runs for this agent alone, whether transient or a service.
    pub(crate) fn of_agents_tool(agent: &AgentName, tool: &Definition) -> Self {
        Self(format!("{agent}/{}", lasting_name(tool)).into())
    }

    pub(crate) fn of_templates_tool(template: &str, tool: &Definition) -> Self {
        Self(format!("template:{template}/{}", lasting_name(tool)).into())
    }

    pub(crate) fn of_global_tool(tool: &Definition) -> Self {
        Self(format!("global:{}", lasting_name(tool)).into())
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

/// A config's tool goes by its name, so that a new image keeps the data. A declared one goes by its
/// whole id, since a program could find a template whose first digits are another's.
fn lasting_name(tool: &Definition) -> String {
    match tool {
        Definition::Listed(_) => tool.name(),
        Definition::Declared(blueprint) => blueprint.template.id().to_string(),
    }
}

impl fmt::Display for DatabaseScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
