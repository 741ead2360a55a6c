//! The rules of one run: when its secrets are claimed, fed and handed back, when its work is sent,
//! when an answer may be shown, and how it stops. There is no I/O here.
//!
//! The run:
//!
//! ```text
//!   Starting ──► Open ──► Draining ──► Checkpointing ──► Stopping ──► Ended
//!      └──────────────────────┴──────────────┘                          ▲
//!               (the container or its link can end in any phase) ───────┘
//! ```
//!
//! Its secrets:
//!
//! ```text
//!            work waits           granted         Fed
//!   InVault ────────────► Claimed ───────► Out ───────► Out, fed
//!      ▲                                                   │
//!      └──────────────────────── Inactive ─────────────────┘
//! ```
//!
//! An answer, which **is never shown before the rotation that its work caused is stored**:
//!
//! ```text
//!             a native program's last answer,       Inactive         on disk
//!   Answered ──────────────────────────────► Collecting ──► Storing ────────► shown
//!      │        or an agent's message                          ▲
//!      └───────────────────────────────────────────────────────┘
//!         any other: a stock program's rotations are reported before its answer
//! ```
//!
//! Give it the container's events in the order of their frames. After each event, and at the
//! [`deadline`](Machine::deadline), [`poll`](Machine::poll) until there is no action.

mod events;
mod sleep;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use purser_mcp::raw::Object;
use purser_wire::LOST_LINK_SILENCE;
use purser_wire::payload::agent::Fate;
use purser_wire::payload::run::Exit;
use purser_wire::payload::secret::{
    CollectFailure, Declaration, LAST_CHECKPOINT_TIME, Mode, SETTLE_TIME, Secret, Values,
};
use purser_wire::payload::{Kind, outcome};

pub use self::events::{Action, Event, Outcome, Settings, WorkId, WorkItem, WorkKind, WriteId};
use self::sleep::Sleep;
use crate::base::config::AgentName;
use crate::resources::vault::LeaseEvent;
use crate::run::fault::{Cause, Fault, StopReason};

/// How long work in flight may go on once a container is to be replaced or the daemon to exit.
pub const DRAIN: Duration = Duration::from_secs(5);

/// How long locks outlast a link that ended without a finish. The provider may need one more period
/// of silence to notice the same loss, and gets another to stop the container.
pub const LOST_LINK_GRACE: Duration = LOST_LINK_SILENCE.saturating_mul(2);

/// How many work items one container is given at a time. The rest wait in the daemon.
const MAX_IN_FLIGHT: usize = 256;

/// How long an abandoned call keeps running, if the container holds a rotating value. The program may
/// have spent the old token and not yet saved the new one.
const ABANDONED_TIME: Duration = Duration::from_secs(5);

/// How long a program has to answer a probe.
const PROBE_TIME: Duration = Duration::from_secs(5);

/// Added to `start_timeout`. The proxy has the same timeout and gives a better error, but its clock
/// starts only when it launches the program, which a busy host can delay by seconds.
const START_SLACK: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Starting(Step),
    Open,
    /// No new work is accepted. Accepted work may finish until this time; `None` is without limit.
    Draining(Option<Instant>),
    /// The proxy has until then to end the program and return its values.
    Checkpointing(Instant),
    Stopping,
    /// The locks are kept until then, because the container may still be alive.
    Ended(Option<Instant>),
}

/// What a start is waiting for. The container's steps have a deadline, and the daemon's own have
/// none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Container,
    Registration(Instant),
    Dependencies { has_id: bool },
    FirstValues,
    Id(Instant),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Secrets {
    None,
    InVault,
    /// The vault refused. It is asked again only for new work.
    Refused,
    Claimed,
    Out(Turn),
}

/// The time for which the container holds the values, from the vault's grant until they are handed
/// back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Turn {
    /// The proxy has answered Fed.
    is_fed: bool,
    /// The values were sent in the answer to the registration. No Fed follows: the run's id shows that
    /// they were fed.
    is_first: bool,
    /// Someone else wants the values, or they have changed in the vault.
    is_recalled: bool,
    /// Work has been sent in this turn. Until then a recall holds no work back, so that every turn
    /// makes progress.
    is_used: bool,
    /// A probe has been sent to make the proxy send an Inactive.
    is_probed: bool,
    /// The last checkpoint has returned every value.
    is_returned: bool,
    /// A call was answered after the last checkpoint was asked for, and may have rotated after it.
    has_late_answer: bool,
    /// The collect found that the program has no value to return.
    has_no_value: bool,
}

