//! Agents and tools, as listings show them.

use std::collections::BTreeMap;

use purser_wire::payload::inventory::{ListedImage, ListedVolume, Pruned};
use purser_wire::payload::provider::Capacity;
use serde::{Deserialize, Serialize};

use crate::base::config::{AgentName, Grant, Lifetime, ServiceScope};
use crate::fleet::agent::Agent;
use crate::fleet::jobs::Jobs;
pub use crate::fleet::lifecycle::State;
use crate::fleet::tool::Tool;
use crate::run::Run;
use crate::run::fault::Fault;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentRow {
    pub name: AgentName,
    pub state: State,
    pub run: Option<String>,
    /// The host's id of its container's PID 1.
    pub pid: Option<u32>,
    /// The agent has no image: it is an MCP client outside Purser.
    pub outside: bool,
    /// The image or the vault key that it waits for.
    pub waiting: Option<String>,
    /// Why its last run ended, unless it was stopped on purpose.
    pub error: Option<String>,
    /// The secrets whose real values its program gets, since they have no `hosts`.
    #[serde(default)]
    pub readable_secrets: Vec<String>,
    /// How many of its jobs are queued or running.
    #[serde(default)]
    pub jobs: usize,
}

impl AgentRow {
    pub(crate) fn new(agent: &Agent, jobs: &Jobs) -> Self {
        let (waiting, outside) = (agent.waiting(), agent.plan().is_outside());
        let status = agent.status();
        let run = status.run.as_ref().map(Run::status);
        Self {
            name: agent.name.clone(),
            state: status.life.state(),
            run: run.as_ref().and_then(|run| run.id.clone()),
            pid: run.as_ref().and_then(|run| run.pid),
            outside,
            readable_secrets: agent.plan().readable_secrets(),
            jobs: jobs.counts(&agent.name).map_or(0, |(_, unfinished)| unfinished),
            waiting,
            error: status.life.fault().and_then(Fault::as_error),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolRow {
    /// Its name in the config, or the first digits of its template's id.
    pub name: String,
    /// `service` or `transient`.
    #[serde(rename = "type")]
    pub kind: String,
    /// A service's scope.
    pub scope: Option<ServiceScope>,
    /// The folder that this container is for.
    #[serde(default)]
    pub project: Option<String>,
    /// Its template's id, once its image is known.
    pub template: Option<String>,
    pub state: State,
    /// Clients get its list of tools without waiting for a start.
    #[serde(default)]
    pub listed: bool,
    /// How many of its definitions wait for `purser approve`.
    #[serde(default)]
    pub withheld: usize,
    /// The agents that it runs for.
    pub attached: Vec<AgentName>,
    /// How many of its containers have been, or are about to be, replaced.
    pub restarts: u32,
    pub run: Option<String>,
    /// The host's id of its container's PID 1.
    pub pid: Option<u32>,
    /// The image or the vault key that it waits for.
    pub waiting: Option<String>,
    /// Why its last container ended, while it is down.
    pub error: Option<String>,
    /// The secrets whose real values its program gets, since they have no `hosts`.
    #[serde(default)]
    pub readable_secrets: Vec<String>,
}

impl From<&Tool> for ToolRow {
    fn from(tool: &Tool) -> Self {
        let status = tool.status();
        let (state, waiting) = (status.state(), status.waiting());
        let run = status.run.as_ref().map(Run::status);
        let (kind, scope) = match status.assignment.definition.lifetime() {
            Lifetime::Transient => ("transient", None),
            Lifetime::Service(scope) => ("service", Some(scope)),
        };
        Self {
            name: tool.name().to_owned(),
            kind: kind.to_owned(),
            scope,
            project: status.assignment.project_path().map(String::from),
            template: status.template.as_ref().map(ToString::to_string),
            state,
            listed: status.is_listed(),
            withheld: status.withheld(),
            attached: status.assignment.agents.clone(),
            restarts: status.life.restarts(),
            readable_secrets: status.assignment.definition.readable_secrets(run.as_deref()),
            run: run.as_ref().and_then(|run| run.id.clone()),
            pid: run.as_ref().and_then(|run| run.pid),
            waiting,
            error: status.life.fault().and_then(Fault::as_error),
        }
    }
}

/// What agents and tools have used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// One for each tool that an agent has called.
    pub calls: Vec<CallsRow>,
    /// Bytes, by the id of the run.
    pub memory: BTreeMap<String, u64>,
}

/// One agent's calls to one tool, since the daemon's start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallsRow {
    /// The caller.
    pub agent: AgentName,
    /// The tool's name. It is empty for calls that named no known tool.
    pub tool: String,
    pub calls: u64,
    /// How many of those failed or were cancelled.
    pub failed: u64,
}

/// An agent template. An agent without a template is listed as a template with its own name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TemplateRow {
    pub name: String,
    pub agents: Vec<AgentName>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AccountRow {
    pub name: String,
    pub permissions: Vec<Grant>,
    /// The agents that `within = "self"` stands for.
    pub agents: Vec<AgentName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProviderRow {
    /// Its name in the config, or `embedded`.
    pub name: String,
    pub url: Option<String>,
    /// The provider accepted the token and answered this request.
    pub reachable: bool,
    /// The provider's free memory and disk.
    pub capacity: Option<Capacity>,
    /// Why it is not reachable.
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeRow {
    pub provider: String,
    #[serde(flatten)]
    pub volume: ListedVolume,
    /// The `size` or `disk` that bounds it, in bytes.
    pub limit: Option<u64>,
    /// It is the home of an entry or a project that is gone.
    #[serde(default)]
    pub abandoned: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageRow {
    pub provider: String,
    #[serde(flatten)]
    pub image: ListedImage,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrunedRow {
    pub provider: String,
    /// The images that it deleted, and the space that this freed.
    #[serde(flatten)]
    pub pruned: Pruned,
}

/// An entry's installed version, and the newest. If it has not been fetched yet, the newest is
/// known only for a package that names one version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionRow {
    pub name: String,
    pub image: String,
    pub installed: Option<String>,
    pub newest: Option<String>,
    /// The config names one version, which a pull does not change.
    pub pinned: bool,
    /// Why the versions are unknown.
    pub error: Option<String>,
}

/// A progress report of a pull. Each image ends with `Done` or `Failed`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pull {
    Progress {
        image: String,
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// A package is being installed, and last printed this.
    Installing { image: String, line: String },
    /// The pull succeeded. Containers that start from now on use the new image.
    Done {
        image: String,
        earlier: Option<String>,
        digest: String,
        /// The tools and agents that use the image.
        used_by: Vec<String>,
        /// Whether a tool was restarted on it, and answered.
        #[serde(default)]
        is_tried: bool,
    },
    /// Why the pull failed. The old image stays in use.
    Failed(String),
}
