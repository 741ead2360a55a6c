//! `purser db`.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use purser_daemon::api::{Control, DatabaseRow, methods};
use rustix::io::{FdFlags, fcntl_setfd};

use super::{daemon, output};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the scopes that have a database
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Run psql in a scope's database, with that scope's rights
    Shell {
        /// The scope, as `purser db ls` names it
        scope: String,
        /// Arguments for psql
        #[arg(last = true)]
        psql: Vec<OsString>,
    },
    /// Erase a scope's database; its next connection finds an empty one
    Drop {
        /// The scope, as `purser db ls` names it
        scope: String,
    },
}

pub(super) async fn run(command: Command, config: Option<&Path>) -> Result<()> {
    let control = daemon::connect(config).await?;
    match command {
        Command::Ls { json } => {
            let rows = control.all(methods::DatabasesList {}).await?;
            if json { output::json(&rows) } else { table(rows) }
        }
        Command::Shell { scope, psql } => shell(&control, scope, &psql).await,
        Command::Drop { scope } => {
            control.all(methods::DatabasesDelete { scope: scope.clone() }).await?;
            output::line(format_args!("dropped the database of {scope}"))
        }
    }
}

fn table(rows: Vec<DatabaseRow>) -> Result<()> {
    let rows =
        rows.into_iter().map(|DatabaseRow { scope, database, bytes, connections, .. }| {
            [scope, ByteSize(bytes).to_string(), connections.to_string(), database]
        });
    output::table(["SCOPE", "SIZE", "CONNECTIONS", "DATABASE"], rows)
}

/// Replaces this process with psql, so it returns only on an error.
async fn shell(control: &Control, scope: String, arguments: &[OsString]) -> Result<()> {
    let login = control.one(methods::DatabasesLogin { scope }).await?;
    let mut psql = process::Command::new("psql");
    // Either variable could make psql send the password to another server.
    psql.args(arguments).env_remove("PGSERVICE").env_remove("PGHOSTADDR");
    psql.envs(login.iter().map(|(name, value)| (name, value.expose_text().into_owned())));
    // A socket's address holds only 107 bytes, and a state folder's path can be longer.
    let host = login.get("PGHOST").map(|host| host.expose_text()).unwrap_or_default();
    let folder = host.starts_with('/').then(|| File::open(&*host).ok()).flatten();
    if let Some(folder) = &folder {
        fcntl_setfd(folder, FdFlags::empty())?;
        psql.env("PGHOST", format!("/proc/self/fd/{}", folder.as_raw_fd()));
    }
    Err(psql.exec()).context("cannot run psql; install the package `postgresql-client`")
}
