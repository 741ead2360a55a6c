//! The rules of a begin scope: the gate, the count, the two words and an agent's queue.
//!
//! ```text
//!          exchange arrives, or loop starts           last one settles
//!   Idle ──────────────────────────────────► Active ──────────────────► Ending
//!     ▲                 (Active)                                          │
//!     └────────────────── collect, (Inactive), gate shuts ◄───────────────┘
//! ```
//!
//! Feeds, collects and checkpoints take turns, and nothing is delivered during a turn. So an
//! Inactive hands back exactly the feeds that were answered before it.
//!
//! Report what happened through a method, then [`poll`](Machine::poll) until it has no action.

#![allow(missing_docs, reason = "public for the simulation alone")]

#[cfg(test)]
mod tests;

use std::collections::{HashSet, VecDeque};
use std::hash::Hash;

/// How work reaches the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// A tool: any number of exchanges at once.
    Exchanges,
    /// A stock agent: a loop for each message.
    SingleMessages,
    /// A native agent: a loop takes all that wait, and is offered those that come later.
    Messages,
}

/// What the program declared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    NoSecrets,
    OnlyFixed,
    Rotating,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action<Id> {
    Active,
    /// Inactive, with nothing to hand back.
    Inactive,
    /// Collect, send Inactive or the error, and report [`Machine::collected`].
    Collect,
    /// Give the program these values, answer, and report [`Machine::fed`].
    Feed(Id),
    /// Answer this last checkpoint, and report [`Machine::checkpointed`].
    Checkpoint(Id),
    /// Deliver this exchange, and report [`Machine::settled`].
    Deliver(Id),
    /// Start a loop. Report [`Machine::loop_started`] if it does, then each message as settled.
    Run(Vec<Id>),
    /// Offer this message to the loop, and report it as settled or [`Machine::missed`].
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
    /// The work is done, and Inactive is due.
    Ending,
    /// The collect failed.
    Failed,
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
    /// Fed has been answered since the last Inactive.
    fed: bool,
    turn: Option<Turn<Id>>,
    next_turns: VecDeque<Turn<Id>>,
    /// Exchanges or messages that the program has not been given.
    held: VecDeque<Id>,
    /// Those that it has been given, and that have no answer yet.
    given: HashSet<Id>,
    running: Loop,
    /// It is like a turn, but is taken at once or not at all.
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

    /// Takes back what is still held, and says whether it was.
    pub fn withdraw(&mut self, id: Id) -> bool {
        let place = self.held.iter().position(|held| *held == id);
        place.and_then(|place| self.held.remove(place)).is_some()
    }

    /// What the program was given has been answered or cancelled.
    pub fn settled(&mut self, id: Id) {
        self.given.remove(&id);
    }

    /// The loop did not take the offer, which goes first in the next loop.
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
        self.takes == Takes::Rotating && self.fed && !matches!(self.turn, Some(Turn::Feed(_)))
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
            Phase::Active if !in_flight && self.given.is_empty() => self.phase = Phase::Ending,
            _ => {}
        }
        if self.turn.is_some() || self.falling_asleep {
            return None;
        }
        self.end_activity().or_else(|| self.take_turn()).or_else(|| self.give())
    }

    fn end_activity(&mut self) -> Option<Action<Id>> {
        match self.phase {
            Phase::Ending if self.takes == Takes::Rotating => {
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
            Phase::Starting | Phase::Active | Phase::Finished => None,
        }
    }

    fn take_turn(&mut self) -> Option<Action<Id>> {
        // A feed would overwrite what a dead program left for the collect.
        self.turn = self.next_turns.pop_front_if(|_| !self.program_ended);
        Some(match self.turn? {
            Turn::Feed(id) => Action::Feed(id),
            Turn::Checkpoint(id) => Action::Checkpoint(id),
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
