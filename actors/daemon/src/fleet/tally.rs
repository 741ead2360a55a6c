//! Counts and durations of one agent's calls since the daemon started.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

/// The upper bounds of the histogram of durations, in seconds.
pub(crate) const BUCKETS: [f64; 10] = [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 300.0];

/// A native agent can declare new tools at each start. Past this many, their calls are counted under
/// the empty name.
const MAX_TOOLS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallOutcome {
    Ok,
    /// The tool's result has `isError`.
    ToolError,
    /// There is no result: the tool or Purser answered with a JSON-RPC error.
    Error,
    /// The caller did not wait for the answer.
    Cancelled,
}

impl CallOutcome {
    pub(crate) const ALL: [Self; 4] = [Self::Ok, Self::ToolError, Self::Error, Self::Cancelled];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::ToolError => "tool_error",
            Self::Error => "error",
            Self::Cancelled => "cancelled",
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Counts {
    outcomes: [u64; CallOutcome::ALL.len()],
    /// How many calls took no longer than each of [`BUCKETS`].
    pub(crate) within: [u64; BUCKETS.len()],
    pub(crate) seconds: f64,
}

impl Counts {
    pub(crate) fn of(&self, outcome: CallOutcome) -> u64 {
        self.outcomes[outcome as usize]
    }

    pub(crate) fn total(&self) -> u64 {
        self.outcomes.iter().sum()
    }

    fn add(&mut self, outcome: CallOutcome, seconds: f64) {
        self.outcomes[outcome as usize] += 1;
        self.seconds += seconds;
        for (count, bound) in self.within.iter_mut().zip(BUCKETS) {
            *count += u64::from(seconds <= bound);
        }
    }
}

/// Clones share their counts. Calls that reached no tool are counted under the empty name.
#[derive(Clone, Default)]
pub(crate) struct Tally(Arc<Mutex<BTreeMap<String, Counts>>>);

impl Tally {
    pub(crate) fn add(&self, tool: &str, outcome: CallOutcome, took: Duration) {
        let mut tools = self.0.lock();
        let name = if tools.len() < MAX_TOOLS { tool } else { "" };
        match tools.get_mut(tool) {
            Some(counts) => counts.add(outcome, took.as_secs_f64()),
            None => tools.entry(name.to_owned()).or_default().add(outcome, took.as_secs_f64()),
        }
    }

    pub(crate) fn by_tool(&self) -> BTreeMap<String, Counts> {
        self.0.lock().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ever_new_tools_lose_no_call_and_take_bounded_room() {
        let tally = Tally::default();
        for number in (0..1000).chain([0]) {
            tally.add(&number.to_string(), CallOutcome::Ok, Duration::from_millis(25));
        }
        let tools = tally.by_tool();
        assert_eq!(tools.len(), MAX_TOOLS + 1);
        assert_eq!(tools.values().map(Counts::total).sum::<u64>(), 1001);
        assert_eq!(tools["0"].within, [0, 0, 2, 2, 2, 2, 2, 2, 2, 2]);
    }
}
