//! How much of the vault's reserve a container has taken, whether or not a measurement finds it.
//!
//! The kernel does not say who took the disk's space. So a container is charged with what the
//! reserve loses, up to the bytes that it wrote in the same time. That count misses `fallocate`,
//! and children that nobody waits for. So a container that has run, and may hold files that cannot
//! be measured, is charged with the whole loss.

use std::thread::sleep;
use std::time::{Duration, Instant};

use purser_wire::storage::{SLACK, Space};

use super::processes::Processes;

/// The least time between two samples, while the disk is above the reserve.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// A gap this long between two calls of `is_excessive` means that the launcher has slept.
const SLEEP: Duration = Duration::from_secs(5);

/// Many programs pass descriptors briefly. So a container counts as hiding files only if
/// `may_hide_files` stays true for this long.
const PATIENCE: Duration = Duration::from_secs(1);
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Charge {
    bytes: u64,
    last: Option<Sample>,
    asked: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Sample {
    time: Instant,
    free: u64,
    written: u64,
    rest: Option<u64>,
}

impl Charge {
    /// Updates the charge, and returns whether it is over a quarter of the reserve.
    pub(super) fn is_excessive(
        &mut self,
        Space { free, reserve, .. }: Space,
        processes: &Processes,
        may_hide_files: impl Fn() -> bool,
    ) -> bool {
        let time = Instant::now();
        let has_slept = self.asked.replace(time).is_none_or(|asked| time - asked > SLEEP);
        let is_news = |last: Sample| {
            last.free.abs_diff(free) >= SLACK
                && (free < reserve || time - last.time > SAMPLE_INTERVAL)
        };
        if !has_slept && !self.last.is_some_and(is_news) {
            return false;
        }
        let now = Sample { time, free, written: processes.written(), rest: processes.rest() };
        let Some(last) = self.last.replace(now) else { return false };

        let lost = last.free.min(reserve).saturating_sub(free);
        // What the container wrote while the launcher slept may be from long before the disk filled.
        let is_stale = has_slept && last.free >= reserve;
        let written = if is_stale { 0 } else { now.written.saturating_sub(last.written) };
        let has_run = now.rest.is_none() || now.rest != last.rest;
        let is_all_its_own = lost <= written || has_run && keeps_holding(may_hide_files);
        let charged = if is_all_its_own { lost } else { written };
        self.bytes = (self.bytes + charged).min(reserve.saturating_sub(free));
        self.bytes > reserve / 4
    }
}

fn keeps_holding(condition: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while condition() {
        if began.elapsed() > PATIENCE {
            return true;
        }
        sleep(LOOK_INTERVAL);
    }
    false
}
