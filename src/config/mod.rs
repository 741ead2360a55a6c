//! Reads the TOML file into the daemon's checked [`Config`].
//!
//! The file is first parsed into [`Node`]s, which keep their position in the text, so that every
//! error can show its line. To add a key, list it in its table's `KEYS`, read it in the same file,
//! and describe it in `schema.json`. A test compares that schema with this reader.

mod agent_tools;
mod agents;
mod container;
mod database;
pub(crate) mod edit;
mod error;
mod hosts;
mod image;
mod locate;
mod mounts;
mod nearest;
mod network;
mod no_proxy;
mod node;
mod oauth;
mod package;
mod permissions;
mod presets;
mod providers;
mod quantity;
mod remote;
mod review;
mod runtime;
mod schedule;
mod secrets;
mod served;
mod sign_in;
mod source;
#[cfg(test)]
mod tests;
mod tools;
mod user;
mod volumes;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use purser_daemon::config::Config;
use tracing::Level;

use self::error::Checked;
pub(crate) use self::error::ConfigError;
use self::locate::Location;
pub(crate) use self::locate::{FILE_NAME, STATE_FOLDER, Search, chosen, locate, users};
pub(crate) use self::nearest::nearest;
use self::node::{Node, Table};
pub(crate) use self::presets::PRESETS;
pub(crate) use self::runtime::RuntimeConfig;
pub(crate) use self::served::{ProviderConfig, Tls};
use self::source::Source;
use crate::logging::{Format, LogConfig};

const KEYS: &[&str] = &[
    "state_dir",
    "listen",
    "threads",
    "log",
    "vault",
    "database",
    "images",
    "volumes",
    "supervisor",
    "provider",
    "providers",
    "tools",
    "templates",
    "agents",
];
const DEFAULT_LISTEN: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7411);
const DEFAULT_UNUSED_IMAGES: u64 = 5 << 30;
const DEFAULT_SERVICE_IDLE: Duration = Duration::from_secs(5 * 60);

/// A config file, checked.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Loaded {
    /// The file's absolute path.
    pub(crate) path: PathBuf,
    pub(crate) daemon: Config,
    pub(crate) provider: Option<ProviderConfig>,
    pub(crate) runtime: RuntimeConfig,
    pub(crate) log: LogConfig,
}

/// All that a command needs to reach the daemon or its store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StatePaths {
    pub(crate) state_dir: PathBuf,
    pub(crate) vault_key_file: PathBuf,
}

/// Reads and checks the whole file.
pub(crate) fn load(path: &Path) -> Result<Loaded, ConfigError> {
    Source::open(path)?.read(read_config)
}

/// Checks `text` as if it were saved at `path`, whose folder must exist.
pub(crate) fn load_text(path: &Path, text: &str) -> Result<Loaded, ConfigError> {
    Source::with_text(path, |_| Ok(text.to_owned()))?.read(read_config)
}

/// Reads only where the state is, so that commands work while the rest of the file is being edited.
pub(crate) fn load_state_paths(path: &Path) -> Result<StatePaths, ConfigError> {
    Source::without_entries(path)?.read(|root, location| {
        // Ignoring a misspelling of these keys would store a secret in the wrong vault.
        root.refuse_misspelt(&["state_dir", "vault"])?;
        state_paths(root, location)
    })
}

/// The names of the agents and tools. Their tables are not checked.
pub(crate) fn load_names(path: &Path) -> Result<Vec<String>, ConfigError> {
    Source::open(path)?.read(|root, _| {
        let entries = root.table("agents")?.nodes().chain(root.table("tools")?.nodes());
        Ok(entries.map(|node| node.key.clone()).collect())
    })
}

/// Whether the agent, or its template, names a preset.
pub(crate) fn has_preset(path: &Path, agent: &str) -> Result<bool, ConfigError> {
    Source::open(path)?.read(|root, _| {
        let keys = root.table("agents")?.get(agent).map(|agent| agents::keys(root, agent));
        Ok(keys.transpose()?.is_some_and(|keys| keys.get("preset").is_some()))
    })
}

