//! The rules of a begin scope: when work reaches the program, when Active and Inactive are sent,
//! and in which order an agent gets its messages.
//!
//! ```text
//!        work arrives            all work is answered             collect, send Inactive
//!   Idle ────────────► Active ─────────────────────────► Ending ─────────────────────────► Idle
//!                        ▲ │                               ▲
//!          a call arrives │ └────────► Settling ───────────┘
//!                        └──────────────┘    (a stock program with a rotating secret only)
//! ```
//!
//! Settling waits for a token refresh that the program has started by itself: see [`traffic`]. From
//! a last checkpoint on, the machine is Stopping, and starts nothing new.
//!
//! Only one feed, collect or checkpoint runs at a time (a *turn*), and no work is delivered during
//! one. So an Inactive returns the values of exactly the feeds that were answered before it.
//!
//! Report what happened through a method, then [`poll`](Machine::poll) until it has no action.

#[cfg(test)]
mod tests;
pub mod traffic;

use std::collections::{HashSet, VecDeque};
use std::hash::Hash;

use purser_wire::payload::Kind;
use purser_wire::payload::secret::{Declaration, Mode};

/// How work reaches the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// A tool: any number of exchanges at once.
    Exchanges,
    /// A stock agent: a loop for each message.
    SingleMessages,
    /// A native agent: a loop takes all waiting messages, and is offered those that arrive later.
    Messages,
}

impl Work {
    pub fn of(kind: Kind, is_stock: bool) -> Self {
        match kind {
            Kind::Tool => Self::Exchanges,
            Kind::Agent if is_stock => Self::SingleMessages,
            Kind::Agent => Self::Messages,
        }
    }
}

/// Which kinds of secret the program declared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    NoSecrets,
    OnlyFixed,
    /// A native program, which is asked for its values.
    Rotating,
    /// A stock program, which is frozen while its files are read.
    RotatingFiles,
}

impl Takes {
    pub fn of(declaration: &Declaration, is_stock: bool) -> Self {
        match declaration.values().any(|mode| *mode == Mode::Rotating) {
            true if is_stock => Self::RotatingFiles,
            true => Self::Rotating,
            false if declaration.is_empty() => Self::NoSecrets,
            false => Self::OnlyFixed,
        }
    }

