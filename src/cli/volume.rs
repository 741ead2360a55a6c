//! `purser volume`.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use purser_daemon::api::{Control, VolumeRow, methods};

use super::{daemon, input, output};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the named volumes of every provider
    Ls {
        /// Ask only this provider; the daemon's own is `embedded`
        #[arg(long, value_name = "NAME")]
        provider: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete a named volume and its contents, unless a container is using it
    Rm {
        /// The volume
        name: String,
        /// The remote provider that keeps it
        #[arg(long, value_name = "NAME")]
        provider: Option<String>,
    },
    /// Delete the homes of agents, tools and projects that are gone
    Prune {
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

pub(super) async fn run(command: Command, config: Option<&Path>) -> Result<()> {
    let control = daemon::connect(config).await?;
    match command {
        Command::Ls { provider, json } => {
            // One provider that is down does not hide the volumes of the others.
            let (rows, listed) = control.call(methods::VolumesList { provider }).gather().await;
            if json { output::json(&rows) } else { table(rows) }?;
            Ok(listed?)
        }
        Command::Rm { name, provider } => delete(&control, name, provider).await,
        Command::Prune { yes } => prune(&control, yes).await,
    }
}

async fn delete(control: &Control, name: String, provider: Option<String>) -> Result<()> {
    control.all(methods::VolumesDelete { name: name.clone(), provider }).await?;
    output::untrusted(&format!("deleted the volume {name}\n"))
}

async fn prune(control: &Control, yes: bool) -> Result<()> {
    let (mut rows, listed) = control.call(methods::VolumesList { provider: None }).gather().await;
    rows.retain(|row| row.abandoned);
    if rows.is_empty() {
        output::note("no home is abandoned");
    } else if !yes {
        table(rows.clone())?;
        ensure!(io::stdin().is_terminal(), "nothing was deleted; to delete these, add `--yes`");
        ensure!(input::agrees("Delete these homes, with all their files?"), "nothing was deleted");
    }
    for VolumeRow { provider, volume, .. } in rows {
        delete(control, volume.name, Some(provider)).await?;
    }
    Ok(listed?)
}

fn table(rows: Vec<VolumeRow>) -> Result<()> {
    let rows = rows.into_iter().map(|VolumeRow { provider, volume, .. }| {
        let in_use = if volume.in_use { "yes" } else { "no" };
        [volume.name, provider, ByteSize(volume.bytes).to_string(), in_use.to_owned()]
    });
    output::table(["VOLUME", "PROVIDER", "SIZE", "IN USE"], rows)
}
