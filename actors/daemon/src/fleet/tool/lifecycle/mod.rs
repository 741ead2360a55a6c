//! When a tool's container starts and stops, and what a call does meanwhile. It does no I/O.
//!
//! ```text
//!             assigned                 listed its tools
//!   Stopped ───────────► Starting ───────────────────────► Running
//!      ▲                  ▲  ▲ │                            │ │ │
//!      │                  │  │ └─ ended ─► Backoff ◄─ ended ┘ │ │
//!      │            ended │  └─ time is up ───┘               │ │
//!      │ ended            └──────── Replacing ◄─── restart ───┘ │
//!      │                                ▲                       │
//!   Stopping ──────── assigned ─────────┘                       │
//!      ▲                                                        │
//!      └────────────────────────── stop ────────────────────────┘
//! ```
//!
//! A tool that may sleep and has stored lists goes from its first `Starting` to `Dormant`, with no
//! container. Its first call takes it back to `Starting`.
//!
//! A start that lacks a login is not repeated on a timer. The tool is `NeedsLogin` until the vault
//! changes or someone asks for it.
//!
//! A restart or a stop is accepted in every state. The first restart after a failure skips `Backoff`. A
//! new container starts only when the old one is gone, so there are never two.
//!
//! After each `handle_*`, and at [`Lifecycle::deadline`], call [`Lifecycle::poll`] until it
//! returns `None`.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use purser_wire::payload::mcp::{McpError, decode_answer};

use crate::fleet::lifecycle::{Change, End, State};
use crate::run::fault::{Fault, StopReason};
use crate::run::{DRAIN, Outcome};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

/// An install costs minutes of CPU and a download, and seldom succeeds soon after it has failed.
const FIRST_INSTALL_BACKOFF: Duration = Duration::from_secs(2 * 60);
const LONGEST_INSTALL_BACKOFF: Duration = Duration::from_secs(60 * 60);

/// Running for this long resets the back-off.
const STABLE_AFTER: Duration = Duration::from_secs(30);

/// The longest that one tool may delay the merged list of an agent's tools.
pub(super) const LIST_WAIT: Duration = Duration::from_secs(10);

/// How many times one call may be sent. Without a limit, a call that kills each container would never
/// end.
const MAX_SENDS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Stopped,
    Starting {
        /// The vault or the bindings changed during this start, so its failure does not count.
        is_stale: bool,
    },
    Dormant,
    Running {
        since: Instant,
    },
    Backoff {
        until: Instant,
    },
    NeedsLogin,
    Replacing,
    Stopping {
        was_running: bool,
    },
}

/// What the machine's owner must do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Find the image and the stored lists, and ask `handle_prepared` whether to go on. Then launch
    /// a run and report it with `handle_launched`. Report any failure with `handle_ended`.
    Launch,
    /// Give the run the current bindings.
    Rebind,
    /// Let the run's program sleep once it has been unused for this long. `None` keeps it awake.
    AllowSleep(Option<Duration>),
    /// End the run's subscription to this resource.
    Unsubscribe(String),
    /// Stop the run, and report its end with `handle_ended`. Its calls may go on for the duration.
    Stop(StopReason, Duration),
    /// Drop the run or cancel its launch, and log this. The duration is the back-off that follows.
    Ended(End, Fault, Option<Duration>),
    /// Tell those who asked for a stop that the container is gone.
    ConfirmStop,
}

/// What a call does now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Ask again when the machine has changed.
    Wait,
    /// Go to the current run.
    Send,
    /// Fail, because the tool is unavailable.
    Fail,
}

/// What the machine needs to know about one call, or one wait for a start. The default counts as
/// having waited since the tool was created.
#[derive(Clone, Debug, Default)]
pub struct Waiter {
    /// The tool's count of failed starts when the wait began.
    failed_starts: u64,
    sends: usize,
    sent_to: Option<u64>,
    /// The last run that ended without seeing the call.
    missed_by: Option<u64>,
}

