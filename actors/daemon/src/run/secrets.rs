//! A run's dealings with the vault.

use std::time::Duration;

use actix::prelude::*;
use bytes::Bytes;
use purser_wire::LOST_LINK_SILENCE;
use purser_wire::payload::json;
use purser_wire::payload::secret::{Declaration, Mode, decode_values};
use purser_wire::tags::Channel;
use tokio::sync::oneshot;
use tracing::{debug, info};

use super::actor::{Purpose, RunActor};
use crate::config::AgentName;
use crate::fault::{Cause, Fault};
use crate::grants::{Grants, Ungranted};
use crate::vault::{Holder, Lease, LeaseEvent, Notice, Vault};

/// How long locks outlast a link that ended without a finish. A provider may take one silence more
/// to notice the same loss, and has as long again to stop the container.
const LOST_LINK_GRACE: Duration = LOST_LINK_SILENCE.saturating_mul(2);

pub(super) struct Secrets {
    vault: Vault,
    holder: Holder,
    grants: Grants,
    declared: Declaration,
    lease: Option<Lease>,
    /// The agents that the vault has been told wait for the present claim.
    blocked: Vec<AgentName>,
    /// Answers that may be shown once the coming Inactive's values are on disk.
    awaiting_inactive: Vec<oneshot::Sender<()>>,
}

impl Secrets {
    pub(super) fn new(vault: Vault, holder: Holder, grants: Grants) -> Self {
        let declared = Declaration::new();
        Self {
            vault,
            holder,
            grants,
            declared,
            lease: None,
            blocked: Vec::new(),
            awaiting_inactive: Vec::new(),
        }
    }

    pub(super) fn declare(&mut self, declared: Declaration) -> Result<(), Ungranted> {
        self.declared = declared;
        self.grants.resolve(&self.declared).map(drop)
    }

    /// Whether any declared secret is rotating; `None` if there are none at all.
    pub(super) fn locks(&self) -> Option<bool> {
        (!self.declared.is_empty())
            .then(|| self.declared.values().any(|mode| *mode == Mode::Rotating))
    }
}

impl RunActor {
    pub(super) fn claim(&mut self, ctx: &mut Context<Self>) {
        self.release();
        let Secrets { vault, holder, grants, declared, lease, .. } = &mut self.secrets;
        match grants.resolve(declared) {
            Ok(wants) => {
                *lease = Some(vault.claim(holder.clone(), wants, ctx.address().recipient()))
            }
            Err(ungranted) => self.refused(ungranted.into()),
        }
    }

    /// Gives the lease up. Values that were out must have come back, or their holder be dead.
    pub(super) fn release(&mut self) {
        let Some(lease) = self.secrets.lease.take() else { return };
        self.secrets.awaiting_inactive.drain(..).for_each(|saved| lease.when_saved(saved));
        self.secrets.blocked.clear();
        self.status.send_if_modified(|status| status.waiting.take().is_some());
    }

    /// The container may be alive, and using its values, until its provider has noticed too.
    pub(super) fn release_after_grace(&mut self) {
        if let Some(lease) = self.secrets.lease.take_if(|_| self.activity.holds_locks()) {
            actix::spawn(async move {
                tokio::time::sleep(LOST_LINK_GRACE).await;
                drop(lease);
            });
        }
    }

    /// Takes `V` from a checkpoint or an Inactive, if it is about the present loan.
    pub(super) fn write_back(&self, values: &Bytes) {
        if let Some(lease) = self
            .secrets
            .lease
            .as_ref()
            .filter(|_| self.activity.is_fed() && self.activity.holds_locks())
            && let Some(values) = decode_values(values)
        {
            lease.write_back(values);
        }
    }

    /// What an answer that has just come must wait for: the storing of any rotation behind it.
    pub(super) fn rotation_saved(&mut self) -> Option<oneshot::Receiver<()>> {
        let lease = self.secrets.lease.as_ref().filter(|_| self.activity.holds_locks())?;
        let (saved, receiver) = oneshot::channel();
        if self.activity.awaits_inactive() {
            self.secrets.awaiting_inactive.push(saved);
        } else {
            lease.when_saved(saved);
        }
        Some(receiver)
    }

    pub(super) fn rebind(&mut self, grants: Grants) {
        let Secrets { grants: old, declared, .. } = &mut self.secrets;
        let is_changed = old.resolve(declared) != grants.resolve(declared);
        *old = grants;
        if is_changed {
            if self.activity.is_claiming() {
                self.release();
            }
            self.activity.handle_recalled();
        }
    }

    /// Keeps the vault's picture of who waits for whom up to date, so that it can find cycles.
    pub(super) fn report_blocked_agents(&mut self) {
        let is_waiting = self.status.borrow().waiting.is_some();
        let Some(lease) = self.secrets.lease.as_ref().filter(|_| is_waiting) else { return };
        let waited_for = self.jobs.values().filter(|job| job.reply.is_some());
        let mut blocked: Vec<_> = waited_for.filter_map(|job| job.work.caller().cloned()).collect();
        blocked.sort();
        blocked.dedup();
        if blocked != self.secrets.blocked {
            lease.blocks(blocked.clone());
            self.secrets.blocked = blocked;
        }
    }

    fn refused(&mut self, why: Fault) {
        self.release();
        self.activity.handle_refused();
        if self.start.refuse(&why) {
            self.fail(why);
        } else {
            self.refuse_jobs(&why, |_| true);
        }
    }
}

impl Handler<Notice> for RunActor {
    type Result = ();

    fn handle(&mut self, Notice(ticket, event): Notice, ctx: &mut Context<Self>) {
        if self.secrets.lease.as_ref().is_none_or(|lease| lease.ticket() != ticket) {
            return;
        }
        match event {
            LeaseEvent::Granted(_) if !self.activity.takes_feeds() => self.release(),
            LeaseEvent::Granted(values) => {
                self.activity.handle_granted();
                self.status.send_if_modified(|status| status.waiting.take().is_some());
                let values = json(&values);
                if !self.start.answer(&values) {
                    self.open(Channel::Secrets, &values, Purpose::Feed);
                }
                debug!(parent: &self.span, "feeding its secrets");
            }
            LeaseEvent::Refused(refusal) => self.refused(refusal.into()),
            LeaseEvent::Waiting(contention) => {
                info!(parent: &self.span, "waiting for {contention}");
                self.status.send_modify(|status| status.waiting = Some(contention.to_string()));
            }
            LeaseEvent::Cycle(contention) => {
                // Calls from agents that hold none of it can still be served, once the cycle is broken.
                let is_holder =
                    |agent: &AgentName| contention.holders.contains(&Holder::Agent(agent.clone()));
                let is_direct = self.secrets.blocked.drain(..).any(|agent| is_holder(&agent));
                let why = Cause::Cycle(contention.clone()).into();
                self.refuse_jobs(&why, |work| {
                    work.caller().is_some_and(|agent| !is_direct || is_holder(agent))
                });
            }
            LeaseEvent::Recalled => self.activity.handle_recalled(),
        }
        self.advance(ctx);
    }
}
