//! `purser search`.

use anyhow::{Result, ensure};
use indexmap::IndexSet;
use serde_json::json;

use super::{UsageError, output};
use crate::registry::{Entry, Found, Registry, Status};

/// How many characters of a version and of a description the table shows.
const VERSION_WIDTH: usize = 16;
const DESCRIPTION_WIDTH: usize = 100;

#[derive(clap::Args)]
pub(super) struct Args {
    /// One must be in a server's name, and the others in its name or description
    #[arg(required = true)]
    words: Vec<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(Args { words, json }: Args) -> Result<()> {
    let words: Vec<_> = words.join(" ").split_whitespace().map(str::to_lowercase).collect();
    ensure!(!words.is_empty(), UsageError("give a word to search for".into()));
    let Found { entries, is_partial } = Registry::new()?.search(&words).await?;
    if is_partial {
        output::note("warning: too many names match to read them all; use a rarer word");
    }
    if json {
        let row = |entry: &Entry| {
            let Entry { name, version, description, status, .. } = entry;
            json!({
                "name": name, "version": version, "description": description, "status": status,
                "kinds": kinds(entry),
            })
        };
        return output::json(&Vec::from_iter(entries.iter().map(row)));
    }
    ensure!(!entries.is_empty(), "no server matches; the registry searches only in names");
    let rows = entries.iter().map(|entry| {
        let mark = if entry.status == Status::Deprecated { "(deprecated) " } else { "" };
        [
            entry.name.clone(),
            entry.version.chars().take(VERSION_WIDTH).collect(),
            kinds(entry).join(","),
            mark.chars().chain(entry.description.chars()).take(DESCRIPTION_WIDTH).collect(),
        ]
    });
    output::table(["NAME", "VERSION", "KIND", "DESCRIPTION"], rows)?;
    output::note("Anyone can publish in the registry. To add one: `purser add NAME`");
    Ok(())
}

fn kinds(entry: &Entry) -> Vec<&str> {
    let packages = entry.packages.iter().map(|package| &*package.registry_type);
    let kinds: IndexSet<_> = packages.chain(entry.remotes.first().map(|_| "remote")).collect();
    kinds.into_iter().collect()
}