impl Waiter {
    /// Whether the call goes on to the next container. It does only if the program provably never
    /// saw it: a call that may have run is never repeated.
    pub fn should_retry(&mut self, outcome: &Outcome) -> bool {
        let is_undelivered = match outcome {
            Outcome::Undelivered => true,
            Outcome::Answered(answer) => {
                decode_answer(answer).is_err_and(|error| error.code == McpError::UNDELIVERED)
            }
            Outcome::Lost | Outcome::Refused(_) => false,
        };
        if is_undelivered {
            self.missed_by = self.sent_to;
        }
        is_undelivered
    }
}

/// The state machine of one tool.
#[derive(Clone)]
pub struct Lifecycle {
    phase: Phase,
    /// The number of the current run, from its launch to its end.
    run: Option<u64>,
    launches: u64,
    restarts: u32,
    failed_starts: u64,
    /// Failures in a row, which set the length of the back-off.
    failures: u32,
    /// Why the last run ended, until the next has listed its tools.
    fault: Option<Fault>,
    /// The tool has listed its tools since its container's config last changed.
    has_listed: bool,
    /// The next start will probably fail too: none has succeeded, or the operator must act.
    is_broken: bool,
    list_deadline: Instant,
    sleep_after: Option<Duration>,
    /// Nothing has needed its program yet.
    is_unused: bool,
    /// How many tasks and sessions keep the program awake.
    holds: usize,
    /// How many clients subscribe to each resource.
    subscribers: HashMap<String, usize>,
    actions: VecDeque<Action>,
}

/// Events.
impl Lifecycle {
    /// A tool that is stopped until it is assigned.
    pub fn new(now: Instant) -> Self {
        Self {
            phase: Phase::Stopped,
            run: None,
            launches: 0,
            restarts: 0,
            failed_starts: 0,
            failures: 0,
            fault: None,
            has_listed: false,
            is_broken: false,
            list_deadline: now + LIST_WAIT,
            sleep_after: None,
            is_unused: true,
            holds: 0,
            subscribers: HashMap::new(),
            actions: VecDeque::new(),
        }
    }

    /// The tool should run, with a config that differs from the last by `change`.
    pub fn handle_assigned(&mut self, now: Instant, change: Change, sleep_after: Option<Duration>) {
        self.sleep_after = sleep_after;
        self.update_sleep();
        match change {
            Change::Container => {
                self.has_listed = false;
                self.handle_restart(now, StopReason::Reconfigured);
            }
            Change::Bindings => {
                self.actions.extend(self.run.map(|_| Action::Rebind));
                self.handle_secrets_changed(now);
            }
            Change::Other => {}
        }
        match self.phase {
            Phase::Stopped => self.start_afresh(),
            Phase::Dormant if sleep_after.is_none() => self.handle_wanted(now),
            Phase::Stopping { .. } => (self.phase, self.is_unused) = (Phase::Replacing, false),
            _ => {}
        }
    }

    /// The container should be replaced. A tool that was told to stop stays stopped.
    pub fn handle_restart(&mut self, now: Instant, reason: StopReason) {
        self.clear_fault(now);
        self.is_unused = false;
        match self.phase {
            Phase::Backoff { .. } | Phase::NeedsLogin | Phase::Dormant => self.start_afresh(),
            Phase::Starting { .. } | Phase::Running { .. } => {
                self.stop(Phase::Replacing, reason, DRAIN);
            }
            Phase::Stopped | Phase::Replacing | Phase::Stopping { .. } => {}
        }
    }

    /// The tool should not run until it is assigned again.
    pub fn handle_stop(&mut self, reason: StopReason, drain: Duration) {
        if let Phase::Stopped | Phase::Backoff { .. } | Phase::NeedsLogin | Phase::Dormant =
            self.phase
        {
            (self.phase, self.fault) = (Phase::Stopped, Some(reason.into()));
            self.actions.push_back(Action::ConfirmStop);
        } else {
            self.stop(Phase::Stopping { was_running: self.is_running() }, reason, drain);
        }
    }

