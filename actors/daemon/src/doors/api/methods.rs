//! The API's methods. Each is a struct of its parameters.

use std::collections::BTreeMap;
use std::path::PathBuf;

use purser_wire::payload::begin::Description;
use purser_wire::payload::exec::ExecId;
use purser_wire::payload::secret::Secret;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{
    AccountRow, AgentRow, DatabaseRow, DefinitionChange, Edited, ImageRow, KeyListing, Observed,
    ProviderRow, PrunedRow, Pull, TemplateRow, ToolRow, Usage, Version, VersionRow, VolumeRow,
    Watched,
};
use crate::base::config::VaultKey;
use crate::base::job::{JobRow, RawChunk};
use crate::base::journal::Record;

pub trait Method: Serialize + DeserializeOwned {
    /// `KIND.ACTION`.
    const NAME: &'static str;
    type Response: Serialize + DeserializeOwned;
}

macro_rules! methods {
    ($(
        $(#[$doc:meta])*
        $name:literal: $type:ident { $($(#[$field_doc:meta])* $field:ident: $field_type:ty),* $(,)? } -> $response:ty;
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $type {
            $($(#[$field_doc])* pub $field: $field_type,)*
        }

        impl Method for $type {
            const NAME: &'static str = $name;
            type Response = $response;
        }
    )*};
}

/// A folder that a client works in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Folder {
    pub path: String,
    /// The client's home folder.
    pub home: Option<String>,
}

/// A client has tools with `project`, and they run with no folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NoProject {
    /// Names the client in [`ProjectsEnter`].
    pub client: u64,
    pub why: String,
}

methods! {
    "agents.list": AgentsList {} -> AgentRow;

    /// Makes a job of a message. One response, once it is stored.
    "agents.message": AgentsMessage {
        agent: String,
        text: String,
        /// Start a new conversation.
        #[serde(default)]
        new: bool,
    } -> StoredJob;

    /// As `agents.message`, and then as `jobs.wait`.
    "jobs.submit": JobsSubmit {
        agent: String,
        text: String,
        new: bool,
        /// Finish once the job is stored.
        detach: bool,
    } -> JobEvent;

    /// The chunks of a job's reply from its start. An error follows if the job does not end as `Done`.
    "jobs.wait": JobsWait {
        id: String,
    } -> JobEvent;

    /// One response, once the job has ended.
    "jobs.cancel": JobsCancel {
        id: String,
    } -> JobRow;

    /// The newest jobs, oldest first, many in each response.
    "jobs.list": JobsList {
        agent: Option<String>,
        limit: u32,
    } -> Vec<JobRow>;

    /// Makes a container ready for a command. The scope then stays open, and relays the exec channels.
    "containers.exec": ContainersExec {
        /// An agent, or `AGENT/TOOL`.
        name: String,
        /// Chooses the container of a tool with `project`.
        folder: Option<Folder>,
    } -> ExecEvent;

    "agents.get": AgentsGet {
        agent: String,
    } -> AgentRow;

    /// One response for each of the last lines that the agent's actor logged or its program printed.
    "agents.logs": AgentsLogs {
        agent: String,
        lines: Option<usize>,
    } -> Record;

    "agents_templates.list": TemplatesList {} -> TemplateRow;

    "agents_templates.get": TemplatesGet {
        template: String,
    } -> TemplateRow;

    "accounts.list": AccountsList {} -> AccountRow;

    "accounts.get": AccountsGet {
        /// The tool's name or its template's id.
        tool: String,
    } -> AccountRow;

    /// One response for each of the last lines that actors logged.
    "events.list": EventsList {
        lines: Option<usize>,
    } -> Record;

    "dependency_tools.get": ToolsGet {
        /// The tool's name or its template's id.
        tool: String,
    } -> ToolRow;

    /// Replaces the tool's containers with new ones. No response.
    "dependency_tools.delete": ToolsDelete {
        /// The tool's name or its template's id.
        tool: String,
    } -> ();

    /// One response for each of the tool's definitions that differs from its record.
    "definitions.diff": DefinitionsDiff { tool: String } -> DefinitionChange;

    /// As `definitions.diff`, and records the changes. It fails unless they are the changes that
    /// `definitions.diff` last showed.
    "definitions.approve": DefinitionsApprove { tool: String } -> DefinitionChange;

    /// One response: the `/DIVERGE.md` of an image.
    "daemon.describe": Describe {
        /// A tool or an agent.
        name: String,
    } -> Description;

    /// Ends an agent's run. The agent stays, because it is defined in the config. No response.
    "agents.delete": AgentsStop {
        agent: String,
    } -> ();

    /// One response: where and how to reach an agent's merged endpoint.
    "agents.url": AgentsUrl {
        agent: String,
        /// Replace the token. The old one stops working.
        #[serde(default)]
        renew: bool,
    } -> Access;

    /// One response, after which the scope stays open and serves the agent's merged tools on the
    /// five MCP channels. The response is `null` unless one of those tools lacks a project.
    "agents.mcp": AgentsMcp {
        agent: String,
        /// Serve only this tool, under its own names.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tool: Option<String>,
        /// The client's folder. It becomes the client's project if it is allowed as one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        folder: Option<Folder>,
    } -> Option<NoProject>;

    /// Moves a client of `agents.mcp` to this project. After an error, the client has no project.
    "projects.enter": ProjectsEnter { client: u64, folder: Option<Folder> } -> ();

    "dependency_tools.list": ToolsList {} -> ToolRow;

    /// Replaces the containers of that name. One response for each that is running again, with its
    /// name.
    "daemon.restart": Restart {
        /// An agent, a tool, or `AGENT/TOOL` for one agent's container of a tool.
        name: String,
    } -> String;

    /// One response: the counts of calls, and the containers' memory.
    "daemon.usage": DaemonUsage {} -> Usage;

    "daemon.metrics_url": MetricsUrl {
        /// Replace the token. The old one stops working.
        #[serde(default)]
        renew: bool,
    } -> Access;

    /// Reads the config file again and applies it. No response.
    "daemon.reload": Reload {} -> ();

    /// Writes consistent copies of the store and, if this daemon runs a private database server, of
    /// its data. No response.
    "state.snapshot": StateSnapshot {
        /// An empty folder for the copies.
        folder: PathBuf,
    } -> ();

    /// One response for each entry or package of which anything was observed.
    "state.observations": StateObservations {} -> Observed;

    /// Deletes the record of a tool's definitions, unless the daemon's config has the tool. No
    /// response.
    "state.forget_definitions": StateForgetDefinitions { tool: String } -> ();

    /// Re-encrypts the store with a new key. One response: the file that now has the old key.
    "state.renew_key": StateRenewKey {
        /// The current key file. The new key is written to it.
        key_file: PathBuf,
    } -> PathBuf;

    /// Re-encrypts the store with the key in another file. No response.
    "state.reseal": StateReseal {
        /// The key file, which is created if it is missing.
        key_file: PathBuf,
    } -> ();

    /// Shuts the daemon down as SIGTERM does. One response, sent just before the exit closes the
    /// link. The call fails while a rotation is not on disk.
    "daemon.shut_down": ShutDown {
        /// Exit even if that loses a rotation.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        force: bool,
    } -> ();

    /// Dials every provider. One response for each, the embedded one first.
    "providers_outgoing.list": ProvidersList {} -> ProviderRow;

    /// Dials one provider. One response.
    "providers_outgoing.get": ProvidersGet {
        provider: String,
    } -> ProviderRow;

    "volumes.get": VolumesGet {
        name: String,
        /// The provider that keeps it; by default the embedded one.
        provider: Option<String>,
    } -> VolumeRow;

    /// One response: the bytes of disk that the named volume takes.
    "volumes.stat": VolumesStat {
        name: String,
        /// The provider that keeps it; by default the embedded one.
        provider: Option<String>,
    } -> u64;

    "volumes.list": VolumesList {
        /// Ask only this provider.
        provider: Option<String>,
    } -> VolumeRow;

    /// Deletes a named volume that no container has. No response.
    "volumes.delete": VolumesDelete {
        name: String,
        /// The provider that keeps it; by default the embedded one.
        provider: Option<String>,
    } -> ();

    "images.list": ImagesList {} -> ImageRow;

    /// Pulls the current image for each tag in the config, one after another.
    "images.pull": ImagesPull {
        /// Tools, agents, or images as the config writes them. With none, all.
        #[serde(default)]
        names: Vec<String>,
        /// Restart the tools that use each image, and undo its pull if one of them does not start.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        restart: bool,
    } -> Pull;

    /// Asks the registries. One response for each of these tools that comes from one.
    "images.versions": ImagesVersions {
        names: Vec<String>,
    } -> VersionRow;

    /// Deletes the images that nothing needs. One response for each provider.
    "images.prune": ImagesPrune {} -> PrunedRow;

    "postgres.list": DatabasesList {} -> DatabaseRow;

    "postgres.get": DatabasesGet {
        scope: String,
    } -> DatabaseRow;

    /// One response: the variables with which libpq logs in as the scope's role.
    "postgres.login": DatabasesLogin {
        scope: String,
    } -> BTreeMap<String, Secret>;

    /// Erases the scope's database and role. No response.
    "postgres.delete": DatabasesDelete {
        scope: String,
    } -> ();

    /// One response for each `WWW-Authenticate` with which the server has refused the tool since its
    /// login last changed, oldest first.
    "login.challenges": LoginChallenges {
        tool: String,
        server: String,
    } -> String;

    /// Restarts a tool that signs in by itself, and reports on it until the caller leaves.
    "login.watch": LoginWatch {
        tool: String,
        agent: Option<String>,
    } -> Watched;

    /// Sends a GET to a URL on the loopback of a tool's container. One response: the HTTP status.
    "login.redirect": LoginRedirect {
        run: String,
        url: String,
    } -> u16;

    /// Stores a value. One response.
    "vault.insert": VaultInsert {
        key: VaultKey,
        /// Any JSON.
        value: Secret,
        /// Keep the key's other values, and give this one a new slot.
        #[serde(default)]
        add: bool,
        /// Keep the key's other values, and replace this slot's.
        slot: Option<u32>,
    } -> Edited;

    /// One response: a value.
    "vault.get": VaultGet {
        key: VaultKey,
        /// Which value, if it has several.
        slot: Option<u32>,
        /// A version from the history instead.
        version: Option<i64>,
    } -> Secret;

    /// One response for each key, with no values.
    "vault.list": VaultList {} -> KeyListing;

    /// Empties a key. One response.
    "vault.delete": VaultDelete {
        key: VaultKey,
        /// Only this slot.
        slot: Option<u32>,
        /// Erase the history too.
        #[serde(default)]
        purge: bool,
    } -> Edited;

    /// One response for each version that is kept, the newest first, with no values.
    "vault.history": VaultHistory {
        key: VaultKey,
    } -> Version;

    /// Lets one program that holds the key log in, and stores its login. The capture ends when the
    /// request's scope does.
    "vault.capture": VaultCapture {
        key: VaultKey,
        /// The time limit.
        seconds: u32,
    } -> Capturing;

    /// Makes an earlier version current. One response.
    "vault.restore": VaultRestore {
        key: VaultKey,
        /// The version; by default the newest that is not current.
        version: Option<i64>,
    } -> Edited;
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StoredJob {
    pub id: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobEvent {
    /// The job is on disk, with this id.
    Stored(String),
    Chunk(RawChunk),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExecEvent {
    /// The image or the vault key that the container is waiting for.
    Waiting(String),
    Ready(ExecId),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Capturing {
    /// A program may log in now.
    Waiting,
    Stored {
        holder: String,
        /// Whether the program's own file is stored, and not only its tokens.
        has_file: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Access {
    pub url: String,
    pub token: Secret,
}