/// An answer that waits for the values of the next Inactive.
struct Collecting {
    item: WorkId,
    kind: WorkKind,
    answer: Bytes,
    /// Listings are still in flight, so that Inactive is not due yet.
    is_behind_listings: bool,
}

pub struct Machine {
    settings: Settings,
    phase: Phase,
    declared: Declaration,
    secrets: Secrets,
    is_active: bool,
    queued: VecDeque<(WorkId, WorkItem)>,
    sent: BTreeMap<WorkId, WorkItem>,
    collecting: Vec<Collecting>,
    /// Actions that wait until every write-back with a lower id is on disk.
    storing: VecDeque<(WriteId, Action)>,
    unstored: BTreeSet<WriteId>,
    next_write: WriteId,
    /// The agents that the vault has been told are waiting. `None` unless the claim is queued.
    blocked: Option<Vec<AgentName>>,
    timers: Timers,
    sleep: Sleep,
    /// The first reason given for ending the run.
    fault: Option<Fault>,
    actions: VecDeque<Action>,
}

#[derive(Default)]
struct Timers {
    /// When each abandoned work item is cancelled.
    abandoned: VecDeque<(Instant, WorkId)>,
    probe: Option<Instant>,
    /// When a tool that has answered everything must have sent its Inactive.
    inactive: Option<Instant>,
}

impl Machine {
    pub fn new(settings: Settings, now: Instant) -> Self {
        Self {
            settings,
            phase: Phase::Starting(Step::Container),
            declared: Declaration::new(),
            secrets: Secrets::None,
            is_active: false,
            queued: VecDeque::new(),
            sent: BTreeMap::new(),
            collecting: Vec::new(),
            storing: VecDeque::new(),
            unstored: BTreeSet::new(),
            next_write: WriteId(0),
            blocked: None,
            timers: Timers::default(),
            sleep: Sleep::new(now),
            fault: None,
            actions: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, event: Event, now: Instant) {
        match event {
            Event::Stored(write) => self.stored(write),
            Event::Submitted(id, item) => self.submit(id, item),
            _ if matches!(self.phase, Phase::Ended(_)) => {}
            Event::Abandoned(id) => self.abandon(id, now),
            Event::Probe => self.probe(),
            Event::AllowSleep(after) => self.sleep.handle_allowed(now, after),
            Event::Rebound => self.recall(),
            Event::Stop { why, drain } => self.stop(why, drain, now),
            Event::ContainerStarted => {
                self.step(Step::Container, Step::Registration(self.start_by(now)))
            }
            Event::Registered(declared) => self.register(declared),
            Event::Deployed => self.deployed(now),
            Event::StartFailed(why) => self.refuse_start(why, now),
            Event::Running => self.running(),
            Event::Vault(event) => self.vault(event, now),
            Event::ClaimFailed(why) => self.claim_failed(why, now),
            Event::Fed => self.update_turn(|turn| turn.is_fed = true),
            Event::Active => self.active(now),
            Event::Answered(id, answer) => self.answered(id, answer, now),
            Event::Inactive(values) => self.inactive(&values),
            Event::Checkpoint(values) => {
                self.write_back(&values);
                self.once_stored(Action::ConfirmCheckpoint);
            }
            Event::Unsettled if self.takes_write_backs() => self.act(Action::FlagUnsettled),
            // More of a server's reply has come for the frozen program. A probe gives the program a
            // turn in which to save it.
            Event::Unsettled if self.settings.kind == Kind::Tool => self.probe(),
            Event::Unsettled => {}
            Event::LastCheckpoint(values) => self.last_checkpoint(values.as_ref(), now),
            Event::Slept(has_slept) if self.sleep.handle_answer(now, has_slept) => {
                self.act(Action::Slept);
            }
            Event::Slept(_) => {}
            Event::Failed(error) => {
                let has_no_value = CollectFailure::of(&error) == CollectFailure::NoValue;
                self.update_turn(|turn| turn.has_no_value |= has_no_value);
                self.fault.get_or_insert(Fault::reported(error));
            }
            Event::Ended { is_finished, exit } => self.end(is_finished, exit, now),
        }
    }

    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.actions.is_empty() {
            self.expire_timers(now);
            self.advance(now);
        }
        self.actions.pop_front()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let Timers { abandoned, probe, inactive } = &self.timers;
        let of_phase = match self.phase {
            Phase::Starting(Step::Registration(at) | Step::Id(at)) => Some(at),
            Phase::Starting(_) | Phase::Stopping => None,
            Phase::Open if self.is_busy() => *inactive,
            Phase::Open => self.sleep.deadline(),
            Phase::Draining(at) => at,
            Phase::Checkpointing(at) => Some(at),
            Phase::Ended(at) => return at,
        };
        [of_phase, *probe, abandoned.front().map(|(at, _)| *at)].into_iter().flatten().min()
    }