    /// The vault or the bindings changed, so a start that has been failing may now succeed.
    pub fn handle_secrets_changed(&mut self, now: Instant) {
        if let Phase::Starting { is_stale } = &mut self.phase {
            *is_stale = true;
            self.clear_fault(now);
        }
        self.handle_authorized();
        // An install has no secrets.
        if !self.fault.as_ref().is_some_and(|fault| fault.cause.is_failed_install()) {
            self.end_backoff(now);
        }
    }

    /// The tool's login was replaced or removed, so its lists are no longer valid.
    pub fn handle_login_changed(&mut self, now: Instant) {
        self.has_listed = false;
        self.handle_restart(now, StopReason::LoginChanged);
    }

    /// The server has refused a call for lack of a login. The container stays, since the server may
    /// accept other calls.
    pub fn handle_unauthorized(&mut self, fault: Fault) {
        if matches!(self.phase, Phase::Starting { .. } | Phase::Running { .. })
            && self.run.is_some()
        {
            self.fault = Some(fault);
        }
    }

    /// The server has accepted a call.
    pub fn handle_authorized(&mut self) {
        if self.is_running() {
            self.fault = None;
        }
    }

    /// An agent's start depends on this tool, which therefore starts now. If it started later, it
    /// could need a rotating value that the agent holds.
    pub fn handle_needed(&mut self, now: Instant) {
        self.handle_wanted(now);
        self.end_backoff(now);
    }

    fn end_backoff(&mut self, now: Instant) {
        if let Phase::Backoff { .. } | Phase::NeedsLogin = self.phase {
            self.clear_fault(now);
            self.start();
        }
    }

    /// Its program is needed, so stored lists are no longer a reason to put off its start.
    pub fn handle_wanted(&mut self, now: Instant) {
        self.is_unused = false;
        if self.phase == Phase::Dormant {
            self.clear_fault(now);
            self.start_afresh();
        }
    }

    /// A launch has found the image. Returns `false` if the container is not to be started yet.
    pub fn handle_prepared(&mut self, has_stored_lists: bool) -> bool {
        let can_wait = has_stored_lists && self.is_unused && self.sleep_after.is_some();
        if can_wait {
            (self.phase, self.is_broken, self.fault) = (Phase::Dormant, false, None);
        }
        !can_wait
    }

    /// Its program has fallen asleep. If nothing has needed the program yet, it has no state to keep,
    /// so the container is stopped and `true` is returned. The next launch may then be put off.
    pub fn handle_slept(&mut self) -> bool {
        let can_stop = self.is_unused && matches!(self.phase, Phase::Running { .. });
        if can_stop {
            self.stop(Phase::Replacing, StopReason::Idle, DRAIN);
        }
        can_stop
    }

    /// The run has been launched. Calls may be queued behind its first listing.
    pub fn handle_launched(&mut self) {
        self.launches += 1;
        self.run = Some(self.launches);
        if self.phase == (Phase::Starting { is_stale: true }) {
            self.actions.push_back(Action::Rebind);
        }
    }

    /// The run has listed its tools. Returns `false` if it is already being stopped.
    pub fn handle_listed(&mut self, now: Instant) -> bool {
        let Phase::Starting { .. } = self.phase else { return false };
        self.phase = Phase::Running { since: now };
        (self.has_listed, self.is_broken) = (true, false);
        // Keep a login fault, since a call can be refused before the other lists have come.
        self.fault.take_if(|fault| !fault.needs_login());
        self.update_sleep();
        true
    }

