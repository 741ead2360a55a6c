//! The order in which one agent's jobs run, and how many may wait.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::job::JobState;
use crate::fleet::agent::Agent;

/// How many unfinished jobs an agent may have, and how many bytes their messages may have in all.
pub(super) const MAX_JOBS: usize = 10_000;
pub(super) const MAX_BYTES: usize = 256 << 20;

/// All of a queue's shares. A turn that must run alone takes them all. A native program's job takes
/// one, so such a program gets up to this many messages at a time.
pub(super) const SOLE: u32 = 64;

/// The right to run. Dropping it lets the next job start.
pub(crate) type Turn = OwnedSemaphorePermit;

pub(super) struct Queue {
    pub(super) agent: Agent,
    /// It is fair, so turns are given in the order in which they were asked for.
    turns: Arc<Semaphore>,
    /// The count of the unfinished jobs, and the size of their messages.
    load: Cell<(usize, usize)>,
    pub(super) counts: RefCell<JobCounts>,
}

/// What an agent's jobs have done since the daemon started.
#[derive(Clone, Default)]
pub(crate) struct JobCounts {
    pub(crate) started: u64,
    pub(crate) ended: HashMap<JobState, u64>,
}

/// A job's place among the unfinished ones.
pub(super) struct Place {
    pub(super) queue: Rc<Queue>,
    size: usize,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.queue.load.update(|(jobs, bytes)| (jobs - 1, bytes - self.size));
    }
}

impl Queue {
    pub(super) fn new(agent: Agent) -> Rc<Self> {
        let turns = Arc::new(Semaphore::new(SOLE as usize));
        Rc::new(Self { agent, turns, load: Cell::default(), counts: Default::default() })
    }

    pub(super) fn unfinished(&self) -> usize {
        self.load.get().0
    }

    pub(super) fn count_end(&self, state: JobState) {
        *self.counts.borrow_mut().ended.entry(state).or_default() += 1;
    }

    pub(super) fn has_room_for(&self, size: usize) -> bool {
        let (jobs, bytes) = self.load.get();
        jobs < MAX_JOBS && bytes + size <= MAX_BYTES
    }

    pub(super) fn enter(self: &Rc<Self>, size: usize) -> Place {
        self.load.update(|(jobs, bytes)| (jobs + 1, bytes + size));
        Place { queue: self.clone(), size }
    }

    /// A turn, if one is free now and nobody is waiting for one.
    pub(super) fn turn_now(&self, shares: u32) -> Option<Turn> {
        self.turns.clone().try_acquire_many_owned(shares).ok()
    }

    /// `None` once the queue is closed.
    pub(super) async fn turn(&self, shares: u32) -> Option<Turn> {
        self.turns.clone().acquire_many_owned(shares).await.ok()
    }

    /// No more jobs start.
    pub(super) fn close(&self) {
        self.turns.close();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.turns.is_closed()
    }

    pub(super) fn share_of_job(&self) -> u32 {
        if self.agent.plan().is_native() { 1 } else { SOLE }
    }
}
