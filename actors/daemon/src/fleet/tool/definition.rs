//! A tool's definition, and its assignment: the agents and the bindings that it runs with.

use std::sync::Arc;
use std::time::Duration;

use tracing::Span;

use super::DefinitionKind;
use crate::base::config::{
    AgentName, Brokered, EntryKind, Grant, Lifetime, NameFilter, Project, ServiceScope, SignIn,
    ToolConfig,
};
use crate::base::template::TemplateId;
use crate::fleet::lifecycle::Change;
use crate::resources::bindings::Bindings;
use crate::resources::blueprint::Blueprint;
use crate::resources::database::DatabaseScope;
use crate::resources::vault::Holder;
use crate::run::RunStatus;
use crate::run::fault::Fault;
use crate::run::launcher::Launcher;
use crate::run::mounts::MountSource;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Definition {
    /// Listed in the config. Its image is looked up at each start.
    Listed(Arc<ToolConfig>),
    /// Declared by an agent's program.
    Declared(Arc<Blueprint>),
}

impl Definition {
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Listed(tool) => tool.container.entry.name.clone(),
            Self::Declared(blueprint) => blueprint.template.id().short().to_owned(),
        }
    }

    /// The name under which its data is kept. A listed tool uses its name, so that a new image keeps
    /// the data. A declared one uses its whole id, since a program could craft a template whose
    /// first digits match another's.
    pub(crate) fn unique_name(&self) -> String {
        self.template_id().map_or_else(|| self.name(), |id| id.to_string())
    }

    /// `None` for a listed tool, whose template depends on its image's digest.
    pub(super) fn template_id(&self) -> Option<TemplateId> {
        if let Self::Declared(blueprint) = self { Some(blueprint.template.id()) } else { None }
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

    /// A declared tool's secrets are known only once its `run` has registered.
    pub(crate) fn readable_secrets(&self, run: Option<&RunStatus>) -> Vec<String> {
        match self {
            Self::Listed(tool) => tool.container.readable_secrets().map(Into::into).collect(),
            Self::Declared(blueprint) => {
                let taken = run.iter().flat_map(|run| run.declared.keys());
                taken
                    .filter(|name| blueprint.brokered.get(*name).is_none_or(Brokered::is_watched))
                    .cloned()
                    .collect()
            }
        }
    }

    pub(super) fn timeout(&self) -> Duration {
        if let Self::Listed(tool) = self { tool.timeout } else { ToolConfig::DEFAULT_TIMEOUT }
    }

    pub(super) fn sleep_after(&self) -> Option<Duration> {
        if let Self::Listed(tool) = self { tool.sleep_after } else { None }
    }

    pub(super) fn keeps_session(&self) -> bool {
        matches!(self, Self::Listed(tool) if tool.keep_session)
    }

    pub(super) fn is_pinned(&self) -> bool {
        matches!(self, Self::Listed(tool) if tool.is_pinned)
    }

    pub(super) fn sign_in(&self) -> Option<&SignIn> {
        if let Self::Listed(tool) = self { tool.sign_in.as_ref() } else { None }
    }

    /// `None` if agents get all of its tools.
    pub(super) fn filter(&self) -> Option<&NameFilter> {
        if let Self::Listed(tool) = self {
            Some(&tool.filter).filter(|it| !it.is_open())
        } else {
            None
        }
    }

    /// Whether `allow` and `deny` let this through.
    pub(super) fn allows(&self, kind: DefinitionKind, name: &str) -> bool {
        kind != DefinitionKind::Tool || self.filter().is_none_or(|it| it.admits(name))
    }

    /// Whether other agents may use the same container.
    pub(super) fn is_shared(&self) -> bool {
        matches!(self.lifetime(), Lifetime::Service(ServiceScope::Template | ServiceScope::Global))
    }

    fn has_same_container_as(&self, other: &Self) -> bool {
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
    pub(crate) agents: Vec<AgentName>,
    /// The project that this container is for.
    pub(crate) project: Option<Project>,
    /// Set for a transient tool of an agent that has a container.
    pub(crate) mount_source: Option<MountSource>,
}

impl Assignment {
    /// Fetches the image if need be. `show` is told what is being waited for.
    pub(crate) async fn blueprint(
        &self,
        launcher: &Launcher,
        span: &Span,
        show: impl Fn(String),
    ) -> Result<Blueprint, Fault> {
        let mut tool = match &self.definition {
            Definition::Listed(tool) => ToolConfig::clone(tool),
            Definition::Declared(blueprint) => return Ok(Blueprint::clone(blueprint)),
        };
        if let Some(config) = &tool.project {
            config.apply(self.project.as_ref(), &mut tool.container);
        }
        launcher.tool_blueprint(&tool, span, show).await
    }

    /// The path of its project, as logs and listings show it.
    pub(crate) fn project_path(&self) -> Option<&str> {
        self.project.as_ref()?.path().to_str()
    }

    pub(super) fn change_from(&self, old: &Self) -> Change {
        if !self.definition.has_same_container_as(&old.definition) || self.project != old.project {
            Change::Container
        } else if self.bindings != old.bindings {
            Change::Bindings
        } else {
            Change::Other
        }
    }

    /// The config entries whose `network` it uses.
    pub(super) fn entries(&self) -> Vec<String> {
        match self.definition {
            Definition::Listed(_) => vec![EntryKind::Tool.path(&self.definition.name())],
            Definition::Declared(_) => {
                self.agents.iter().map(|it| EntryKind::Agent.path(it)).collect()
            }
        }
    }

    pub(super) fn holder(&self) -> Holder {
        let place = self.project_path().map(|path| format!(" in {path:?}"));
        let name = self.definition.name() + &place.unwrap_or_default();
        Holder::Tool(match (self.definition.lifetime(), self.agents.first()) {
            (Lifetime::Transient | Lifetime::Service(ServiceScope::Instance), Some(agent)) => {
                format!("{name} of agent {agent}")
            }
            _ => name,
        })
    }
}
