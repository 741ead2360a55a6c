//! The `[database]` table.

use std::path::Path;

use bytesize::ByteSize;
use purser_daemon::config::{Config, DatabaseCeilings, DatabaseConfig, DatabaseUrl};
use purser_wire::payload::sandbox::{Volume, VolumeSource};

use super::error::{Checked, Problem};
use super::locate::Location;
use super::node::{Node, Table};
use super::quantity;

/// The smallest `size`. An empty database takes about half of this.
const LEAST_SIZE: ByteSize = ByteSize::mib(16);
/// The largest `connections`, which is the private server's own limit.
const MOST_CONNECTIONS: u32 = 500;

pub(super) fn read(table: &Table, location: &Location) -> Checked<DatabaseConfig> {
    let checked = || {
        table.allow(&[&["url", "password_key", "programs", "size", "connections"]])?;
        let Some(url) = table.read("url", |node| url(node, location))? else {
            if let Some(key) = table.get("password_key") {
                return Err(
                    key.problem("the private server needs no password", "remove it, or add `url`")
                );
            }
            let programs = table.read("programs", |node| location.resolve(node, node.text()?))?;
            return Ok(DatabaseConfig::Private { programs });
        };
        if let Some(programs) = table.get("programs") {
            return Err(programs.problem("with `url`, Purser starts no server", "remove one"));
        }
        if let Some(key) = table.get("password_key").filter(|_| url.password.is_some()) {
            return Err(key.problem("`url` has a password too", "remove it from `url`"));
        }
        let password_key = table.read("password_key", |key| key.parse(key.text()?))?;
        Ok(DatabaseConfig::External { url, password_key })
    };
    checked().map_err(|problem| without_url(table, problem))
}

pub(super) fn ceilings(table: &Table) -> Checked<DatabaseCeilings> {
    let connections = |node: &Node| {
        let count = node.scalar()?.trim().parse().ok();
        let count = count.filter(|count| (1..=MOST_CONNECTIONS).contains(count));
        count.ok_or_else(|| node.expected(format!("a number from 1 to {MOST_CONNECTIONS}")))
    };
    let checked = || {
        let default = DatabaseCeilings::DEFAULT;
        let size = table.read("size", |node| quantity::size(node, LEAST_SIZE))?;
        Ok(DatabaseCeilings {
            size: size.unwrap_or(default.size),
            connections: table.read("connections", connections)?.unwrap_or(default.connections),
        })
    };
    checked().map_err(|problem| without_url(table, problem))
}

/// Hides `url` in a problem's quote of the config, because the URL may hold a password.
fn without_url(table: &Table, problem: Problem) -> Problem {
    match table.get("url") {
        Some(url) => url.hide_in(problem),
        None => problem,
    }
}

fn url(node: &Node, location: &Location) -> Checked<DatabaseUrl> {
    let mut url: DatabaseUrl = node.parse(node.text()?)?;
    if let Some(file) = &mut url.root_certificates {
        *file = location.resolve(node, &file.to_string_lossy())?;
    }
    Ok(url)
}

/// Refuses a password in `url` if a container could read the config file through a volume. That
/// password gives access to every scope's database.
pub(super) fn refuse_exposed_password(table: &Table, config: &Config, file: &Path) -> Checked<()> {
    let (DatabaseConfig::External { url, .. }, Some(node)) = (&config.database, table.get("url"))
    else {
        return Ok(());
    };
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let holds_file = |volume: &Volume| match &volume.source {
        VolumeSource::Host(source) => real(file).starts_with(real(source)),
        VolumeSource::Named(_) => false,
    };
    match config
        .containers()
        .find(|(_, it)| url.password.is_some() && it.volumes.iter().any(holds_file))
    {
        None => Ok(()),
        Some((_, reader)) => Err(node.hide_in(node.problem(
            format!("{} could read the password, as a volume holds this file", reader.entry.name),
            "store it with `purser vault set KEY`, and name that key in `password_key` instead",
        ))),
    }
}
