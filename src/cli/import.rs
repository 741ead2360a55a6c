//! `purser import`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use purser_daemon::api::Control;
use purser_daemon::api::methods::{Reload, VaultGet, VaultInsert, VaultList};
use purser_daemon::config::{AgentName, VaultKey};
use purser_wire::payload::secret::Secret;

use super::daemon::Address;
use super::{UsageError, output};
use crate::clients::{self, Client};
use crate::config::{self, Search};
use crate::import::{self, Host, Merge, Outcome, Server};
use crate::logging::printable;
use crate::rewrite::TextFile;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A client's file, or claude-code, claude-desktop, codex, cursor or vscode for its usual one
    file: PathBuf,
    /// The agent that gets the tools
    #[arg(long, default_value = "editor")]
    agent: AgentName,
}

pub(super) async fn run(Args { file, agent }: Args, config: Option<&Path>) -> Result<()> {
    let client = Client::from_str(&file.to_string_lossy(), true).ok().filter(|_| !file.is_file());
    let source = client.map_or(Ok(file), Client::file)?;
    let mut servers = read(&source)?;

    let path =
        config::locate(config, Search::Everywhere).or_else(|it| config::users().ok_or(it))?;
    let cannot_write = || format!("cannot write {}", path.display());
    path.parent().map_or(Ok(()), fs::create_dir_all).with_context(cannot_write)?;
    let file = TextFile::open(&path)?;
    let address = Address::of_loaded(&config::load_text(&path, &file.text())?);
    let control = address.connect_or_open().await?;

    let mut merge = Merge::new(&path, &file.text(), &agent, contents(&control).await?)?;
    let (mut report, mut carried) = (String::new(), 0);
    for Server { name, tool } in &mut servers {
        let outcome = match tool.as_mut().map(|tool| (merge.add(tool), tool)) {
            Ok((Ok(outcome), tool)) => Ok((outcome, tool)),
            Ok((Err(reason), _)) => Err(reason.to_string()),
            Err(reason) => Err(reason.to_string()),
        };
        carried += usize::from(outcome.is_ok());
        report += &describe(name, outcome);
    }
    let text = merge.text();
    config::load_text(&path, &text).context("nothing was imported, since the result is invalid")?;
    // The vault first, so that no config names a key whose value was lost on the way.
    for (key, value) in merge.deposits.iter().cloned() {
        control.one(VaultInsert { key, value, add: false, slot: None }).await?;
    }
    let is_changed = text != file.text();
    if is_changed {
        file.save(&text)?;
    }
    if is_changed && let Some(daemon) = address.try_connect().await? {
        daemon.all(Reload {}).await.context("the config is written, but was not reloaded")?;
    }

    output::untrusted(&report)?;
    if carried == 0 {
        bail!("no server of {} was carried over", source.display());
    }
    if !merge.deposits.is_empty() {
        output::note(format_args!(
            "note: {} still holds its secrets. A login that rotates can be used in only one place: its first use here spends that copy",
            source.display()
        ));
    }
    let flag = if config.is_some() { ", with the same `-c`" } else { "" };
    output::line(format_args!(
        "\n{carried} of {} servers are tools of {agent} in {}.\nNext: `purser connect CLIENT {agent}`{flag}.",
        servers.len(),
        path.display()
    ))
}

fn read(path: &Path) -> Result<Vec<Server>> {
    let (file, shown) = (TextFile::open(path)?, path.display());
    let refused = |cause: &dyn std::fmt::Display| UsageError(format!("{shown}: {cause}"));
    if !file.exists() {
        bail!(refused(&"there is no such file; name your client's list of MCP servers"));
    }
    let content = clients::parse(path, &file.text()).map_err(|error| refused(&error))?;
    Ok(import::servers(&content, &Host::around(path)).map_err(|error| refused(&error))?)
}

/// A value of each key.
async fn contents(vault: &Control) -> Result<BTreeMap<VaultKey, Option<Secret>>> {
    let mut contents = BTreeMap::new();
    for listing in vault.all(VaultList {}).await? {
        let Some(first) = listing.slots.first() else { continue };
        let get = VaultGet { key: listing.key.clone(), slot: Some(first.slot), version: None };
        contents.insert(listing.key, Some(vault.one(get).await?));
    }
    Ok(contents)
}

fn describe(name: &str, outcome: Result<(Outcome, &mut import::Tool), String>) -> String {
    let name = printable(name);
    let (outcome, tool) = match outcome {
        Ok(carried) => carried,
        Err(reason) => return format!("skipped  {name}: {}\n", printable(&reason)),
    };
    let verb = if outcome == Outcome::Added { "added" } else { "present" };
    let renamed = if name == tool.name { String::new() } else { format!(" as {}", tool.name) };
    let notes = tool.notes.iter().map(|note| format!("{:9}- {}\n", "", printable(note)));
    format!("{verb:9}{name}{renamed}\n{}", notes.collect::<String>())
}
