//! All that the config says about one agent.

use indexmap::IndexMap;
use purser_wire::payload::adapter::Program;
use purser_wire::payload::secret::Mode;

use crate::base::config::{
    AgentConfig, AgentName, BrokeredKind, Config, EntryKind, Lifetime, OAuth, ToolConfig, ToolName,
    VaultKey,
};
use crate::fleet::lifecycle::Change;
use crate::resources::bindings::Bindings;

#[derive(Debug, PartialEq)]
pub(crate) struct Plan {
    pub(crate) name: AgentName,
    pub(crate) config: AgentConfig,
    pub(crate) tools: IndexMap<ToolName, ToolConfig>,
    pub(crate) idle: Option<std::time::Duration>,
}

impl Plan {
    pub(crate) fn all(config: &Config) -> impl Iterator<Item = Self> {
        config.agents.iter().map(|(name, agent)| {
            let tools = agent
                .tools
                .iter()
                .filter_map(|tool| Some((tool.clone(), config.tools.get(tool)?.clone())))
                .filter(|(_, tool)| tool.is_enabled);
            Self {
                name: name.clone(),
                config: agent.clone(),
                tools: tools.collect(),
                idle: config.agent_idle,
            }
        })
    }

    /// The secrets that the agent may take. The tools that its program declares get the same.
    pub(crate) fn own_bindings(&self) -> Bindings {
        let secrets =
            self.config.container.as_ref().map(|container| container.entry.secrets.clone());
        Bindings::new(
            EntryKind::Agent.path(&self.name),
            &secrets.unwrap_or_default(),
            &self.name,
            &self.config.bind,
        )
        .brokering(self.config.container.iter().flat_map(|it| it.brokered.clone()).collect())
    }

    /// The secrets that the tool of this name may take when it runs for this agent.
    pub(crate) fn tool_bindings(&self, name: &str) -> Bindings {
        match self.tools.get(name) {
            Some(tool) => Bindings::new(
                EntryKind::Tool.path(name),
                &tool.container.entry.secrets,
                &self.name,
                &self.config.bind,
            ),
            None => self.own_bindings(),
        }
    }

    pub(crate) fn readable_secrets(&self) -> Vec<String> {
        self.config.container.iter().flat_map(|it| it.readable_secrets()).map(Into::into).collect()
    }

    /// The settings of each login, of the agent or of its tools, that is bound to `key`.
    pub(crate) fn logins_in(&self, key: &VaultKey) -> impl Iterator<Item = &OAuth> {
        let tools = self.tools.values().map(|tool| &tool.container);
        let secrets = tools.chain(&self.config.container).flat_map(|it| &it.brokered);
        secrets.filter_map(move |(name, secret)| match &secret.kind {
            BrokeredKind::OAuth(login) if self.config.bind.get(name) == Some(key) => Some(&**login),
            _ => None,
        })
    }

    pub(crate) fn transients(&self) -> impl Iterator<Item = (&ToolName, &ToolConfig)> {
        self.tools.iter().filter(|(_, tool)| tool.lifetime == Lifetime::Transient)
    }

    /// The names of its tools that have one container for each project.
    pub(crate) fn project_tools(&self) -> impl Iterator<Item = &str> {
        self.tools.iter().filter(|(_, tool)| tool.project.is_some()).map(|(name, _)| &**name)
    }

    /// Whether the agent has no image, and so is an MCP client outside Purser.
    pub(crate) fn is_outside(&self) -> bool {
        self.config.container.is_none()
    }

    pub(crate) fn has_rotating_secret(&self) -> bool {
        let mut secrets = self.config.container.iter().flat_map(|it| it.entry.secrets.values());
        secrets.any(|secret| secret.mode == Mode::Rotating)
    }

    pub(crate) fn is_native(&self) -> bool {
        self.config
            .container
            .as_ref()
            .is_some_and(|container| matches!(container.entry.program, Program::Native { .. }))
    }

    /// Whether some of its tools may exist, or be known, only while it has a run.
    pub(crate) fn has_per_run_tools(&self) -> bool {
        self.is_native() || self.transients().next().is_some()
    }

    pub(crate) fn change_from(&self, old: &Self) -> Change {
        if self.config.container != old.config.container
            || self.config.permissions != old.config.permissions
            || self.transients().ne(old.transients())
        {
            Change::Container
        } else if self.config.bind != old.config.bind {
            Change::Bindings
        } else {
            Change::Other
        }
    }
}