    pub fn declared(&self) -> &Declaration {
        &self.declared
    }

    pub fn is_busy(&self) -> bool {
        self.is_active || !self.sent.is_empty() || !self.queued.is_empty()
    }

    /// The run has ended, its locks are released, and no answer is waiting for the disk.
    pub fn is_over(&self) -> bool {
        self.phase == Phase::Ended(None) && self.storing.is_empty() && self.actions.is_empty()
    }

    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn expire_timers(&mut self, now: Instant) {
        while let Some((_, id)) = self.timers.abandoned.pop_front_if(|(at, _)| *at <= now) {
            self.cancel(id);
        }
        if self.timers.probe.take_if(|at| *at <= now).is_some() && self.secrets != Secrets::Claimed
        {
            self.fail(Cause::Unresponsive, now);
        }
    }

    fn advance(&mut self, now: Instant) {
        match self.phase {
            Phase::Starting(Step::Registration(at) | Step::Id(at)) if at <= now => {
                self.fail(Cause::StartTimeout(self.settings.start_timeout), now);
                self.advance(now);
            }
            Phase::Starting(_) => self.claim_if(true),
            Phase::Draining(until) if until.is_some_and(|at| at <= now) || self.is_drained() => {
                self.phase = Phase::Checkpointing(now + LAST_CHECKPOINT_TIME);
                self.act(Action::LastCheckpoint);
            }
            Phase::Draining(_) => self.send_work(now),
            Phase::Open => {
                self.send_work(now);
                if self.get_values_back(now) {
                    self.advance(now);
                } else if !self.is_busy() && self.sleep.poll(now) {
                    self.act(Action::Sleep);
                }
            }
            Phase::Checkpointing(until) if until <= now => {
                self.phase = Phase::Stopping;
                self.act(Action::Stop);
            }
            Phase::Ended(Some(until)) if until <= now => {
                self.phase = Phase::Ended(None);
                self.release();
            }
            Phase::Checkpointing(_) | Phase::Stopping | Phase::Ended(_) => {}
        }
    }
}

/// The start: the program registers, its tools are deployed, its secrets are fed, and the run's id
/// arrives.
impl Machine {
    fn step(&mut self, from: Step, to: Step) {
        if self.phase == Phase::Starting(from) {
            self.phase = Phase::Starting(to);
        }
    }

    fn start_by(&self, now: Instant) -> Instant {
        now + self.settings.start_timeout + START_SLACK
    }

    fn register(&mut self, declared: Declaration) {
        if let Phase::Starting(Step::Container | Step::Registration(_)) = self.phase {
            (self.phase, self.declared) =
                (Phase::Starting(Step::Dependencies { has_id: false }), declared);
            self.act(Action::Deploy);
        }
    }

    fn deployed(&mut self, now: Instant) {
        match self.phase {
            Phase::Starting(Step::Dependencies { has_id: true }) => self.open(),
            Phase::Starting(Step::Dependencies { .. }) if self.declared.is_empty() => {
                self.phase = Phase::Starting(Step::Id(self.start_by(now)));
                self.act(Action::AnswerRegistration(Ok(Values::new())));
            }
            Phase::Starting(Step::Dependencies { .. }) => {
                (self.phase, self.secrets) = (Phase::Starting(Step::FirstValues), Secrets::InVault);
            }
            _ => {}
        }
    }

    /// The run's id has arrived, so any first values have been fed.
    fn running(&mut self) {
        self.update_turn(|turn| turn.is_fed |= turn.is_first);
        match self.phase {
            Phase::Starting(Step::Id(_)) => self.open(),
            // A program that declares nothing does not register.
            Phase::Starting(Step::Container | Step::Registration(_)) => {
                self.phase = Phase::Starting(Step::Dependencies { has_id: true });
                self.act(Action::Deploy);
            }
            _ => {}
        }
    }

