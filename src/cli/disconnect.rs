//! `purser disconnect`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::client_file::{ClientFile, with_entries};
use super::report::{self, Status};
use crate::clients::{Client, Served};
use crate::import;

#[derive(clap::Args)]
pub(super) struct Args {
    client: Client,
    /// Change this file, such as a project's, and not the user's
    #[arg(long)]
    file: Option<PathBuf>,
    /// Print what became of each server as JSON
    #[arg(long)]
    json: bool,
}

/// Needs neither a config nor a daemon, so that it works when they are broken or gone.
pub(super) fn run(Args { client, file, json }: Args) -> Result<()> {
    let path = file.map_or_else(|| client.file(), Ok)?;
    let mut file = ClientFile::open(client, &path)?;
    let (content, backups) = (file.document.content.clone(), file.backups()?);
    let (backups, mut rows) = (with_entries(&backups), Vec::new());
    for server in import::list(&content)? {
        if let Some(served) = Served::by(server.entry) {
            rows.push(file.disconnect(&server, &served, &backups)?);
        }
    }
    let is_complete = rows.iter().all(|row| row.status != Status::Kept);
    if let Some((key, limit)) = client.file_limit()
        && is_complete
        && !rows.is_empty()
        && content[key] == limit
    {
        let before =
            backups.iter().find(|(_, old)| old.iter().all(|it| Served::by(it.entry).is_none()));
        file.set(&[key], before.and_then(|(backup, _)| backup.get(&[key])))?;
    }
    let shown = path.display();
    let summary = match file.save()? {
        Some(backup) => format!("Changed {shown}. Restart the client.{backup}"),
        None if rows.is_empty() => format!("{shown} is not connected to Purser."),
        None => format!("{shown} was not changed."),
    };
    report::print(&rows, &summary, json)?;
    ensure!(is_complete, "some entries of {shown} still run Purser");
    Ok(())
}
