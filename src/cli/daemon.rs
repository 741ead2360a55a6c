//! Connects to the daemon that belongs to a config file.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use purser_daemon::api::Control;
use purser_daemon::{StateFolder, StoreError};

use crate::config::{self, Loaded, Search, StatePaths};

/// How long to wait while the state folder is locked and no daemon answers. That happens while a
/// daemon starts or stops, or while another command has the folder open.
const LOCK_WAIT: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(super) struct Address {
    pub(super) config: PathBuf,
    pub(super) paths: StatePaths,
    /// The agent whose tools or container the command is for.
    agent: Option<String>,
}

impl Address {
    pub(super) fn of(config: Option<&Path>, search: Search) -> Result<Self> {
        let config = config::locate(config, search)?;
        Ok(Self { paths: config::load_state_paths(&config)?, config, agent: None })
    }

    pub(super) fn of_loaded(Loaded { path, daemon, .. }: &Loaded) -> Self {
        let (state_dir, vault_key_file) = (daemon.state_dir.clone(), daemon.vault_key_file.clone());
        Self { config: path.clone(), paths: StatePaths { state_dir, vault_key_file }, agent: None }
    }

    pub(super) fn for_agent(self, agent: &str) -> Self {
        Self { agent: Some(agent.to_owned()), ..self }
    }

    /// `None` if no daemon is up.
    pub(super) async fn try_connect(&self) -> Result<Option<Control>> {
        let folder = &self.paths.state_dir;
        Control::connect(folder, self.agent.as_deref())
            .await
            .with_context(|| format!("cannot reach the daemon through {}", folder.display()))
    }

    /// Connects to the daemon. If none is up, opens the state folder in this process instead, which
    /// serves only the vault and state methods.
    pub(super) async fn connect_or_open(&self) -> Result<Control> {
        let deadline = Instant::now() + LOCK_WAIT;
        loop {
            if let Some(daemon) = self.try_connect().await? {
                return Ok(daemon);
            }
            match StateFolder::open(&self.paths.state_dir, &self.paths.vault_key_file) {
                Err(StoreError::InUse(_)) if Instant::now() < deadline => {
                    tokio::time::sleep(RETRY_AFTER).await
                }
                opened => return Ok(Control::without_daemon(opened?)),
            }
        }
    }

    pub(super) async fn connect(&self) -> Result<Control> {
        let control = self.try_connect().await?;
        control.with_context(|| {
            format!("no daemon is up for {}; start one with `purser up`", self.config.display())
        })
    }
}

/// Connects for a message or a command to this agent. If it has a preset and no daemon is up, starts
/// one.
pub(super) async fn connect_for(agent: &str, config: Option<&Path>) -> Result<Control> {
    let address = Address::of(config, Search::Everywhere)?.for_agent(agent);
    if let Some(daemon) = address.try_connect().await? {
        return Ok(daemon);
    }
    if config::has_preset(&address.config, agent)? {
        super::up::ensure_running(&address).await?;
        super::output::note("Started the daemon; `purser down` stops it.");
    }
    address.connect().await
}

pub(super) async fn connect(config: Option<&Path>) -> Result<Control> {
    Address::of(config, Search::Everywhere)?.connect().await
}
