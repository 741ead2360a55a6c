//! `purser ps --watch`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use purser_daemon::api::methods::{DaemonUsage, VaultList};
use purser_daemon::api::{CallsRow, Control, KeyListing, Usage};
use serde::Serialize;

use super::{Listing, Subject, output};

const PERIOD: Duration = Duration::from_secs(1);

/// Moves to the terminal's top, and clears it.
const CLEAR: &[u8] = b"\x1b[H\x1b[J";

#[derive(Serialize)]
struct Snapshot {
    #[serde(flatten)]
    listing: Listing,
    #[serde(flatten)]
    usage: Usage,
    /// The vault keys that a container holds or waits for.
    locks: Vec<KeyListing>,
}

/// Runs until the daemon stops or standard output is closed.
pub(super) async fn run(daemon: &Control, json: bool) -> Result<()> {
    loop {
        let (listing, usage) = (Listing::fetch(daemon).await?, daemon.one(DaemonUsage {}).await?);
        let mut locks = daemon.all(VaultList {}).await?;
        locks.retain(|key| {
            !key.waiting.is_empty() || key.slots.iter().any(|it| it.holder.is_some())
        });
        let snapshot = Snapshot { listing, usage, locks };
        if json { output::json(&snapshot) } else { snapshot.print() }?;
        tokio::time::sleep(PERIOD).await;
    }
}

impl Snapshot {
    fn print(&self) -> Result<()> {
        if io::stdout().is_terminal() {
            output::write(CLEAR)?;
        }
        let heading = ["NAME", "KIND", "STATE", "CALLS", "FAILED", "MEMORY", "RESTARTS", ""];
        let rows = self.listing.tree().into_iter().map(|(subject, row)| {
            let [name, kind, state, restarts, _run, _pid, remark] = row;
            let memory = subject.run.and_then(|run| self.usage.memory.get(run));
            let memory = memory.map(|bytes| ByteSize(*bytes).to_string()).unwrap_or_default();
            let (calls, failed) =
                (self.sum(subject, |it| it.calls), self.sum(subject, |it| it.failed));
            [name, kind, state, calls, failed, memory, restarts, remark]
        });
        output::table(heading, rows)?;
        self.listing.refused.iter().try_for_each(output::line)?;
        output::line("")?;
        if self.locks.is_empty() {
            return Ok(());
        }
        let rows = self.locks.iter().map(|KeyListing { key, slots, waiting }| {
            let holders: Vec<_> = slots.iter().filter_map(|slot| slot.holder.as_deref()).collect();
            [key.to_string(), holders.join(", "), waiting.join(", ")]
        });
        output::table(["KEY", "HELD BY", "WAITING"], rows)?;
        output::line("")
    }

    /// Sums `count` over all of an agent's calls, or over its calls to one tool.
    fn sum(&self, subject: Subject, count: fn(&CallsRow) -> u64) -> String {
        let Some(agent) = subject.agent else { return String::new() };
        let rows = self.usage.calls.iter().filter(|row| &*row.agent == agent);
        let rows = rows.filter(|row| subject.tool.is_none_or(|tool| row.tool == tool));
        rows.map(count).sum::<u64>().to_string()
    }
}
