//! When an unused tool's program is put to sleep.
//!
//! ```text
//!           unused for long enough          the proxy confirms
//!   Awake ─────────────────────────► Asked ──────────────────► Asleep
//!     ▲                                │                          │
//!     └────────────── Active ──────────┴──────────────────────────┘
//! ```

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Awake { used: Instant },
    Asked,
    Asleep,
}

pub(super) struct Sleep {
    /// `None` keeps it awake.
    after: Option<Duration>,
    phase: Phase,
}

impl Sleep {
    pub(super) fn new(now: Instant) -> Self {
        Self { after: None, phase: Phase::Awake { used: now } }
    }

    /// Restarts the idle time if `after` has changed. A program that is asleep stays asleep.
    pub(super) fn handle_allowed(&mut self, now: Instant, after: Option<Duration>) {
        if std::mem::replace(&mut self.after, after) != after {
            self.handle_used(now);
        }
    }

    pub(super) fn handle_used(&mut self, now: Instant) {
        if let Phase::Awake { used } = &mut self.phase {
            *used = now;
        }
    }

    /// `true` if the program was asleep or asked to sleep, so that a new process may do this work.
    pub(super) fn handle_active(&mut self, now: Instant) -> bool {
        let wakes = !matches!(self.phase, Phase::Awake { .. });
        if wakes {
            self.phase = Phase::Awake { used: now };
        }
        wakes
    }

    /// `true` if the program is now asleep. If the proxy refused, it is asked again after another idle
    /// time.
    pub(super) fn handle_answer(&mut self, now: Instant, has_slept: bool) -> bool {
        let is_awaited = self.phase == Phase::Asked;
        if is_awaited {
            self.phase = if has_slept { Phase::Asleep } else { Phase::Awake { used: now } };
        }
        is_awaited && has_slept
    }

    /// Whether to ask the proxy now. Call it only while the run is idle.
    pub(super) fn poll(&mut self, now: Instant) -> bool {
        let is_due = self.deadline().is_some_and(|deadline| deadline <= now);
        if is_due {
            self.phase = Phase::Asked;
        }
        is_due
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let Phase::Awake { used } = self.phase else { return None };
        used.checked_add(self.after?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn allowed() -> (Sleep, Instant) {
        let now = Instant::now();
        let mut sleep = Sleep::new(now);
        assert_eq!(sleep.deadline(), None);
        sleep.handle_allowed(now, Some(MINUTE));
        (sleep, now)
    }

    #[test]
    fn the_time_counts_from_the_last_use_and_not_from_a_listing_or_a_reload() {
        let (mut sleep, start) = allowed();
        sleep.handle_used(start + MINUTE / 2);
        assert!(!sleep.handle_active(start + MINUTE));
        sleep.handle_allowed(start + MINUTE, Some(MINUTE));
        assert!(!sleep.poll(start + MINUTE));
        assert!(sleep.poll(start + MINUTE * 3 / 2));
        assert!(!sleep.poll(start + MINUTE * 9));
    }

    #[test]
    fn work_that_overtakes_the_answer_leaves_it_awake() {
        let (mut sleep, start) = allowed();
        let now = start + MINUTE;
        assert!(sleep.poll(now));
        assert!(sleep.handle_active(now));
        assert!(!sleep.handle_answer(now, true));
        assert_eq!(sleep.deadline(), Some(now + MINUTE));
    }

    #[test]
    fn a_proxy_that_refuses_is_asked_again_later() {
        let (mut sleep, start) = allowed();
        assert!(sleep.poll(start + MINUTE));
        assert!(!sleep.handle_answer(start + MINUTE, false));
        assert_eq!(sleep.deadline(), Some(start + MINUTE * 2));
    }
}