    fn rotates(self) -> bool {
        matches!(self, Self::Rotating | Self::RotatingFiles)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action<Id> {
    Active,
    /// Inactive, with nothing to hand back.
    Inactive,
    /// Wait for the program's own traffic, freeze it, and report [`Machine::settled`].
    Settle,
    /// Stop waiting for the program to settle, and let it run.
    Resume,
    /// Collect, send Inactive or the error, and report [`Machine::collected`].
    Collect,
    /// Give the program these values, answer, and report [`Machine::fed`].
    Feed(Id),
    /// Answer this last checkpoint, and report [`Machine::checkpointed`].
    Checkpoint(Id),
    /// Deliver this exchange, and report [`Machine::answered`].
    Deliver(Id),
    /// Start a loop. Report [`Machine::loop_started`] if it does, then each message as answered.
    Run(Vec<Id>),
    /// Offer this message to the loop, and report it as answered or [`Machine::missed`].
    Offer(Id),
    /// Answer that the program ended before it got this.
    Reject(Id),
    /// End the scope. Only rejections follow.
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Idle,
    /// An agent's program has been asked for a loop.
    Starting,
    Active,
    Settling,
    /// The work is done, and Inactive is due.
    Ending,
    /// The collect failed.
    Failed,
    Stopping,
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Turn<Id> {
    Feed(Id),
    Checkpoint(Id),
    Collect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Loop {
    Over,
    TakesOffers,
    TakesNoMore,
}

pub struct Machine<Id> {
    work: Work,
    takes: Takes,
    phase: Phase,
    /// A feed has been accepted since the last Inactive.
    fed: bool,
    turn: Option<Turn<Id>>,
    next_turns: VecDeque<Turn<Id>>,
    /// Exchanges or messages that the program has not been given.
    held: VecDeque<Id>,
    /// Exchanges or messages that the program has been given, and that have no answer yet.
    given: HashSet<Id>,
    running: Loop,
    /// The program is being put to sleep. No turn is taken meanwhile.
    falling_asleep: bool,
    program_ended: bool,
}

impl<Id: Copy + Eq + Hash> Machine<Id> {
    pub fn new(work: Work, takes: Takes) -> Self {
        Self {
            work,
            takes,
            phase: Phase::Idle,
            fed: false,
            turn: None,
            next_turns: VecDeque::new(),
            held: VecDeque::new(),
            given: HashSet::new(),
            running: Loop::Over,
            falling_asleep: false,
            program_ended: false,
        }
    }

    /// An exchange or a message has come.
    pub fn arrived(&mut self, id: Id) {
        self.held.push_back(id);
    }

    /// Removes an exchange or a message that the program has not been given. `false` if there is
    /// none.
    pub fn withdraw(&mut self, id: Id) -> bool {
        let place = self.held.iter().position(|held| *held == id);
        place.and_then(|place| self.held.remove(place)).is_some()
    }

    /// What the program was given has been answered or cancelled.
    pub fn answered(&mut self, id: Id) {
        self.given.remove(&id);
    }

    /// The loop did not take the offered message. That message goes first in the next loop.
    pub fn missed(&mut self, id: Id) {
        self.given.remove(&id);
        self.held.push_front(id);
        if self.running == Loop::TakesOffers {
            self.running = Loop::TakesNoMore;
        }
    }

    pub fn loop_started(&mut self) {
        self.running =
            if self.work == Work::Messages { Loop::TakesOffers } else { Loop::TakesNoMore };
    }

    pub fn loop_ended(&mut self) {
        self.running = Loop::Over;
    }

    pub fn feed_arrived(&mut self, id: Id) {
        self.next_turns.push_back(Turn::Feed(id));
    }

    pub fn fed(&mut self, accepted: bool) {
        self.turn = None;
        self.fed |= accepted;
    }

    pub fn checkpoint_arrived(&mut self, id: Id) {
        self.next_turns.push_back(Turn::Checkpoint(id));
    }

    pub fn checkpointed(&mut self) {
        self.turn = None;
    }

    /// Returns `false` if an [`Action::Resume`] has already ended the wait.
    pub fn settled(&mut self) -> bool {
        let is_awaited = self.phase == Phase::Settling;
        if is_awaited {
            self.phase = Phase::Ending;
        }
        is_awaited
    }

    pub fn collected(&mut self, complete: bool) {
        self.turn = None;
        self.fed = false;
        self.phase = if complete { Phase::Idle } else { Phase::Failed };
    }

    /// Whether the program may be put to sleep now. If so, do that and report [`Self::slept`].
    pub fn begin_sleep(&mut self) -> bool {
        let is_idle = self.phase == Phase::Idle && self.turn.is_none() && !self.falling_asleep;
        let may_sleep = is_idle && !self.holds_rotating_values();
        self.falling_asleep |= may_sleep;
        may_sleep
    }

    pub fn slept(&mut self) {
        self.falling_asleep = false;
    }

    pub fn program_ended(&mut self) {
        self.program_ended = true;
    }

    pub fn loop_runs(&self) -> bool {
        self.running != Loop::Over
    }

    /// Whether a change to a rotating value may be reported now.
    pub fn holds_rotating_values(&self) -> bool {
        self.takes.rotates() && self.fed && !matches!(self.turn, Some(Turn::Feed(_)))
    }

    pub fn poll(&mut self) -> Option<Action<Id>> {
        if (self.program_ended || matches!(self.phase, Phase::Failed | Phase::Finished))
            && let Some(id) = self.held.pop_front()
        {
            return Some(Action::Reject(id));
        }
        if self.phase == Phase::Finished {
            return None;
        }
        let in_flight = match self.work {
            Work::Exchanges => !self.held.is_empty() || !self.given.is_empty(),
            Work::SingleMessages | Work::Messages => self.loop_runs(),
        };
        match self.phase {
            Phase::Idle | Phase::Starting if in_flight => {
                self.phase = Phase::Active;
                return Some(Action::Active);
            }
            Phase::Starting if self.given.is_empty() => self.phase = Phase::Idle,
            Phase::Active if in_flight || !self.given.is_empty() => {}
            Phase::Active if self.takes == Takes::RotatingFiles && self.turn.is_some() => {}
            Phase::Active if self.takes == Takes::RotatingFiles && self.fed => {
                self.phase = Phase::Settling;
                return Some(Action::Settle);
            }
            Phase::Active => self.phase = Phase::Ending,
            Phase::Settling if in_flight => {
                self.phase = Phase::Active;
                return Some(Action::Resume);
            }
            // The last checkpoint does its own, shorter wait for the program to settle.
            Phase::Settling if matches!(self.next_turns.front(), Some(Turn::Checkpoint(_))) => {
                self.phase = Phase::Stopping;
                return Some(Action::Resume);
            }
            Phase::Settling => return None,
            _ => {}
        }
        if self.turn.is_some() || self.falling_asleep {
            return None;
        }
        self.end_activity().or_else(|| self.take_turn()).or_else(|| self.give())
    }

    fn end_activity(&mut self) -> Option<Action<Id>> {
        match self.phase {
            Phase::Ending if self.takes.rotates() => {
                self.turn = Some(Turn::Collect);
                Some(Action::Collect)
            }
            Phase::Ending => {
                self.collected(true);
                Some(Action::Inactive)
            }
            Phase::Idle if !self.program_ended => None,
            Phase::Idle | Phase::Failed => {
                self.phase = Phase::Finished;
                Some(Action::Finish)
            }
            _ => None,
        }
    }

    fn take_turn(&mut self) -> Option<Action<Id>> {
        // A feed would overwrite the values that a dead program left for the collect.
        let may_take = !self.program_ended || self.phase == Phase::Stopping;
        self.turn = self.next_turns.pop_front_if(|_| may_take);
        Some(match self.turn? {
            Turn::Feed(id) => Action::Feed(id),
            Turn::Checkpoint(id) => {
                self.phase = Phase::Stopping;
                Action::Checkpoint(id)
            }
            Turn::Collect => Action::Collect,
        })
    }

    fn give(&mut self) -> Option<Action<Id>> {
        let gate_is_open = self.fed || self.takes == Takes::NoSecrets;
        let next = *self.held.front().filter(|_| gate_is_open)?;
        let (action, count) = match (self.work, self.phase) {
            (Work::Exchanges, Phase::Active) => (Action::Deliver(next), 1),
            (Work::SingleMessages, Phase::Idle) => (Action::Run(vec![next]), 1),
            (Work::Messages, Phase::Idle) => {
                (Action::Run(self.held.clone().into()), self.held.len())
            }
            (_, Phase::Active) if self.running == Loop::TakesOffers && self.given.is_empty() => {
                (Action::Offer(next), 1)
            }
            _ => return None,
        };
        if self.phase == Phase::Idle {
            self.phase = Phase::Starting;
        }
        self.given.extend(self.held.drain(..count));
        Some(action)
    }
}
