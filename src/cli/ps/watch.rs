//! `purser ps --watch`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use purser_daemon::api::methods::{DaemonUsage, VaultList};
use purser_daemon::api::{CallsRow, Control, KeyListing, Usage};
use serde::Serialize;

use super::{Listing, Place, output};

const PERIOD: Duration = Duration::from_secs(1);

/// Moves to the terminal's top, and clears it.
const CLEAR: &[u8] = b"\x1b[H\x1b[J";

#[derive(Serialize)]
struct Frame {
    #[serde(flatten)]
    listing: Listing,
    #[serde(flatten)]
    usage: Usage,
    /// The keys that somebody holds or waits for.
    locks: Vec<KeyListing>,
}

/// Ends only with the daemon, or with whoever reads the output.
pub(super) async fn run(daemon: &Control, json: bool) -> Result<()> {
    loop {
        let (listing, usage) = (Listing::ask(daemon).await?, daemon.one(DaemonUsage {}).await?);
        let mut locks = daemon.all(VaultList {}).await?;
        locks.retain(|key| {
            !key.waiting.is_empty() || key.slots.iter().any(|it| it.holder.is_some())
        });
        let frame = Frame { listing, usage, locks };
        if json { output::json(&frame) } else { frame.print() }?;
        tokio::time::sleep(PERIOD).await;
    }
}

impl Frame {
    fn print(&self) -> Result<()> {
        if io::stdout().is_terminal() {
            output::write(CLEAR)?;
        }
        let heading = ["NAME", "KIND", "STATE", "CALLS", "FAILED", "MEMORY", "RESTARTS", ""];
        let rows = self.listing.tree().into_iter().map(|(place, row)| {
            let [name, kind, state, restarts, _run, _pid, remark] = row;
            let memory = place.run.and_then(|run| self.usage.memory.get(run));
            let memory = memory.map(|bytes| ByteSize(*bytes).to_string()).unwrap_or_default();
            let (calls, failed) = (self.sum(place, |it| it.calls), self.sum(place, |it| it.failed));
            [name, kind, state, calls, failed, memory, restarts, remark]
        });
        output::table([heading.map(String::from)].into_iter().chain(rows))?;
        output::line("")?;
        if self.locks.is_empty() {
            return Ok(());
        }
        let rows = self.locks.iter().map(|KeyListing { key, slots, waiting }| {
            let holders: Vec<_> = slots.iter().filter_map(|slot| slot.holder.as_deref()).collect();
            [key.to_string(), holders.join(", "), waiting.join(", ")]
        });
        output::table([["KEY", "HELD BY", "WAITING"].map(String::from)].into_iter().chain(rows))?;
        output::line("")
    }

    /// Over an agent's calls: all of them, or those to one tool.
    fn sum(&self, place: Place, count: fn(&CallsRow) -> u64) -> String {
        let Some(agent) = place.agent else { return String::new() };
        let rows = self.usage.calls.iter().filter(|row| &*row.agent == agent);
        let rows = rows.filter(|row| place.tool.is_none_or(|tool| row.tool == tool));
        rows.map(count).sum::<u64>().to_string()
    }
}
