//! `purser tighten`.

use std::path::Path;

use anyhow::{Result, ensure};
use purser_daemon::api::methods::StateObservations;
use purser_daemon::config::{ContainerConfig, EntryKind};
use toml_edit::Value;

use super::config_file::ConfigFile;
use super::{UsageError, output};
use crate::config::{self, Loaded};
use crate::logging::printable;
use crate::tighten::{Proposal, SecretKeys};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A tool or an agent [default: all]
    name: Option<String>,
    /// Write the changes without asking
    #[arg(short, long)]
    yes: bool,
    /// Also start reading the HTTPS requests of programs that can read a secret, so that a later
    /// `tighten` can give it `hosts`
    #[arg(long)]
    watch: bool,
    /// Print a JSON array. Nothing is written without --yes
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(args: Args, config: Option<&Path>) -> Result<()> {
    let config = ConfigFile::open(config)?;
    let entries = entries(&config.loaded, args.name.as_deref())?;
    let observed = config.address().connect_or_open().await?.all(StateObservations {}).await?;
    let propose = |(kind, entry)| Proposal::new(kind, entry, &observed, args.watch);
    let proposals: Vec<_> = entries.into_iter().map(propose).collect();
    let (text, _) = config.edited(|config| proposals.iter().for_each(|it| it.write(config)))?;
    let has_changes = proposals.iter().any(Proposal::has_changes);
    let save = async || {
        let copy = config.file.back_up()?;
        config.save(&text).await.map(|()| copy)
    };
    if args.json {
        if args.yes && has_changes {
            save().await?;
        }
        return output::json(&proposals);
    }
    proposals.iter().try_for_each(show)?;
    if !has_changes {
        return output::line("There is nothing to change.");
    }
    let path = config.path.display();
    if !args.yes && !super::input::agrees(&format!("Write the lines marked + to {path}?")) {
        return output::line("Nothing was written. `--yes` writes without asking.");
    }
    output::line(format_args!(
        "Wrote {path}; the earlier config is in {}. If a host is refused from now on, \
         `purser logs` names the line to add.",
        save().await?.display()
    ))
}

/// The entries that have a container, or only those of this name.
fn entries<'a>(
    Loaded { daemon, path, .. }: &'a Loaded,
    name: Option<&str>,
) -> Result<Vec<(EntryKind, &'a ContainerConfig)>> {
    let mut entries: Vec<_> = daemon.containers().collect();
    let Some(name) = name else { return Ok(entries) };
    let nearest = config::nearest(name, entries.iter().map(|(_, it)| &*it.entry.name));
    let nearest = nearest.map(|it| format!("; the nearest is {it:?}")).unwrap_or_default();
    entries.retain(|(_, it)| it.entry.name == name);
    let missing = format!("{} has no tool or agent {name:?} with a container", path.display());
    ensure!(!entries.is_empty(), UsageError(missing + &nearest));
    Ok(entries)
}

fn show(proposal: &Proposal) -> Result<()> {
    let Proposal { kind, name, since, used, network, secrets, notes, .. } = proposal;
    let since = since.map(|it| format!("  # since {it}")).unwrap_or_default();
    output::line(format_args!("[{kind}.{name}]{since}"))?;
    output::columns(used.iter().map(|it| {
        let what = match Vec::from_iter(it.secrets.iter().cloned()).join(", ") {
            _ if it.is_for_install => "for its install".to_owned(),
            names if names.is_empty() => names,
            names => format!("got {names}"),
        };
        [format!("  used {}", it.host), what]
    }))?;
    let list = |items: &Vec<String>| Value::from_iter(items);
    let mut lines = Vec::from_iter(network.iter().map(|hosts| match hosts.is_empty() {
        true => "+ network = \"none\"".to_owned(),
        false => format!("+ network = {}", list(hosts)),
    }));
    for (name, SecretKeys { hosts, query, path, watch }) in secrets {
        let keys = [
            (!hosts.is_empty()).then(|| format!("hosts = {}", list(hosts))),
            query.then(|| "query = true".to_owned()),
            path.then(|| "path = true".to_owned()),
            hosts.is_empty().then(|| format!("watch = {}", list(watch))),
        ];
        lines.extend(keys.iter().flatten().map(|key| format!("+ secrets.{name}.{key}")));
    }
    lines.extend(notes.iter().map(|note| format!("  {note}")));
    lines.iter().try_for_each(|line| output::line(printable(line)))?;
    output::line("")
}
