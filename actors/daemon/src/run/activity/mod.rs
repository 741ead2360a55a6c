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

#![allow(missing_docs, reason = "public for the simulation alone")]

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use purser_wire::LOST_LINK_SILENCE;
use purser_wire::payload::Kind;

/// How many jobs one container is given at a time. The rest wait in the daemon.
pub(crate) const MAX_IN_FLIGHT: usize = 256;

/// How long a stop waits for the last checkpoint.
const CHECKPOINT_TIME: Duration = Duration::from_secs(2);

/// How much longer, at most, it waits for an agent's reply that is ahead of the answer on the link.
pub(crate) const BACKLOG_TIME: Duration = Duration::from_secs(8);

/// How long locks outlast a link that ended without a finish. A provider may take one silence more
/// to notice the same loss, and has as long again to stop the container.
pub const LOST_LINK_GRACE: Duration = LOST_LINK_SILENCE.saturating_mul(2);

/// An exchange or a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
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

/// Which write-backs must be on disk before an answer is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Save {
    SoFar,
    /// Those too of the Inactive that is now due.
    ThroughInactive,
}

/// What becomes of the locks that a run holds at its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Parting {
    /// The program may have rotated a value that never came back.
    pub is_unheard: bool,
    /// It may have died with such a value, so no result that waits for the Inactive may be shown.
    pub voids_results: bool,
    /// How long the container may still be alive.
    pub grace: Duration,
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
    /// It went out with the registration. Its Fed shows only as the id, which a stop can forestall.
    is_first: bool,
    recalled: bool,
    /// Work has gone out. Until then a recall does not hold work back, so every turn is of some use.
    used: bool,
    nudged: bool,
    /// The last checkpoint has brought every value.
    heard: bool,
    /// Work was answered after that checkpoint was asked for, and may have rotated after it.
    overran: bool,
    /// The collect found that the program has no value to give.
    spoiled: bool,
}

impl Loan {
    /// Whether the values that the proxy reports are these, and not those of an earlier loan.
    fn is_reported_on(&self) -> bool {
        self.fed || self.is_first
    }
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
        /// No backlog moves `until` past this.
        limit: Instant,
    },
    Stopping,
}

/// What is fixed for the life of a run.
#[derive(Clone, Copy, Debug)]
pub struct Temperament {
    pub kind: Kind,
    /// A stock agent gets one message for each loop, so that every reply has one reader.
    pub one_at_a_time: bool,
    /// How long a tool may stay active with locks and none of the daemon's work.
    pub hand_back_within: Duration,
}

