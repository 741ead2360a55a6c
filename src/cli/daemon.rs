//! Reaching the daemon of a config.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use purser_daemon::api::Control;

use crate::config::{self, Search, StatePaths};

pub(super) struct Address {
    config: PathBuf,
    pub(super) paths: StatePaths,
}

impl Address {
    pub(super) fn of(config: Option<&Path>, search: Search) -> Result<Self> {
        let config = config::locate(config, search)?;
        Ok(Self { paths: config::load_state_paths(&config)?, config })
    }

    /// `None` if no daemon is up.
    pub(super) async fn try_connect(&self) -> Result<Option<Control>> {
        let folder = &self.paths.state_dir;
        Control::connect(folder)
            .await
            .with_context(|| format!("cannot reach the daemon through {}", folder.display()))
    }

    pub(super) async fn connect(&self) -> Result<Control> {
        let control = self.try_connect().await?;
        control.with_context(|| {
            format!("no daemon is up for {}; start one with `purser up`", self.config.display())
        })
    }
}

pub(super) async fn connect(config: Option<&Path>) -> Result<Control> {
    Address::of(config, Search::Everywhere)?.connect().await
}
