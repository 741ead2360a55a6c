//! Database scopes' names, which say which agent or tool owns a database.

use std::fmt;
use std::sync::Arc;

use crate::base::config::{AgentConfig, AgentName, Project};

/// The name of one database scope, as the operator types it. The names of agents, templates and
/// tools contain no `/`, `:` or `@`, so two scopes never have the same name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DatabaseScope(Arc<str>);

impl DatabaseScope {
    pub(crate) fn of_agent(agent: &AgentName) -> Self {
        Self((**agent).into())
    }

    /// The scope of a tool that runs for this agent alone, whether it is transient or a service.
    pub(crate) fn of_agents_tool(agent: &AgentName, tool: &str) -> Self {
        Self(format!("{agent}/{tool}").into())
    }

    pub(crate) fn of_templates_tool(template: &str, tool: &str) -> Self {
        Self(format!("template:{template}/{tool}").into())
    }

    pub(crate) fn of_global_tool(tool: &str) -> Self {
        Self(format!("global:{tool}").into())
    }

    /// The scopes that an agent's tool can have, one for each value of its `scope` key.
    pub(crate) fn all_of_tool(name: &AgentName, agent: &AgentConfig, tool: &str) -> [Self; 3] {
        let template = agent.template.as_deref().unwrap_or(name);
        [
            Self::of_agents_tool(name, tool),
            Self::of_templates_tool(template, tool),
            Self::of_global_tool(tool),
        ]
    }

    /// The scope of this tool's container for one project.
    pub(crate) fn in_project(self, project: Option<&Project>) -> Self {
        match project {
            Some(project) => Self(format!("{self}@{}", project.id()).into()),
            None => self,
        }
    }

    /// What the scopes of this tool in all projects have in common.
    pub(crate) fn without_project(&self) -> &str {
        self.0.split_once('@').map_or(&self.0, |(scope, _)| scope)
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for DatabaseScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
