//! `purser provider` and `purser providers`.

use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use purser_daemon::api::{ProviderRow, methods};

use super::{UsageError, daemon, output};
use crate::config::{self, Search};
use crate::orchestrator;

#[derive(clap::Args)]
pub(super) struct List {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(config: Option<&Path>) -> Result<()> {
    let loaded = config::load(&config::locate(config, Search::Everywhere)?)?;
    let served = loaded.provider.as_ref().ok_or_else(|| {
        UsageError(format!(
            "{} has no [provider] table with `tokens`; add one with listen = \"0.0.0.0:14979\" and tokens = {{ NAME = \"TOKEN_FILE\" }}",
            loaded.path.display()
        ))
    })?;
    orchestrator::provide(&loaded, served).await
}

pub(super) async fn list(List { json }: List, config: Option<&Path>) -> Result<()> {
    let rows = daemon::connect(config).await?.all(methods::ProvidersList {}).await?;
    if json {
        return output::json(&rows);
    }
    let rows = rows.into_iter().map(|ProviderRow { name, url, capacity, error, .. }| {
        let room = capacity.map(|it| {
            let (memory, disk) = (ByteSize(it.container_memory), ByteSize(it.container_disk));
            format!("{memory} of memory and {disk} of disk unreserved")
        });
        [name, url.unwrap_or_else(|| "-".into()), room.or(error).unwrap_or_default()]
    });
    output::table(["PROVIDER", "URL", "STATE"], rows)
}
