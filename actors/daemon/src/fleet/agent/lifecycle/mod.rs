//! When an agent's run starts and stops. It does no I/O.
//!
//! ```text
//!              a use               launched          stop, idle
//!   Stopped ──────────► Launching ──────────► Up ───────────────► Stopping
//!    ▲   │                  │                  │                     │
//!    │   │ a use            │ stop, failed     │ ended               │ ended
//!    │   ▼                  ▼                  │                     │
//!    │ Outside ─ stop, ─► Clearing ◄───────────┴─────────────────────┘
//!    │           idle       │
//!    └──────────────────────┘ its transient tools have stopped
//! ```
//!
//! A use is a message, or a client's request for a tool that exists only during a run. One that
//! arrives in `Stopping` or `Clearing` waits for the next run. An outside agent has no container,
//! so its run consists of its transient tools.
//!
//! After each `handle_*`, and at [`Lifecycle::deadline`], call [`Lifecycle::poll`] until it
//! returns `None`.

use std::collections::VecDeque;
use std::mem::{replace, take};
use std::time::{Duration, Instant};

use crate::fleet::lifecycle::{Change, End, State};
use crate::run::fault::{Fault, StopReason};

/// How many runs one message is sent to, if each ends before it has seen the message.
const MAX_RUNS_TRIED: usize = 8;

#[derive(Clone, Debug, PartialEq)]
enum Phase {
    Stopped,
    Launching,
    Up,
    Outside,
    Stopping,
    Clearing(Fault),
}

/// What the machine needs from the agent's config.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The agent has no image.
    pub is_outside: bool,
    /// The run stops once it has been unused for this long.
    pub idle: Option<Duration>,
}

/// What the machine's owner must do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Launch a run. Report it with `handle_launched`, or the failure with `handle_ended`.
    Launch,
    /// Start an outside agent's transient tools.
    StartTools,
    /// Give every waiting use the current run, or this error.
    AnswerUses(Result<(), Fault>),
    /// Give the run and its transient tools the current bindings.
    Rebind,
    /// Stop the run, and report its end with `handle_ended`. Its work may go on for the duration, or
    /// without limit if that is `None`.
    Stop(StopReason, Option<Duration>),
    /// Cancel the launch if there is one, and log this.
    Ended(End, Fault),
    /// Stop the transient tools, and report that with `handle_tools_stopped`.
    StopTools,
    /// Tell those who asked for a stop that the run and its transient tools are gone.
    ConfirmStop,
}

/// The state machine of one agent.
#[derive(Clone)]
pub struct Lifecycle {
    settings: Settings,
    phase: Phase,
    /// The state to show. It does not change while a run is being stopped.
    state: State,
    /// Why the last run ended, until the next begins.
    fault: Option<Fault>,
    /// Set once no run may start again, with the reason.
    closed: Option<StopReason>,
    uses: usize,
    is_run_awaited: bool,
    is_stop_awaited: bool,
    /// The run has work. A message goes on after its sender has left, so this can outlast the uses.
    is_busy: bool,
    /// The latest of the run's start, the end of a use, and the end of its work.
    idle_since: Instant,
    actions: VecDeque<Action>,
}

impl Lifecycle {
    /// An agent that is stopped until it is used.
    pub fn new(now: Instant, settings: Settings) -> Self {
        Self {
            settings,
            phase: Phase::Stopped,
            state: State::Stopped,
            fault: None,
            closed: None,
            uses: 0,
            is_run_awaited: false,
            is_stop_awaited: false,
            is_busy: false,
            idle_since: now,
            actions: VecDeque::new(),
        }
    }

    /// A use begins, and waits for [`Action::AnswerUses`].
    pub fn handle_use(&mut self) {
        self.uses += 1;
        self.is_run_awaited = true;
    }

    /// A use is over. This follows every `handle_use`, whether or not that was answered.
    pub fn handle_use_ended(&mut self, now: Instant) {
        self.uses -= 1;
        self.idle_since = now;
    }

    /// The config was reloaded. A run that no longer matches it stops when its work is done.
    pub fn handle_reload(&mut self, change: Change, settings: Settings) {
        self.settings = settings;
        match (change, self.state) {
            // A start in progress would give its tools the old bindings.
            (Change::Container, _) | (Change::Bindings, State::Starting) => {
                self.stop(StopReason::Reconfigured, None);
            }
            (Change::Bindings, _) => {
                let has_run = matches!(self.phase, Phase::Up | Phase::Outside | Phase::Stopping);
                self.actions.extend(has_run.then_some(Action::Rebind));
            }
            (Change::Other, _) => {}
        }
    }

    /// The run should stop. After `Removed` or `Shutdown`, none starts again.
    pub fn handle_stop(&mut self, reason: StopReason, drain: Duration) {
        if let StopReason::Removed | StopReason::Shutdown = reason {
            self.closed.get_or_insert(reason);
        }
        self.is_stop_awaited = true;
        self.stop(reason, Some(drain));
    }

