//! `purser volume`.

use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use purser_daemon::api::{VolumeRow, methods};

use super::{daemon, output};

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
        Command::Rm { name, provider } => {
            control.all(methods::VolumesDelete { name: name.clone(), provider }).await?;
            output::line(format_args!("deleted the volume {name}"))
        }
    }
}

fn table(rows: Vec<VolumeRow>) -> Result<()> {
    let rows = rows.into_iter().map(|VolumeRow { provider, volume }| {
        let in_use = if volume.in_use { "yes" } else { "no" };
        [volume.name, provider, ByteSize(volume.bytes).to_string(), in_use.to_owned()]
    });
    output::table(["VOLUME", "PROVIDER", "SIZE", "IN USE"], rows)
}
