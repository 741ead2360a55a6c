//! When a run's secrets are claimed, fed and handed back, when its work goes out, and how it stops.
//!
//! ```text
//!            work waits           granted            Fed
//!   InVault ────────────► Claimed ───────► Feeding ───────► Fed
//!      ▲                                                     │
//!      └──────────────────────── Inactive ───────────────────┘
//! ```
//!
//! Work follows a feed at once, since the proxy holds it until Fed. Events must be given in the
//! order of their frames: an Inactive that precedes Fed ends an earlier activity, and says nothing
//! about the values that are on their way in.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use purser_wire::payload::Kind;

/// How many jobs one container is given at a time. The rest wait in the daemon.
pub(crate) const MAX_IN_FLIGHT: usize = 256;

/// How long a stop waits for the last checkpoint.
const CHECKPOINT_TIME: Duration = Duration::from_secs(2);

/// An exchange or a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct JobId(pub(super) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Ask the vault for the secrets.
    Claim,
    /// Take that request back.
    Withdraw,
    Send(JobId),
    /// Submit a listing that nobody asked for, since only an Inactive brings values back.
    Nudge,
    /// Nothing but a stop will bring the values back.
    Evict,
    /// Ask for the rotating values one last time.
    Checkpoint,
    /// Open the stop channel.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Custody {
    NoSecrets,
    InVault,
    /// The vault said no. Asking again is for new work only.
    Refused,
    Claimed,
    Out(Loan),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Loan {
    /// The proxy has answered Fed.
    fed: bool,
    recalled: bool,
    /// Work has gone out. Until then a recall does not hold work back, so every turn is of some use.
    used: bool,
    nudged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Starting,
    Open,
    /// No new work is taken, and the rest may finish.
    Draining {
        until: Option<Instant>,
    },
    Checkpointing {
        until: Instant,
    },
    Stopping,
}

/// What is fixed for the life of a run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Temperament {
    pub(crate) kind: Kind,
    /// A stock agent gets one message for each loop, so that every reply has one reader.
    pub(crate) one_at_a_time: bool,
    /// How long a tool may stay active with locks and none of the daemon's work.
    pub(crate) hand_back_within: Duration,
}

pub(super) struct Activity {
    temperament: Temperament,
    phase: Phase,
    custody: Custody,
    /// Some secret is rotating.
    locks: bool,
    active: bool,
    queued: VecDeque<JobId>,
    outstanding: BTreeSet<JobId>,
    hand_back_by: Option<Instant>,
}

impl Activity {
    pub(super) fn new(temperament: Temperament) -> Self {
        Self {
            temperament,
            phase: Phase::Starting,
            custody: Custody::NoSecrets,
            locks: false,
            active: false,
            queued: VecDeque::new(),
            outstanding: BTreeSet::new(),
            hand_back_by: None,
        }
    }

    /// The program takes secrets, and its registration waits for their first values.
    pub(super) fn handle_declared(&mut self, locks: bool) {
        (self.custody, self.locks) = (Custody::InVault, locks);
    }

    /// The id has come and the dependencies are deployed.
    pub(super) fn handle_open(&mut self) {
        if self.phase == Phase::Starting {
            self.phase = Phase::Open;
        }
    }

    /// `false` if the run takes no more work.
    pub(super) fn submit(&mut self, job: JobId) -> bool {
        if self.is_closing() {
            return false;
        }
        if self.custody == Custody::Refused {
            self.custody = Custody::InVault;
        }
        self.queued.push_back(job);
        true
    }

    /// The job's channel has been answered, or it was given up before it went out.
    pub(super) fn handle_done(&mut self, job: JobId) {
        if !self.outstanding.remove(&job) {
            self.queued.retain(|queued| *queued != job);
        }
    }

    pub(super) fn handle_granted(&mut self) {
        self.custody = Custody::Out(Loan::default());
    }

    pub(super) fn handle_refused(&mut self) {
        self.custody = Custody::Refused;
    }

    pub(super) fn handle_fed(&mut self) {
        if let Custody::Out(loan) = &mut self.custody {
            loan.fed = true;
        }
    }

    /// The values are wanted back, or are no longer the right ones. A claim is made anew.
    pub(super) fn handle_recalled(&mut self) {
        match &mut self.custody {
            Custody::Out(loan) => loan.recalled = true,
            Custody::Claimed => self.custody = Custody::InVault,
            Custody::NoSecrets | Custody::InVault | Custody::Refused => {}
        }
    }

    pub(super) fn handle_active(&mut self) {
        self.active = true;
    }

    /// `true` if this Inactive hands the loan back.
    pub(super) fn handle_inactive(&mut self) -> bool {
        self.active = false;
        let hands_back = self.is_fed();
        if hands_back || self.custody == Custody::Refused {
            self.custody = Custody::InVault;
        }
        hands_back
    }

    /// Work may finish until `until`; `None` is without limit. A later call can only shorten that.
    pub(super) fn handle_stop(&mut self, now: Instant, until: Option<Instant>) {
        self.phase = match self.phase {
            Phase::Starting if self.holds_locks() => Phase::Draining { until: Some(now) },
            // There may be no proxy yet to answer a checkpoint.
            Phase::Starting => Phase::Checkpointing { until: now },
            Phase::Open => Phase::Draining { until },
            Phase::Draining { until: earlier } => {
                Phase::Draining { until: earlier.into_iter().chain(until).min() }
            }
            later => later,
        };
    }