    /// The run has been launched. Messages may be queued while it starts.
    pub fn handle_launched(&mut self, now: Instant) {
        (self.phase, self.idle_since) = (Phase::Up, now);
    }

    /// The run has its id, and takes work. Returns `false` if the agent was not starting.
    pub fn handle_opened(&mut self, now: Instant) -> bool {
        let was_starting = self.state == State::Starting;
        if was_starting {
            (self.state, self.idle_since) = (State::Running, now);
        }
        was_starting
    }

    /// Whether the run has work. Repeats are harmless.
    pub fn handle_busy(&mut self, now: Instant, is_busy: bool) {
        if replace(&mut self.is_busy, is_busy) {
            self.idle_since = now;
        }
    }

    /// The run has ended, or its launch has failed. Repeats are harmless.
    pub fn handle_ended(&mut self, fault: Fault) {
        match self.phase {
            Phase::Launching => {
                self.answer_uses(Err(fault.clone()));
                self.clear(fault);
            }
            Phase::Up | Phase::Stopping => self.clear(fault),
            Phase::Stopped | Phase::Outside | Phase::Clearing(_) => {}
        }
    }

    /// The transient tools are gone.
    pub fn handle_tools_stopped(&mut self) {
        if let Phase::Clearing(fault) = &self.phase {
            self.fault = Some(fault.clone());
            (self.phase, self.state, self.is_busy) = (Phase::Stopped, State::Stopped, false);
        }
    }

    /// The next thing to do.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if let Some(reason) = self.closed {
            self.answer_uses(Err(reason.into()));
        }
        if self.phase == Phase::Stopped {
            self.actions.extend(take(&mut self.is_stop_awaited).then_some(Action::ConfirmStop));
            if self.is_run_awaited {
                self.start(now);
            }
        }
        if self.takes_uses() {
            self.answer_uses(Ok(()));
        }
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.stop(StopReason::Idle, None);
        }
        self.actions.pop_front()
    }

    /// When to poll again if no event comes first.
    pub fn deadline(&self) -> Option<Instant> {
        let is_idle = self.takes_uses() && self.uses == 0 && !self.is_busy;
        self.idle_since.checked_add(self.settings.idle.filter(|_| is_idle)?)
    }

    /// The state to show.
    pub fn state(&self) -> State {
        self.state
    }

    /// Why the last run ended, until the next begins.
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    fn takes_uses(&self) -> bool {
        matches!(self.phase, Phase::Up | Phase::Outside)
    }

    fn answer_uses(&mut self, answer: Result<(), Fault>) {
        self.actions.extend(take(&mut self.is_run_awaited).then_some(Action::AnswerUses(answer)));
    }

    fn start(&mut self, now: Instant) {
        (self.fault, self.idle_since) = (None, now);
        if self.settings.is_outside {
            (self.phase, self.state) = (Phase::Outside, State::Running);
            self.actions.push_back(Action::StartTools);
        } else {
            (self.phase, self.state) = (Phase::Launching, State::Starting);
            self.actions.push_back(Action::Launch);
        }
    }

    fn stop(&mut self, reason: StopReason, drain: Option<Duration>) {
        if !reason.has_successor() {
            self.answer_uses(Err(reason.into()));
        }
        match self.phase {
            Phase::Up | Phase::Stopping => {
                self.phase = Phase::Stopping;
                self.actions.push_back(Action::Stop(reason, drain));
            }
            Phase::Launching | Phase::Outside => self.clear(reason.into()),
            Phase::Stopped | Phase::Clearing(_) => {}
        }
    }

    fn clear(&mut self, fault: Fault) {
        let (end, fault) = match (fault.stop_reason(), self.state) {
            (Some(_), _) => (End::Stopped, fault),
            (None, State::Starting) => (End::FailedStart, fault.at_start()),
            (None, _) => (End::Crashed, fault),
        };
        self.actions.extend([Action::Ended(end, fault.clone()), Action::StopTools]);
        self.phase = Phase::Clearing(fault);
    }
}

/// What becomes of a message when its run ends without having seen it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redelivery {
    /// The message goes to the next run.
    Retry,
    /// The message fails, because the run did not start.
    NotStarted,
    /// The message fails, because the agent was told to stop or too many runs have ended.
    GiveUp,
}

impl Redelivery {
    /// `runs_tried` includes the run that ended with `fault`.
    pub fn after(fault: &Fault, had_opened: bool, runs_tried: usize) -> Self {
        match fault.stop_reason() {
            None if !had_opened => Self::NotStarted,
            Some(reason) if !reason.has_successor() => Self::GiveUp,
            _ if runs_tried >= MAX_RUNS_TRIED => Self::GiveUp,
            _ => Self::Retry,
        }
    }
}

#[cfg(test)]
mod tests;