    /// The run has ended, or its launch has failed. `jitter` is a random number from 0 to 1.
    pub fn handle_ended(&mut self, now: Instant, fault: Fault, jitter: f64) {
        let (end, fault) = match self.phase {
            Phase::Stopped | Phase::Backoff { .. } | Phase::NeedsLogin | Phase::Dormant => return,
            Phase::Replacing | Phase::Stopping { .. } => return self.stopped(fault),
            Phase::Running { since } => {
                if now - since >= STABLE_AFTER {
                    self.failures = 0;
                }
                (End::Crashed, fault)
            }
            Phase::Starting { .. } => {
                let fault = fault.at_start();
                let is_repeat = self.fault.as_ref().is_some_and(|last| last.cause == fault.cause);
                (if is_repeat { End::FailedStartAgain } else { End::FailedStart }, fault)
            }
        };
        let mut backoff = None;
        let is_install = fault.cause.is_failed_install();
        let counts = is_install || self.phase != (Phase::Starting { is_stale: true });
        let needs_login = counts && fault.needs_login();
        if counts {
            if end != End::Crashed {
                self.failed_starts += 1;
                self.is_broken = !self.has_listed || fault.cause.needs_operator();
            }
            self.failures = self.failures.saturating_add(1);
            self.fault = Some(fault.clone());
            backoff = backoff_after(self.failures, is_install, jitter);
        }
        self.run = None;
        self.restarts += u32::from(!needs_login);
        self.actions.push_back(Action::Ended(end, fault, backoff));
        match backoff {
            _ if needs_login => self.phase = Phase::NeedsLogin,
            Some(backoff) => self.phase = Phase::Backoff { until: now + backoff },
            None => self.start(),
        }
    }

    /// One more client subscribes to this resource.
    pub fn handle_subscribed(&mut self, uri: String) {
        *self.subscribers.entry(uri).or_default() += 1;
        self.update_sleep();
    }

    /// One client no longer subscribes to this resource.
    pub fn handle_unsubscribed(&mut self, uri: String) {
        let Some(count) = self.subscribers.get_mut(&uri) else { return };
        *count -= 1;
        if *count == 0 {
            self.subscribers.remove(&uri);
            self.update_sleep();
            self.actions.extend(self.run.map(|_| Action::Unsubscribe(uri)));
        }
    }

    /// Keeps the program awake until [`Self::handle_released`], because something needs the state in
    /// its memory.
    pub fn handle_held(&mut self) {
        self.holds += 1;
        self.update_sleep();
    }

    pub fn handle_released(&mut self) {
        self.holds -= 1;
        self.update_sleep();
    }

    /// The next thing to do.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.start();
        }
        self.actions.pop_front()
    }

    /// When to poll again if no event comes first.
    pub fn deadline(&self) -> Option<Instant> {
        if let Phase::Backoff { until } = self.phase { Some(until) } else { None }
    }

    fn start(&mut self) {
        self.phase = Phase::Starting { is_stale: false };
        self.actions.push_back(Action::Launch);
    }

    fn start_afresh(&mut self) {
        self.failures = 0;
        self.start();
    }

    fn stop(&mut self, next: Phase, reason: StopReason, drain: Duration) {
        self.phase = next;
        match self.run {
            Some(_) => self.actions.push_back(Action::Stop(reason, drain)),
            None => self.stopped(reason.into()),
        }
    }

    fn stopped(&mut self, fault: Fault) {
        self.run = None;
        self.actions.push_back(Action::Ended(End::Stopped, fault.clone(), None));
        self.actions.push_back(Action::ConfirmStop);
        if self.phase == Phase::Replacing {
            self.restarts += u32::from(!self.is_unused);
            self.start_afresh();
        } else {
            (self.phase, self.fault) = (Phase::Stopped, Some(fault));
        }
    }

    /// Makes calls and lists wait for the next start, however the earlier ones ended.
    fn clear_fault(&mut self, now: Instant) {
        (self.is_broken, self.fault, self.list_deadline) = (false, None, now + LIST_WAIT);
    }

    /// A program with subscribers stays awake, so that it can send them updates.
    fn update_sleep(&mut self) {
        let after = self.sleep_after.filter(|_| self.subscribers.is_empty() && self.holds == 0);
        self.actions.extend(self.is_running().then_some(Action::AllowSleep(after)));
    }
}

