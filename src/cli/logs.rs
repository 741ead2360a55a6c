//! `purser logs`. It reads the journal itself, so it needs no daemon.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use purser_daemon::journal::Reader;

use super::{UsageError, output};
use crate::config::{self, Search};
use crate::logging::{Format, Style};

const POLL: Duration = Duration::from_millis(100);
/// The actors that every daemon has, even if they have not logged anything yet.
const ACTORS: [&str; 5] = ["call", "daemon", "gateway", "supervisor", "vault"];

#[derive(clap::Args)]
pub(super) struct Args {
    /// An agent, a tool, or an actor such as `vault` or `supervisor` [default: all]
    name: Option<String>,
    /// Keep printing lines as they are written
    #[arg(short, long)]
    follow: bool,
    /// Start with only the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    lines: Option<usize>,
    /// Print each line as a JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args, config: Option<&Path>) -> Result<()> {
    let config = config::locate(config, Search::Everywhere)?;
    let state_dir = config::load_state_paths(&config)?.state_dir;
    let unreadable = || format!("cannot read the logs in {}", state_dir.display());
    let style = Style::new(if args.json { Format::Json } else { Format::Text }, &io::stdout());
    let mut reader = Reader::new(&state_dir).about(args.name.clone());
    let mut read_last = |count| {
        let lines = reader.read_last(count, |record| Some(style.line(&record).into_boxed_str()));
        lines.with_context(unreadable)
    };

    let lines = read_last(args.lines.unwrap_or(usize::MAX))?;
    if let Some(name) = args.name.as_ref().filter(|_| lines.is_empty()) {
        check_name(name, &config, &state_dir)?;
    }
    output::lines(lines)?;
    if !args.follow {
        return Ok(());
    }
    loop {
        thread::sleep(POLL);
        output::lines(read_last(usize::MAX)?)?;
    }
}

/// Refuses an unknown name. A known name that has logged nothing yet is accepted.
fn check_name(name: &str, config: &Path, state_dir: &Path) -> Result<()> {
    let mut known = BTreeSet::from(ACTORS.map(String::from));
    known.extend(config::load_names(config)?);
    if !known.contains(name) {
        Reader::new(state_dir).read(|record| {
            known.extend(record.names().map(String::from));
            false
        })?;
    }
    match config::nearest(name, known.iter().map(String::as_str)) {
        Some(nearest) if !known.contains(name) => {
            let error =
                format!("no agent, tool or actor is named {name:?}; the nearest is {nearest:?}");
            Err(UsageError(error).into())
        }
        _ => Ok(()),
    }
}