/// Loads the file, and also returns the problems that would keep an agent or a tool from starting.
pub(crate) fn review(path: &Path) -> Result<(Loaded, Vec<ConfigError>), ConfigError> {
    let source = Source::open(path)?;
    source.read(|root, location| {
        let loaded = read_config(root, location)?;
        let problems = review::problems(root, &loaded)?;
        let problems = problems.iter().map(|problem| source.explain(problem));
        let problems = problems.chain(review::unreadable_lock(&loaded)).collect();
        Ok((loaded, problems))
    })
}

fn read_config(root: &Table, location: &Location) -> Checked<Loaded> {
    root.allow(&[KEYS])?;
    let StatePaths { state_dir, vault_key_file } = state_paths(root, location)?;
    let supervisor = root.table("supervisor")?;
    supervisor.allow(&[&["service_idle", "agent_idle"]])?;
    let images = root.table("images")?;
    images.allow(&[&["keep_unused"]])?;
    let tools = tools::read(root.table("tools")?, location)?;
    let mut daemon = Config {
        file: location.file.clone(),
        state_dir,
        vault_key_file,
        listen: root.read("listen", listen)?.unwrap_or(DEFAULT_LISTEN.into()),
        threads: root.read("threads", quantity::threads)?,
        service_idle: supervisor
            .read("service_idle", quantity::time)?
            .unwrap_or(DEFAULT_SERVICE_IDLE),
        agent_idle: supervisor.read("agent_idle", quantity::time_limit)?,
        database: database::read(root.table("database")?, location)?,
        database_ceilings: database::ceilings(root.table("database")?)?,
        keep_unused_images: images
            .read("keep_unused", |node| quantity::size(node, ByteSize(0)))?
            .unwrap_or(DEFAULT_UNUSED_IMAGES),
        providers: providers::read(root, location)?,
        agents: agents::read(root, &tools, location)?,
        tools,
    };
    providers::place_all(root, &mut daemon)?;
    volumes::read_sizes(root.table("volumes")?, &mut daemon)?;
    database::refuse_exposed_password(root.table("database")?, &daemon, &location.file)?;
    let provider = root.read("provider", |node| served::read(node, location))?.flatten();
    let runtime = runtime::read(root.table("provider")?)?;
    Ok(Loaded {
        path: location.file.clone(),
        daemon,
        provider,
        runtime,
        log: log(root.table("log")?)?,
    })
}

fn state_paths(root: &Table, location: &Location) -> Checked<StatePaths> {
    let path = |node: &Node| location.resolve(node, node.text()?);
    let vault = root.table("vault")?;
    vault.allow(&[&["key_file"]])?;
    let state_dir = root.read("state_dir", path)?.unwrap_or_else(|| location.default_state_dir());
    let vault_key_file = vault.read("key_file", path)?.unwrap_or(state_dir.join("vault.key"));
    Ok(StatePaths { state_dir, vault_key_file })
}

fn listen(node: &Node) -> Checked<SocketAddr> {
    let address = node.scalar()?.replacen("localhost:", "127.0.0.1:", 1);
    address.parse().map_err(|_| node.expected("an IP address and a port, as in \"127.0.0.1:7411\""))
}

fn log(table: &Table) -> Checked<LogConfig> {
    const FORMATS: &[(&str, Format)] = &[("text", Format::Text), ("json", Format::Json)];
    const LEVELS: &[(&str, Level)] = &[
        ("error", Level::ERROR),
        ("warn", Level::WARN),
        ("info", Level::INFO),
        ("debug", Level::DEBUG),
        ("trace", Level::TRACE),
    ];
    table.allow(&[&["format", "level"]])?;
    let default = LogConfig::default();
    Ok(LogConfig {
        format: table.read("format", |node| node.one_of(FORMATS))?.unwrap_or(default.format),
        level: table.read("level", |node| node.one_of(LEVELS))?.unwrap_or(default.level),
    })
}
