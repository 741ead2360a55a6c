//! A container's claim on its secrets, from the request until the values are returned.

use std::sync::atomic::{AtomicU64, Ordering};

use actix::prelude::*;
use purser_wire::payload::secret::{Secret, Values};
use tokio::sync::oneshot;

use super::actor::{Command, VaultActor};
use super::{Contention, Refusal, Verdict};
use crate::base::config::AgentName;

/// Names one claim. Later claims have greater tickets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

impl Ticket {
    pub(super) fn next() -> Self {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        Self(ISSUED.fetch_add(1, Ordering::Relaxed))
    }
}

/// What the vault tells a claimant.
#[derive(Debug, PartialEq)]
pub enum LeaseEvent {
    /// One value for every name, in the order asked.
    Granted(Values),
    Refused(Refusal),
    /// The claim is queued; sent again when the reason changes.
    Waiting(Contention),
    /// A deadlock: the agents that wait for this claimant hold the key that it needs. The claim
    /// stays queued.
    Cycle(Contention),
    /// Someone waits for a value, or the operator changed one, so the holder should hand back soon.
    Recalled,
    /// The disk refuses a write that the claim waits for. `None` means that the write has
    /// succeeded. The text follows the words "waiting for". The event is repeated at each retry,
    /// and is also sent after the lease is dropped, because an answer may still wait for the
    /// write-back.
    Stalled(Option<String>),
}

/// A [`LeaseEvent`] as a message. The ticket lets a run ignore late events of an earlier claim.
pub(crate) struct Notice(pub(crate) Ticket, pub(crate) LeaseEvent);

impl Message for Notice {
    type Result = ();
}

/// Takes the notices of a claim for one value, and passes on the value, or `None` for a refusal.
pub(super) struct Borrower(pub(super) Option<oneshot::Sender<Option<Secret>>>);

impl Actor for Borrower {
    type Context = Context<Self>;
}

impl Handler<Notice> for Borrower {
    type Result = ();

    fn handle(&mut self, Notice(_, event): Notice, _: &mut Context<Self>) {
        let value = match event {
            LeaseEvent::Granted(values) => values.into_values().next(),
            LeaseEvent::Refused(_) => None,
            _ => return,
        };
        self.0.take().map(|reply| reply.send(value));
    }
}

/// A claim. Dropping it withdraws the claim, or frees its locks once its write-backs are on disk.
/// So keep it until the values have been returned or the container is known to be dead.
pub(crate) struct Lease {
    pub(super) vault: Addr<VaultActor>,
    pub(crate) ticket: Ticket,
}

impl Lease {
    /// Tells the vault which agents are blocked until this claim is granted.
    pub(crate) fn blocks(&self, agents: Vec<AgentName>) {
        self.vault.do_send(Command::Blocks(self.ticket, agents));
    }

    /// Stores those of `values` that are locked to this lease and have changed.
    pub(crate) fn write_back(&self, values: Values) {
        self.vault.do_send(Command::WriteBack(self.ticket, values));
    }

    /// Says that the container has ended without handing its values back.
    pub(crate) fn report_unreturned(&self) {
        self.vault.do_send(Command::Unreturned(self.ticket));
    }

    /// Reports the issuer's verdict on the values.
    pub(crate) fn report(&self, verdict: Verdict) {
        self.vault.do_send(Command::Report(self.ticket, verdict));
    }

    /// Answers once this lease's write-backs so far are on disk.
    pub(crate) fn when_saved(&self, saved: oneshot::Sender<()>) {
        self.vault.do_send(Command::WhenSaved(self.ticket, saved));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.vault.do_send(Command::Release(self.ticket));
    }
}