    fn open(&mut self) {
        self.phase = Phase::Open;
        self.act(Action::Opened);
    }

    fn refuse_start(&mut self, why: Fault, now: Instant) {
        self.act(Action::AnswerRegistration(Err(why.clone())));
        self.fail(why, now);
    }
}

/// Claiming, feeding and writing back the secrets.
impl Machine {
    fn rotating(&self) -> impl Iterator<Item = &String> {
        self.declared.iter().filter(|(_, mode)| **mode == Mode::Rotating).map(|(name, _)| name)
    }

    /// The present turn, if it has locked a rotating value.
    fn locks(&self) -> Option<Turn> {
        let Secrets::Out(turn) = self.secrets else { return None };
        self.rotating().next().map(|_| turn)
    }

    /// Whether the values that the proxy reports are of this turn, and not of an earlier one.
    fn takes_write_backs(&self) -> bool {
        self.locks().is_some_and(|turn| turn.is_fed || turn.is_first)
    }

    fn update_turn(&mut self, update: impl FnOnce(&mut Turn)) {
        if let Secrets::Out(turn) = &mut self.secrets {
            update(turn);
        }
    }

    fn claim_if(&mut self, is_needed: bool) {
        match self.secrets {
            Secrets::InVault if is_needed => {
                self.secrets = Secrets::Claimed;
                self.act(Action::Claim);
            }
            Secrets::Claimed if !is_needed => self.release(),
            _ => {}
        }
        if let Some(told) = &mut self.blocked {
            let items = self.queued.iter().map(|(_, item)| item).chain(self.sent.values());
            let blocked: BTreeSet<_> = items.filter_map(|item| item.caller.as_ref()).collect();
            if !blocked.iter().copied().eq(&*told) {
                *told = blocked.into_iter().cloned().collect();
                self.actions.push_back(Action::ReportBlocked(told.clone()));
            }
        }
    }

    fn release(&mut self) {
        if self.secrets != Secrets::None {
            (self.secrets, self.blocked) = (Secrets::InVault, None);
            self.act(Action::Release);
        }
    }

    fn recall(&mut self) {
        self.update_turn(|turn| turn.is_recalled = true);
        if self.secrets == Secrets::Claimed {
            self.release();
        }
    }

    fn vault(&mut self, event: LeaseEvent, now: Instant) {
        match event {
            LeaseEvent::Granted(values) => self.granted(values, now),
            LeaseEvent::Refused(refusal) => self.claim_failed(refusal.into(), now),
            LeaseEvent::Recalled => self.recall(),
            LeaseEvent::Stalled(_) => {}
            LeaseEvent::Waiting(contention) => {
                self.blocked.get_or_insert_default();
                self.act(Action::Waiting(contention));
            }
            LeaseEvent::Cycle(contention) => {
                let culprits =
                    contention.culprits(self.blocked.replace(Vec::new()).unwrap_or_default());
                self.refuse_items(&Cause::Cycle(contention).into(), |item| {
                    item.caller.as_ref().is_some_and(|agent| culprits.contains(agent))
                });
            }
        }
    }

    fn granted(&mut self, values: Values, now: Instant) {
        let is_first = matches!(self.phase, Phase::Starting(_));
        let action = match self.phase {
            Phase::Starting(_) => {
                self.phase = Phase::Starting(Step::Id(self.start_by(now)));
                Action::AnswerRegistration(Ok(values))
            }
            Phase::Open | Phase::Draining(_) => Action::Feed(values),
            // Values that are fed after the last checkpoint could not be returned.
            _ => return self.release(),
        };
        (self.secrets, self.blocked) = (Secrets::Out(Turn { is_first, ..Turn::default() }), None);
        self.act(action);
    }

    fn claim_failed(&mut self, why: Fault, now: Instant) {
        self.release();
        self.secrets = Secrets::Refused;
        match self.phase {
            Phase::Starting(_) => self.refuse_start(why, now),
            _ => self.refuse_items(&why, |_| true),
        }
    }

