//! `purser up`.

use std::path::Path;

use anyhow::Result;

use crate::config::{self, Search};
use crate::orchestrator::Orchestrator;

pub(super) async fn run(config: Option<&Path>) -> Result<()> {
    let loaded = config::load(&config::locate(config, Search::Everywhere)?)?;
    let mut orchestrator = Orchestrator::start(loaded, true).await?;
    orchestrator.until_signalled().await;
    orchestrator.shut_down().await
}
