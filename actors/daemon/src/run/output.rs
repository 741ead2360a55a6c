//! Logs a container's output. The proxy already limits its rate, so lines are dropped here only if
//! the program has taken over its proxy.

use std::time::{Duration, Instant};

use purser_wire::payload::output::{MAX_LINE, time_for};
use tracing::{Span, info};

use super::status::RunStatus;
use crate::base::journal;
use crate::base::published::Publisher;
use crate::run::fault::LAST_LINES;

/// How many seconds' worth of output may arrive at once, as happens after the link has stalled.
const BURST: Duration = Duration::from_secs(4);

pub(super) struct Output {
    /// The time by which the lines so far would have arrived at the allowed rate.
    caught_up: Instant,
    dropped: u64,
}

impl Output {
    pub(super) fn new(now: Instant) -> Self {
        Self { caught_up: now, dropped: 0 }
    }

    /// Returns how many lines were dropped before this one, or `None` if this one is dropped too.
    fn admit(&mut self, line: &str, now: Instant) -> Option<u64> {
        // After a drop, keep dropping until the whole burst is allowed again. Then a flood logs one
        // notice for each burst instead of one for each line.
        if self.caught_up > now + if self.dropped > 0 { Duration::ZERO } else { BURST } {
            self.dropped += 1;
            return None;
        }
        self.caught_up = self.caught_up.max(now) + time_for(line);
        Some(std::mem::take(&mut self.dropped))
    }

    pub(super) fn log(&mut self, payload: &[u8], status: &Publisher<RunStatus>, span: &Span) {
        let line = payload.get(1..).unwrap_or_default();
        let line = String::from_utf8_lossy(&line[..line.len().min(MAX_LINE)]);
        let Some(dropped) = self.admit(&line, Instant::now()) else { return };
        if dropped > 0 {
            info!(target: journal::OUTPUT, parent: span, "{dropped} lines dropped");
        }
        info!(target: journal::OUTPUT, parent: span, "{line}");
        status.modify_and_wake_if(|status| {
            if status.output.len() == LAST_LINES {
                status.output.pop_front();
            }
            status.followers.get().map(|followers| followers.send(line.to_string()));
            status.output.push_back(line.into_owned());
            false
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_one_burst_and_the_next_line_says_how_much_was_dropped() {
        let now = Instant::now();
        let mut pace = Output::new(now);
        assert_eq!((0..100_000).filter_map(|_| pace.admit("x", now)).count(), 8001);
        assert_eq!(pace.admit("x", now + BURST * 2), Some(91_999));
    }

    #[test]
    fn a_proxy_that_keeps_to_the_rate_loses_nothing() {
        let (mut now, line) = (Instant::now(), "x".repeat(MAX_LINE));
        let mut pace = Output::new(now);
        for _ in 0..100 {
            assert!((0..64).all(|_| pace.admit(&line, now) == Some(0)));
            now += time_for(&line) * 64;
        }
    }
}