    /// Sends the rotating values in the JSON object `values` to the vault, and returns whether all of
    /// them were there. Any other member that the container put in the object is not even copied.
    fn write_back(&mut self, values: &Bytes) -> bool {
        if !self.takes_write_backs() {
            return false;
        }
        let given = Object::parse(values).unwrap_or_default();
        let read = |name: &String| Some((name.clone(), given.get::<Secret>(name)?));
        let values: Values = self.rotating().filter_map(read).collect();
        let is_complete = values.len() == self.rotating().count();
        self.unstored.insert(self.next_write);
        self.act(Action::Store(self.next_write, values));
        self.next_write.0 += 1;
        is_complete
    }

    /// Only an Inactive returns values, and only work causes an Inactive. So an idle tool that still
    /// has its values is probed. Returns `true` if it sent a probe, or began to stop the run to get the
    /// values.
    fn get_values_back(&mut self, now: Instant) -> bool {
        let is_tool = self.settings.kind == Kind::Tool;
        let owes_inactive = is_tool && self.awaits_inactive() && self.sent.is_empty();
        let limit = self.settings.timeout + SETTLE_TIME;
        self.timers.inactive = owes_inactive.then(|| self.timers.inactive.unwrap_or(now + limit));

        let Secrets::Out(turn) = self.secrets else { return false };
        let is_idle = turn.is_fed && !self.is_active && self.sent.is_empty();
        let is_due = is_idle && (turn.is_recalled || (is_tool && self.locks().is_some()));
        if is_due && is_tool && !turn.is_probed {
            self.update_turn(|turn| (turn.is_probed, turn.is_used) = (true, false));
            self.probe();
        } else if is_due || self.timers.inactive.is_some_and(|at| at <= now) {
            self.fail(if is_tool { Cause::KeptSecrets } else { StopReason::Recalled.into() }, now);
        } else {
            return false;
        }
        true
    }
}

/// Sending work to the container.
impl Machine {
    fn submit(&mut self, id: WorkId, item: WorkItem) {
        if !matches!(self.phase, Phase::Starting(_) | Phase::Open) {
            return self.act(Action::Finish(id, Outcome::Undelivered));
        }
        if self.secrets == Secrets::Refused {
            self.secrets = Secrets::InVault;
        }
        self.queued.push_back((id, item));
    }

    fn probe(&mut self) {
        let is_queued = self.queued.iter().any(|(id, _)| *id == WorkId::PROBE);
        if !is_queued && !self.sent.contains_key(&WorkId::PROBE) {
            self.submit(WorkId::PROBE, WorkItem { kind: WorkKind::Listing, caller: None });
        }
    }

    /// Sends queued work. It need not wait for Fed, because the proxy holds work back until it has
    /// answered Fed.
    fn send_work(&mut self, now: Instant) {
        self.claim_if(self.is_busy());
        let may_send = match self.secrets {
            Secrets::None => true,
            Secrets::Out(turn) => !(turn.is_recalled && turn.is_used),
            Secrets::InVault | Secrets::Refused | Secrets::Claimed => false,
        };
        // A stock agent gets one message for each loop, so that every reply has one reader.
        let limit = match self.settings {
            Settings { kind: Kind::Agent, is_stock: true, .. } => usize::from(!self.is_active),
            _ => MAX_IN_FLIGHT,
        };
        while let Some((id, item)) =
            self.queued.pop_front_if(|_| may_send && self.sent.len() < limit)
        {
            if id == WorkId::PROBE {
                // With a rotating secret, the program may have to start again before it can answer.
                let has_locks = self.locks().is_some();
                self.timers.probe =
                    Some(now + if has_locks { self.settings.start_timeout } else { PROBE_TIME });
            }
            if item.kind != WorkKind::Listing {
                self.stop_waiting_for_listings();
            }
            self.sent.insert(id, item);
            self.act(Action::Send(id));
        }
        let is_used = !self.sent.is_empty();
        self.update_turn(|turn| turn.is_used |= is_used);
    }

    fn abandon(&mut self, id: WorkId, now: Instant) {
        let has_locks = self.locks().is_some();
        match self.sent.get_mut(&id) {
            Some(item) if has_locks => {
                item.caller = None;
                self.timers.abandoned.push_back((now + ABANDONED_TIME, id));
            }
            _ => self.cancel(id),
        }
    }