pub struct Activity {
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
    pub fn new(temperament: Temperament) -> Self {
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
    pub fn handle_declared(&mut self, locks: bool) {
        (self.custody, self.locks) = (Custody::InVault, locks);
    }

    /// The id has come and the dependencies are deployed.
    pub fn handle_open(&mut self) {
        if self.phase == Phase::Starting {
            self.phase = Phase::Open;
        }
    }

    /// `false` if the run takes no more work.
    pub fn submit(&mut self, job: JobId) -> bool {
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
    pub fn handle_done(&mut self, job: JobId) {
        if !self.outstanding.remove(&job) {
            self.queued.retain(|queued| *queued != job);
        } else if let Custody::Out(loan) = &mut self.custody {
            loan.overran |= matches!(self.phase, Phase::Checkpointing { .. } | Phase::Stopping);
        }
    }

    /// `false` if the values are to be given back unfed: past the drain they could not come back.
    pub fn handle_granted(&mut self) -> bool {
        let takes_feeds = !matches!(self.phase, Phase::Checkpointing { .. } | Phase::Stopping);
        if takes_feeds {
            let is_first = self.phase == Phase::Starting;
            self.custody = Custody::Out(Loan { is_first, ..Loan::default() });
        }
        takes_feeds
    }

    pub fn handle_refused(&mut self) {
        self.custody = Custody::Refused;
    }

    pub fn handle_fed(&mut self) {
        if let Custody::Out(loan) = &mut self.custody {
            loan.fed = true;
        }
    }

    /// The values are wanted back, or are no longer the right ones. A claim is made anew.
    pub fn handle_recalled(&mut self) {
        match &mut self.custody {
            Custody::Out(loan) => loan.recalled = true,
            Custody::Claimed => self.custody = Custody::InVault,
            Custody::NoSecrets | Custody::InVault | Custody::Refused => {}
        }
    }

    pub fn handle_active(&mut self) {
        self.active = true;
    }

    /// `true` if this Inactive hands the loan back.
    pub fn handle_inactive(&mut self) -> bool {
        self.active = false;
        let hands_back = self.is_fed();
        if hands_back || self.custody == Custody::Refused {
            self.custody = Custody::InVault;
        }
        hands_back
    }

    /// Work may finish until `until`; `None` is without limit. A later call can only shorten that.
    pub fn handle_stop(&mut self, now: Instant, until: Option<Instant>) {
        self.phase = match self.phase {
            Phase::Starting if self.holds_locks() => Phase::Draining { until: Some(now) },
            // There may be no proxy yet to answer a checkpoint.
            Phase::Starting => Phase::Checkpointing { until: now, limit: now },
            Phase::Open => Phase::Draining { until },
            Phase::Draining { until: earlier } => {
                Phase::Draining { until: earlier.into_iter().chain(until).min() }
            }
            later => later,
        };
    }

    /// The answer to the last checkpoint has a value for every rotating secret.
    pub fn handle_last_values(&mut self) {
        if let Custody::Out(loan) = &mut self.custody {
            loan.heard = loan.is_reported_on();
        }
    }

    /// The collect has failed for a value that is gone or broken, and not for want of an answer.
    pub fn handle_spoiled(&mut self) {
        if let Custody::Out(loan) = &mut self.custody {
            loan.spoiled = true;
        }
    }

    /// While chunks still arrive, the last checkpoint's answer may be queued behind them.
    pub fn handle_chunk(&mut self, now: Instant) {
        if let Phase::Checkpointing { until, limit } = &mut self.phase {
            *until = (now + CHECKPOINT_TIME).min(*limit);
        }
    }

    pub fn handle_checkpointed(&mut self, now: Instant) {
        if let Phase::Checkpointing { until, .. } = &mut self.phase {
            *until = now;
        }
    }

    /// The next thing to do. Call it after every event, and at the deadline, until it gives `None`.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        match self.phase {
            Phase::Starting => self.poll_custody(true),
            Phase::Draining { until }
                if !self.is_busy() || until.is_some_and(|until| until <= now) =>
            {
                let until = now + CHECKPOINT_TIME;
                self.phase = Phase::Checkpointing { until, limit: until + BACKLOG_TIME };
                Some(Action::Checkpoint)
            }
            Phase::Open | Phase::Draining { .. } => self
                .poll_custody(self.is_busy())
                .or_else(|| self.poll_send())
                .or_else(|| self.poll_hand_back(now)),
            Phase::Checkpointing { until, .. } if until <= now => {
                self.phase = Phase::Stopping;
                Some(Action::Stop)
            }
            Phase::Checkpointing { .. } | Phase::Stopping => None,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Open => self.hand_back_by,
            Phase::Draining { until } => until,
            Phase::Checkpointing { until, .. } => Some(until),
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

    pub fn is_closing(&self) -> bool {
        !matches!(self.phase, Phase::Starting | Phase::Open)
    }

    pub fn is_busy(&self) -> bool {
        self.active || !self.outstanding.is_empty() || !self.queued.is_empty()
    }

    pub fn is_claiming(&self) -> bool {
        self.custody == Custody::Claimed
    }

    /// Whether what the proxy says about rotating values is about the present loan.
    pub fn takes_write_backs(&self) -> bool {
        self.locks && matches!(self.custody, Custody::Out(loan) if loan.is_reported_on())
    }

    /// What an answer that has just come must wait for.
    pub fn save_before_answer(&self) -> Option<Save> {
        let save = if self.awaits_inactive() { Save::ThroughInactive } else { Save::SoFar };
        self.holds_locks().then_some(save)
    }

    /// With a finish the provider vouches that the container is gone and that no frame was lost.
    pub fn parting(&self, is_finished: bool) -> Parting {
        match self.custody {
            Custody::Out(Loan { heard, overran, spoiled, .. }) if self.locks => Parting {
                is_unheard: !heard,
                voids_results: (!heard || overran) && !spoiled,
                grace: if is_finished { Duration::ZERO } else { LOST_LINK_GRACE },
            },
            _ => Parting::default(),
        }
    }

    fn is_fed(&self) -> bool {
        matches!(self.custody, Custody::Out(Loan { fed: true, .. }))
    }

    pub fn holds_locks(&self) -> bool {
        self.locks && matches!(self.custody, Custody::Out(_))
    }

    /// Whether the daemon's last job is answered, so that an Inactive with locked values is due.
    fn awaits_inactive(&self) -> bool {
        self.takes_write_backs() && self.active && self.outstanding.is_empty()
    }

    /// Whether the program may have seen `job`. After a finish, every frame of its proxy is known:
    /// a tool's writes Active before it delivers, and none delivers through a shut gate.
    pub fn may_have_run(&self, job: JobId, is_finished: bool) -> bool {
        let gate_may_be_open = matches!(self.custody, Custody::NoSecrets | Custody::Out(_));
        let may_deliver = gate_may_be_open && (self.active || self.temperament.kind == Kind::Agent);
        self.was_sent(job) && (may_deliver || !is_finished)
    }

    pub fn was_sent(&self, job: JobId) -> bool {
        self.outstanding.contains(&job)
    }
}

#[cfg(test)]
mod tests;