    pub(super) fn handle_checkpointed(&mut self, now: Instant) {
        if let Phase::Checkpointing { until } = &mut self.phase {
            *until = now;
        }
    }

    /// The next thing to do. Call it after every event, and at the deadline, until it gives `None`.
    pub(super) fn poll(&mut self, now: Instant) -> Option<Action> {
        match self.phase {
            Phase::Starting => self.poll_custody(true),
            Phase::Draining { until }
                if !self.is_busy() || until.is_some_and(|until| until <= now) =>
            {
                self.phase = Phase::Checkpointing { until: now + CHECKPOINT_TIME };
                Some(Action::Checkpoint)
            }
            Phase::Open | Phase::Draining { .. } => self
                .poll_custody(self.is_busy())
                .or_else(|| self.poll_send())
                .or_else(|| self.poll_hand_back(now)),
            Phase::Checkpointing { until } if until <= now => {
                self.phase = Phase::Stopping;
                Some(Action::Stop)
            }
            Phase::Checkpointing { .. } | Phase::Stopping => None,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Open => self.hand_back_by,
            Phase::Draining { until } => until,
            Phase::Checkpointing { until } => Some(until),
            Phase::Starting | Phase::Stopping => None,
        }
    }

    fn poll_custody(&mut self, is_needed: bool) -> Option<Action> {
        let (custody, action) = match self.custody {
            Custody::InVault if is_needed => (Custody::Claimed, Action::Claim),
            Custody::Claimed if !is_needed => (Custody::InVault, Action::Withdraw),
            _ => return None,
        };
        self.custody = custody;
        Some(action)
    }

    fn poll_send(&mut self) -> Option<Action> {
        let is_full = match self.temperament.one_at_a_time {
            true => self.active || !self.outstanding.is_empty(),
            false => self.outstanding.len() >= MAX_IN_FLIGHT,
        };
        let may_send = match &mut self.custody {
            Custody::NoSecrets => true,
            Custody::Out(loan) if is_full || self.queued.is_empty() => {
                loan.used |= !self.outstanding.is_empty();
                false
            }
            Custody::Out(loan) => !(loan.recalled && loan.used),
            Custody::InVault | Custody::Refused | Custody::Claimed => false,
        };
        let job = self.queued.pop_front_if(|_| may_send && !is_full)?;
        self.outstanding.insert(job);
        Some(Action::Send(job))
    }

    fn poll_hand_back(&mut self, now: Instant) -> Option<Action> {
        let is_tool = self.temperament.kind == Kind::Tool;
        let owes_inactive = is_tool && self.awaits_inactive();
        self.hand_back_by = owes_inactive
            .then(|| self.hand_back_by.unwrap_or(now + self.temperament.hand_back_within));

        let Custody::Out(loan) = &mut self.custody else { return None };
        let is_idle = loan.fed && !self.active && self.outstanding.is_empty();
        let is_wanted = loan.recalled || (is_tool && self.locks);
        if is_idle && is_wanted && is_tool && !loan.nudged && self.phase == Phase::Open {
            (loan.nudged, loan.used) = (true, false);
            return Some(Action::Nudge);
        }
        let must_stop = (is_idle && is_wanted) || self.hand_back_by.is_some_and(|by| by <= now);
        must_stop.then(|| self.handle_stop(now, Some(now))).map(|()| Action::Evict)
    }

    pub(super) fn is_closing(&self) -> bool {
        !matches!(self.phase, Phase::Starting | Phase::Open)
    }

    /// Past the drain, values that went in could not come back.
    pub(super) fn takes_feeds(&self) -> bool {
        !matches!(self.phase, Phase::Checkpointing { .. } | Phase::Stopping)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.active || !self.outstanding.is_empty() || !self.queued.is_empty()
    }

    pub(super) fn is_claiming(&self) -> bool {
        self.custody == Custody::Claimed
    }

    /// Whether what the proxy says about values is about the present loan.
    pub(super) fn is_fed(&self) -> bool {
        matches!(self.custody, Custody::Out(Loan { fed: true, .. }))
    }

    pub(super) fn holds_locks(&self) -> bool {
        self.locks && matches!(self.custody, Custody::Out(_))
    }

    /// Whether the daemon's last job is answered, so that an Inactive with locked values is due.
    pub(super) fn awaits_inactive(&self) -> bool {
        self.locks && self.is_fed() && self.active && self.outstanding.is_empty()
    }

    /// Whether the program may have seen `job`, given every frame that its proxy wrote. A tool's
    /// proxy writes Active before it delivers, and delivers nothing through a shut gate.
    pub(super) fn may_have_run(&self, job: JobId) -> bool {
        let gate_may_be_open = matches!(self.custody, Custody::NoSecrets | Custody::Out(_));
        self.was_sent(job)
            && gate_may_be_open
            && (self.active || self.temperament.kind == Kind::Agent)
    }

    pub(super) fn was_sent(&self, job: JobId) -> bool {
        self.outstanding.contains(&job)
    }
}

#[cfg(test)]
mod tests;