    /// Asks the proxy to end a work item that was sent, or takes it out of the queue.
    fn cancel(&mut self, id: WorkId) {
        if let Some(item) = self.sent.get_mut(&id) {
            item.caller = None;
            self.act(Action::Cancel(id));
        } else if let Some(place) = self.queued.iter().position(|(queued, _)| *queued == id) {
            self.queued.remove(place);
            self.act(Action::Finish(id, Outcome::Undelivered));
        }
    }

    /// Fails the chosen work items. They are all waiting for secrets, so none has reached the program.
    fn refuse_items(&mut self, why: &Fault, chooses: impl Fn(&WorkItem) -> bool) {
        let items = self.queued.iter().map(|(id, item)| (id, item)).chain(&self.sent);
        let refused: Vec<_> = items.filter(|(_, item)| chooses(item)).map(|(id, _)| *id).collect();
        for id in refused {
            self.act(Action::Finish(id, Outcome::Refused(why.clone())));
            self.cancel(id);
        }
    }

    fn active(&mut self, now: Instant) {
        self.is_active = true;
        if self.sleep.handle_active(now) {
            self.act(Action::Woke);
        }
    }
}

/// Returning answers. Every outcome of work that was sent passes through [`Self::once_stored`].
impl Machine {
    fn awaits_inactive(&self) -> bool {
        self.is_active && self.takes_write_backs()
    }

    fn answered(&mut self, id: WorkId, answer: Bytes, now: Instant) {
        let Some(WorkItem { kind, .. }) = self.sent.remove(&id) else { return };
        if id == WorkId::PROBE {
            self.timers.probe = None;
        }
        if kind != WorkKind::Listing {
            self.sleep.handle_used(now);
            let is_late = matches!(self.phase, Phase::Checkpointing(_) | Phase::Stopping);
            self.update_turn(|turn| turn.has_late_answer |= is_late);
        }
        let is_behind_listings = !self.sent.is_empty();
        let needs_inactive = match kind {
            WorkKind::Message if Fate::decode(&answer) == Some(Fate::Delivered) => true,
            _ if self.settings.is_stock || !self.awaits_inactive() => false,
            // The proxy collects a native program's values only when all its work is answered. A call's
            // answer does not wait for other calls. It does wait for listings, which its caller cannot
            // know about.
            WorkKind::Call => self.sent.values().all(|item| item.kind == WorkKind::Listing),
            WorkKind::Listing | WorkKind::Message => !is_behind_listings,
        };
        if self.sent.is_empty() {
            self.collecting.iter_mut().for_each(|it| it.is_behind_listings = false);
        }
        if needs_inactive {
            let is_behind_listings = is_behind_listings && kind == WorkKind::Call;
            self.collecting.push(Collecting { item: id, kind, answer, is_behind_listings });
        } else {
            self.once_stored(Action::Finish(id, Outcome::Answered(answer)));
        }
    }

    /// Releases the answers that waited only for listings, because a new call may delay the
    /// Inactive indefinitely.
    fn stop_waiting_for_listings(&mut self) {
        let shown: Vec<_> = self.collecting.extract_if(.., |it| it.is_behind_listings).collect();
        for Collecting { item, answer, .. } in shown {
            self.once_stored(Action::Finish(item, Outcome::Answered(answer)));
        }
    }

    fn inactive(&mut self, values: &Bytes) {
        self.is_active = false;
        self.write_back(values);
        for Collecting { item, answer, .. } in std::mem::take(&mut self.collecting) {
            self.once_stored(Action::Finish(item, Outcome::Answered(answer)));
        }
        // An Inactive that comes before Fed ends an earlier activity, and returns nothing of this turn.
        match self.secrets {
            Secrets::Out(Turn { is_fed: true, .. }) => self.release(),
            Secrets::Refused => self.secrets = Secrets::InVault,
            _ => {}
        }
    }

    /// Emits `action` once every write-back so far is on disk.
    fn once_stored(&mut self, action: Action) {
        match self.unstored.is_empty() {
            true => self.act(action),
            false => self.storing.push_back((self.next_write, action)),
        }
    }

    fn stored(&mut self, write: WriteId) {
        self.unstored.remove(&write);
        let oldest = self.unstored.first().copied().unwrap_or(self.next_write);
        while let Some((_, action)) = self.storing.pop_front_if(|(before, _)| *before <= oldest) {
            self.act(action);
        }
    }
}