/// Queries. Callers run these on the published machine, without a message to the actor.
impl Lifecycle {
    /// The state to show, given whether the run's program is asleep.
    pub fn state(&self, is_asleep: bool) -> State {
        match self.phase {
            _ if self.needs_login() => State::NeedsLogin,
            _ if self.is_running() && is_asleep => State::Sleeping,
            _ if self.is_running() => State::Running,
            Phase::Dormant => State::Sleeping,
            Phase::Backoff { .. } => State::Backoff,
            Phase::Stopped => State::Stopped,
            _ => State::Starting,
        }
    }

    /// Whether it has a run that has listed its tools, and that is not being replaced.
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running { .. } | Phase::Stopping { was_running: true })
    }

    /// Whether its start, or the latest call, lacked a login.
    pub fn needs_login(&self) -> bool {
        self.fault.as_ref().is_some_and(Fault::needs_login)
    }

    /// Whether it has no container, and will start none until it is assigned.
    pub fn is_stopped(&self) -> bool {
        self.phase == Phase::Stopped
    }

    /// Whether a call must be reported with [`Self::handle_wanted`] before it is routed.
    pub fn is_unused(&self) -> bool {
        self.is_unused
    }

    /// How many of its containers have been, or are about to be, replaced.
    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    /// Why it is down.
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Whether its starts have all failed so far.
    pub fn has_never_started(&self) -> bool {
        self.is_broken && !self.has_listed
    }

    /// For a call or a wait that begins now.
    pub fn waiter(&self) -> Waiter {
        Waiter { failed_starts: self.failed_starts, ..Waiter::default() }
    }

    /// A call waits through restarts, unless the tool is stopped or broken.
    pub fn route(&self, call: &mut Waiter) -> Route {
        let is_down = matches!(self.phase, Phase::Backoff { .. } | Phase::NeedsLogin);
        let has_failed = is_down || self.failed_starts > call.failed_starts;
        if self.is_stopped() || (self.is_broken && has_failed) || call.sends == MAX_SENDS {
            Route::Fail
        } else if self.run.is_none() || self.run == call.missed_by {
            Route::Wait
        } else {
            (call.sends, call.sent_to) = (call.sends + 1, self.run);
            Route::Send
        }
    }

    /// The result of the start that `waiter` waits for, once there is one.
    pub fn start_result(&self, waiter: &Waiter) -> Option<Result<(), Fault>> {
        if self.is_running() || self.phase == Phase::Dormant {
            return Some(Ok(()));
        }
        let fault = || Err(self.fault.clone().unwrap_or_else(|| StopReason::Removed.into()));
        self.has_failed_since(waiter).then(fault)
    }

    fn has_failed_since(&self, waiter: &Waiter) -> bool {
        self.is_stopped() || self.failed_starts > waiter.failed_starts
    }

    /// Whether a call that must be checked against the list of tools waits for that list.
    pub fn call_awaits_list(&self, call: &Waiter) -> bool {
        !self.has_listed && !self.is_broken && !self.has_failed_since(call)
    }

    /// Until when a list request waits for the tool's first listing. `None` if it does not wait.
    pub fn list_deadline(&self) -> Option<Instant> {
        let is_coming = !self.has_listed && self.fault.is_none() && self.phase != Phase::Dormant;
        is_coming.then_some(self.list_deadline)
    }
}

/// The back-off after this many failures in a row. It doubles up to a limit, and jitter takes off up to
/// a quarter. After the first failure there is none, unless an install failed.
fn backoff_after(failures: u32, is_install: bool, jitter: f64) -> Option<Duration> {
    let (first, longest, doublings) = match is_install {
        true => (FIRST_INSTALL_BACKOFF, LONGEST_INSTALL_BACKOFF, failures.checked_sub(1)?),
        false => (FIRST_BACKOFF, LONGEST_BACKOFF, failures.checked_sub(2)?),
    };
    let doubled = first.saturating_mul(2u32.saturating_pow(doublings));
    Some(doubled.min(longest).mul_f64(1.0 - jitter / 4.0))
}

#[cfg(test)]
mod tests;
