//! When a tool's container starts again: at once the first time, then with a growing, jittered
//! back-off, for ever. A container that has been up for a while starts the count anew.

#![allow(missing_docs, reason = "public for the simulation alone")]

use std::time::{Duration, Instant};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const STABLE_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Stopped,
    /// `is_stale` means that the operator has changed something since this attempt began.
    Starting {
        is_stale: bool,
    },
    Running {
        since: Instant,
    },
    Stopping {
        then_start: bool,
    },
    Backoff {
        until: Instant,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Start,
    /// End the attempt or the run, and report that with [`Restarts::handle_ended`].
    Stop,
}

#[derive(Default)]
pub struct Restarts {
    phase: Phase,
    /// Ends in a row that nobody asked for.
    failures: u32,
}

impl Restarts {
    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Phase::Backoff { until } = self.phase { Some(until) } else { None }
    }

    /// The tool is wanted. Repeats are harmless.
    pub fn handle_wanted(&mut self) -> Option<Action> {
        match &mut self.phase {
            Phase::Stopped => return self.start_afresh(),
            Phase::Stopping { then_start } => *then_start = true,
            Phase::Starting { .. } | Phase::Running { .. } | Phase::Backoff { .. } => {}
        }
        None
    }

    /// Something changed that may let a failing start succeed.
    pub fn handle_wake(&mut self) -> Option<Action> {
        match &mut self.phase {
            Phase::Backoff { .. } => return self.start(),
            Phase::Starting { is_stale } => *is_stale = true,
            Phase::Stopped | Phase::Running { .. } | Phase::Stopping { .. } => {}
        }
        None
    }

    /// The container is to be replaced, if the tool is wanted at all.
    pub fn handle_replace(&mut self) -> Option<Action> {
        match self.phase {
            Phase::Backoff { .. } => self.start_afresh(),
            Phase::Starting { .. } | Phase::Running { .. } => {
                self.phase = Phase::Stopping { then_start: true };
                Some(Action::Stop)
            }
            Phase::Stopped | Phase::Stopping { .. } => None,
        }
    }

    pub fn handle_unwanted(&mut self) -> Option<Action> {
        let has_container = !matches!(self.phase, Phase::Stopped | Phase::Backoff { .. });
        self.phase =
            if has_container { Phase::Stopping { then_start: false } } else { Phase::Stopped };
        has_container.then_some(Action::Stop)
    }

    pub fn handle_deployed(&mut self, now: Instant) {
        if let Phase::Starting { .. } = self.phase {
            self.phase = Phase::Running { since: now };
        }
    }

    /// `jitter` is a random number from 0 to 1.
    pub fn handle_ended(&mut self, now: Instant, jitter: f64) -> Option<Action> {
        match self.phase {
            Phase::Stopping { then_start: true } => return self.start_afresh(),
            Phase::Starting { is_stale: true } => return self.start(),
            Phase::Stopping { then_start: false } | Phase::Stopped => {
                self.phase = Phase::Stopped;
                return None;
            }
            Phase::Running { since } if now - since >= STABLE_AFTER => self.failures = 0,
            Phase::Starting { .. } | Phase::Running { .. } | Phase::Backoff { .. } => {}
        }
        self.failures = self.failures.saturating_add(1);
        let Some(doublings) = self.failures.checked_sub(2) else { return self.start() };
        let longest =
            FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST_BACKOFF);
        self.phase = Phase::Backoff { until: now + longest.mul_f64(1.0 - jitter / 4.0) };
        None
    }

    pub fn handle_time(&mut self, now: Instant) -> Option<Action> {
        self.deadline().filter(|until| *until <= now).and_then(|_| self.start())
    }

    fn start_afresh(&mut self) -> Option<Action> {
        self.failures = 0;
        self.start()
    }

    fn start(&mut self) -> Option<Action> {
        self.phase = Phase::Starting { is_stale: false };
        Some(Action::Start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ends the container at `now`, and returns how long it is until the next one starts.
    fn crash(restarts: &mut Restarts, now: Instant, jitter: f64) -> Duration {
        if restarts.handle_ended(now, jitter) == Some(Action::Start) {
            return Duration::ZERO;
        }
        let until = restarts.deadline().unwrap();
        assert_eq!(restarts.handle_time(until - Duration::from_nanos(1)), None);
        assert_eq!(restarts.handle_time(until), Some(Action::Start));
        until - now
    }

    fn started() -> (Restarts, Instant) {
        let mut restarts = Restarts::default();
        assert_eq!(restarts.handle_wanted(), Some(Action::Start));
        (restarts, Instant::now())
    }

    #[test]
    fn the_first_restart_is_immediate_and_later_ones_back_off_up_to_a_cap_for_ever() {
        let (mut restarts, now) = started();
        let delays: Vec<_> = (0..100).map(|_| crash(&mut restarts, now, 0.0).as_millis()).collect();
        assert_eq!(delays[..10], [0, 250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000]);
        assert_eq!(delays[99], 30_000);
        assert_eq!(crash(&mut restarts, now, 1.0).as_millis(), 22_500);
    }

    #[test]
    fn a_stable_period_resets_the_back_off_and_a_short_one_does_not() {
        let (mut restarts, now) = started();
        crash(&mut restarts, now, 0.0);
        restarts.handle_deployed(now);
        assert_eq!(crash(&mut restarts, now + STABLE_AFTER / 2, 0.0), FIRST_BACKOFF);
        restarts.handle_deployed(now);
        assert_eq!(crash(&mut restarts, now + STABLE_AFTER, 0.0), Duration::ZERO);
    }

    #[test]
    fn a_wake_during_a_doomed_attempt_is_not_lost() {
        let (mut restarts, now) = started();
        crash(&mut restarts, now, 0.0);
        assert_eq!(restarts.handle_wake(), None);
        assert_eq!(crash(&mut restarts, now, 0.0), Duration::ZERO);
    }

    #[test]
    fn a_tool_that_is_wanted_again_while_it_stops_starts_only_after_the_old_container_is_gone() {
        let (mut restarts, now) = started();
        assert_eq!(restarts.handle_unwanted(), Some(Action::Stop));
        assert_eq!(restarts.handle_wanted(), None);
        assert_eq!(restarts.handle_ended(now, 0.0), Some(Action::Start));
    }

    #[test]
    fn an_unwanted_tool_stays_stopped() {
        let (mut restarts, now) = started();
        restarts.handle_replace();
        restarts.handle_unwanted();
        assert_eq!(restarts.handle_ended(now, 0.0), None);
        assert_eq!(
            (restarts.handle_wake(), restarts.handle_replace(), restarts.phase()),
            (None, None, Phase::Stopped)
        );
    }
}
