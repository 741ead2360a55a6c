//! The daemon's config, already validated. The command line's crate reads it from TOML.

mod broker;
mod database;
mod filter;
mod names;
mod oauth;
mod permissions;
mod project;
mod provider;
mod schedule;
mod sign_in;
mod token_fields;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use purser_wire::payload::ContainerPath;
use purser_wire::payload::adapter::Entry;
use purser_wire::payload::fuse::FileKind;
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::sandbox::{Ceiling, Network, Volume};
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

pub use self::broker::{Brokered, BrokeredHost, BrokeredKind};
pub(crate) use self::database::{ChannelBinding, SslMode};
pub use self::database::{DatabaseCeilings, DatabaseConfig, DatabaseUrl, InvalidDatabaseUrl};
pub use self::filter::NameFilter;
pub(crate) use self::filter::fits;
pub use self::names::{AgentName, EntryKind, InvalidName, ProviderName, ToolName, VaultKey};
pub use self::oauth::OAuth;
pub use self::project::ProjectConfig;
pub(crate) use self::project::{NotAProject, Project};
pub use self::provider::{InvalidUrl, Placement, ProviderUrl, RemoteProvider};
pub use self::schedule::{Cron, InvalidCron, Schedule};
pub use self::sign_in::{GrantType, InsecureUrl, OAuthConfig, SignIn, SignedIn, is_loopback};
pub use self::token_fields::TokenFields;

pub(crate) use self::permissions::Target;
pub use self::permissions::{Grant, GrantError};

/// One daemon's whole configuration. Every path in it is absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The file that it was read from.
    pub file: PathBuf,
    /// Holds the store, the control socket, images, volumes and logs.
    pub state_dir: PathBuf,
    pub vault_key_file: PathBuf,
    /// Where the MCP endpoints listen.
    pub listen: SocketAddr,
    /// The most threads that agents are spread over; `None` is one for each core.
    pub threads: Option<NonZeroUsize>,
    /// How long a service with no agent attached is kept.
    pub service_idle: Duration,
    /// How long an unused agent's run is kept; `None` is until it is stopped.
    pub agent_idle: Option<Duration>,
    pub database: DatabaseConfig,
    pub database_ceilings: DatabaseCeilings,
    /// How many bytes of unused images and packages each provider keeps.
    pub keep_unused_images: u64,
    pub providers: Vec<Arc<RemoteProvider>>,
    pub tools: IndexMap<ToolName, ToolConfig>,
    pub agents: IndexMap<AgentName, AgentConfig>,
}

impl Config {
    /// Its tools, and its agents that have an image.
    pub fn containers(&self) -> impl Iterator<Item = (EntryKind, &ContainerConfig)> {
        let tools = self.tools.values().map(|tool| (EntryKind::Tool, &tool.container));
        let agents = self.agents.values().filter_map(|agent| agent.container.as_ref());
        tools.chain(agents.map(|container| (EntryKind::Agent, container)))
    }

    /// The agents that list a tool.
    pub fn agents_of(&self, tool: &str) -> Vec<&str> {
        let agents = self.agents.iter();
        let agents = agents.filter(|(_, agent)| agent.tools.iter().any(|it| &**it == tool));
        agents.map(|(name, _)| &**name).collect()
    }
}

/// A `[tools.NAME]` table.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolConfig {
    /// No agent gets a disabled tool, even one that lists it.
    pub is_enabled: bool,
    pub container: ContainerConfig,
    /// Who shares it, and how long it lives.
    pub lifetime: Lifetime,
    /// Set if it has one container for each project. Only a service can.
    pub project: Option<ProjectConfig>,
    /// The paths of its agent that it mounts. Only a transient tool has any.
    pub mounts: Vec<MountConfig>,
    /// The longest that one call may take, waiting included.
    pub timeout: Duration,
    /// How long its program may go unused before it is ended until the next call.
    pub sleep_after: Option<Duration>,
    /// It does not sleep while a client that has called it is connected.
    pub keep_session: bool,
    /// Which of its tools agents get.
    pub filter: NameFilter,
    /// A new or changed definition is withheld until the operator approves it.
    pub is_pinned: bool,
    /// Set for a tool that has a `url` and may sign in to it.
    pub sign_in: Option<SignIn>,
    pub permissions: Vec<Grant>,
}