/// The end: work may finish, the proxy returns the values, and the container is stopped.
impl Machine {
    fn fail(&mut self, why: impl Into<Fault>, now: Instant) {
        self.fault.get_or_insert(why.into());
        self.drain_until(Some(now), now);
    }

    fn stop(&mut self, why: Fault, mut drain: Option<Duration>, now: Instant) {
        if let Some(reason) = why.stop_reason() {
            // An outright stop overrules a replacement that is still waiting for work to end.
            let is_replacement =
                |it: &mut Fault| it.stop_reason().is_some_and(StopReason::has_successor);
            self.fault.take_if(|fault| !reason.has_successor() && is_replacement(fault));
            if self.locks().is_some() {
                // The work in flight may be refreshing a token, so give it at least `DRAIN`.
                drain = drain.map(|drain| drain.max(DRAIN));
            }
        }
        self.fault.get_or_insert(why);
        self.drain_until(drain.map(|drain| now + drain), now);
    }

    /// Starts the drain. A later call can only move the deadline earlier.
    fn drain_until(&mut self, until: Option<Instant>, now: Instant) {
        self.phase = match self.phase {
            Phase::Starting(_) if self.locks().is_some() => Phase::Draining(Some(now)),
            // There may be no proxy yet to answer a checkpoint.
            Phase::Starting(_) => Phase::Checkpointing(now),
            Phase::Open => Phase::Draining(until),
            Phase::Draining(earlier) => Phase::Draining(earlier.into_iter().chain(until).min()),
            later => later,
        };
    }

    /// Whether the work is done. Listings are not waited for: one may never be answered, and it can
    /// be repeated.
    fn is_drained(&self) -> bool {
        let mut items = self.queued.iter().map(|(_, item)| item).chain(self.sent.values());
        let owes_inactive = self.is_active && self.sent.is_empty();
        items.all(|item| item.kind == WorkKind::Listing) && !owes_inactive
    }

    fn last_checkpoint(&mut self, values: Option<&Bytes>, now: Instant) {
        if values.is_some_and(|values| self.write_back(values)) {
            self.update_turn(|turn| turn.is_returned = true);
        }
        if let Phase::Checkpointing(until) = &mut self.phase {
            *until = now;
        }
    }

    /// Ends the run. `is_finished` means that the provider has confirmed that the container is gone and
    /// that no frame was lost.
    fn end(&mut self, is_finished: bool, exit: Option<Exit>, now: Instant) {
        let locks = self.locks();
        let may_have_lost_rotation = locks
            .is_some_and(|turn| (!turn.is_returned || turn.has_late_answer) && !turn.has_no_value);
        for Collecting { item, kind, answer, .. } in std::mem::take(&mut self.collecting) {
            let is_result = outcome::decode(&answer).is_ok();
            let is_lost = kind == WorkKind::Message || (is_result && may_have_lost_rotation);
            let outcome = if is_lost { Outcome::Lost } else { Outcome::Answered(answer) };
            self.once_stored(Action::Finish(item, outcome));
        }
        // A proxy delivers nothing before a feed, and a tool's proxy sends Active first.
        let was_fed = matches!(self.secrets, Secrets::None | Secrets::Out(_));
        let may_have_run =
            !is_finished || (was_fed && (self.is_active || self.settings.kind == Kind::Agent));
        for id in std::mem::take(&mut self.sent).into_keys() {
            let outcome = if may_have_run { Outcome::Lost } else { Outcome::Undelivered };
            self.once_stored(Action::Finish(id, outcome));
        }
        for (id, _) in std::mem::take(&mut self.queued) {
            self.act(Action::Finish(id, Outcome::Undelivered));
        }
        if locks.is_some_and(|turn| !turn.is_returned) {
            self.act(Action::FlagUnreturned);
        }
        let grace = if locks.is_some() && !is_finished { LOST_LINK_GRACE } else { Duration::ZERO };
        (self.phase, self.is_active) = (Phase::Ended(Some(now + grace)), false);
        self.timers = Timers::default();

        // If the container hit a ceiling, report that in place of any error that followed from it.
        let is_at_ceiling = exit.and_then(Exit::remedy).is_some();
        let explains = |it: &Fault| !is_at_ceiling || it.stop_reason().is_some();
        let fault = self.fault.take().filter(explains);
        self.act(Action::Ended(
            fault.unwrap_or_else(|| exit.map_or(Cause::LinkLost, Cause::Exited).into()),
        ));
    }
}