impl ToolConfig {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5 * 60);
}

/// A path of the agent's container, and where a tool sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountConfig {
    /// In the agent's container. Never the root.
    pub agent: ContainerPath,
    /// In the tool's container. Never the root.
    pub tool: ContainerPath,
    pub kind: FileKind,
}

/// An `[agents.NAME]` table, with its template's keys filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct AgentConfig {
    /// `None` for an outside agent.
    pub container: Option<ContainerConfig>,
    /// The `[templates.NAME]` table that it names. An agent without one is its own template.
    pub template: Option<String>,
    /// Its tools, each once and each a key of [`Config::tools`].
    pub tools: Vec<ToolName>,
    /// The agents that it has as tools, each once and each a key of [`Config::agents`].
    pub agents: Vec<AgentName>,
    /// The longest that its program may take for one message.
    pub timeout: Option<Duration>,
    pub schedule: Vec<Schedule>,
    /// The vault key behind each secret name, for the agent and its tools.
    pub bind: BTreeMap<String, VaultKey>,
    /// What the tools that its program declares may be granted, beyond `self`.
    pub permissions: Vec<Grant>,
}

/// The keys that agents and tools share.
#[derive(Clone, Debug, PartialEq)]
pub struct ContainerConfig {
    pub image: ImageSource,
    pub placement: Placement,
    /// The program and its secrets. The daemon fills in an agent's dependencies and default folder.
    pub entry: Entry,
    /// Replaces the image's user.
    pub user: Option<String>,
    /// `user` is mapped to the container's root, with no capabilities.
    pub user_owns_roots_files: bool,
    /// Whether the container gets its own user ids on the host.
    pub user_namespace: bool,
    /// As written. The daemon adds an agent's `/workspace`.
    pub volumes: Vec<Volume>,
    /// The `size` of each `[volumes.NAME]` that it may have.
    pub volume_sizes: BTreeMap<String, u64>,
    pub network: Network,
    /// The secrets that the program gets only as placeholders, by name.
    pub brokered: BTreeMap<String, Brokered>,
    /// If there are any, the broker trusts only these for the secrets' hosts.
    pub authorities: Vec<CertificateDer<'static>>,
    /// The limits that the config sets explicitly.
    pub ceilings: Ceilings,
    /// The longest that the program may take to come up, not counting its image or a wait for a key.
    pub start_timeout: Duration,
}

impl ContainerConfig {
    pub const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(30);
}

/// A container's limits. `None` means the default, which is skipped on a host that cannot enforce
/// it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ceilings {
    /// RAM, in bytes.
    pub memory: Option<u64>,
    /// What the container may write outside its volumes, in bytes. If set, it also bounds each named
    /// volume that has no `size`.
    pub disk: Option<u64>,
    /// Cores' worth of time.
    pub cpus: Option<f64>,
    /// Processes and threads.
    pub pids: Option<u64>,
}

impl Ceilings {
    /// The limits that are set explicitly, and so must be enforced.
    pub fn required(&self) -> Vec<Ceiling> {
        let Self { memory, disk, cpus, pids } = self;
        let is_set = [memory.is_some(), disk.is_some(), cpus.is_some(), pids.is_some()];
        let all = [Ceiling::Memory, Ceiling::Disk, Ceiling::Cpus, Ceiling::Pids];
        all.into_iter()
            .zip(is_set)
            .filter_map(|(ceiling, is_set)| is_set.then_some(ceiling))
            .collect()
    }
}

/// The two kinds of dependency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// Deployed for one run of one agent, and stopped with it.
    Transient,
    /// Kept for as long as any agent is attached.
    Service(ServiceScope),
}

/// Which agents share one container of a service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServiceScope {
    /// Each agent has its own container.
    #[default]
    #[serde(alias = "per_agent_instance")]
    Instance,
    /// The agents of one template share a container.
    #[serde(alias = "per_agent_template")]
    Template,
    /// All agents share one container.
    Global,
}

impl fmt::Display for ServiceScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Instance => "instance",
            Self::Template => "template",
            Self::Global => "global",
        })
    }
}
