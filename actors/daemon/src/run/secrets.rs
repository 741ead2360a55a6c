//! A run's dealings with the vault.

use actix::prelude::*;
use bytes::Bytes;
use purser_mcp::raw::Object;
use purser_wire::Responder;
use purser_wire::payload::json;
use purser_wire::payload::secret::{Declaration, Mode, Secret, Values};
use purser_wire::tags::Channel;
use tokio::sync::oneshot;
use tracing::{debug, info};

use super::activity::{Parting, Save};
use super::actor::{Purpose, RunActor};
use crate::bindings::{BindingError, Bindings};
use crate::config::AgentName;
use crate::fault::{Cause, Fault};
use crate::vault::{Holder, Lease, LeaseEvent, Notice, Vault};

pub(super) struct Secrets {
    vault: Vault,
    holder: Holder,
    bindings: Bindings,
    declared: Declaration,
    lease: Option<Lease>,
    /// The agents that the vault has been told wait for the present claim.
    blocked: Vec<AgentName>,
    /// Answers that may be shown once the coming Inactive's values are on disk.
    awaiting_inactive: Vec<oneshot::Sender<()>>,
}

impl Secrets {
    pub(super) fn new(vault: Vault, holder: Holder, bindings: Bindings) -> Self {
        let declared = Declaration::new();
        Self {
            vault,
            holder,
            bindings,
            declared,
            lease: None,
            blocked: Vec::new(),
            awaiting_inactive: Vec::new(),
        }
    }

    pub(super) fn declare(&mut self, declared: Declaration) -> Result<(), BindingError> {
        self.declared = declared;
        self.bindings.resolve(&self.declared).map(drop)
    }

    fn rotating(&self) -> impl Iterator<Item = &String> {
        self.declared.iter().filter(|(_, mode)| **mode == Mode::Rotating).map(|(name, _)| name)
    }

    /// The rotating values in `V`. Whatever else a container puts there is not even copied.
    fn rotating_in(&self, values: &[u8]) -> Values {
        let values = Object::parse(values).unwrap_or_default();
        self.rotating()
            .filter_map(|name| Some((name.clone(), values.get::<Secret>(name)?)))
            .collect()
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
        let Secrets { vault, holder, bindings, declared, lease, .. } = &mut self.secrets;
        match bindings.resolve(declared) {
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

    /// Gives the lease up at the run's end, once the container can no longer be using its values.
    pub(super) fn part_with_secrets(&mut self, is_finished: bool) {
        let Parting { is_unheard, voids_results, grace } = self.activity.parting(is_finished);
        if voids_results {
            self.secrets.awaiting_inactive.clear();
        }
        if let Some(lease) = self.secrets.lease.as_ref().filter(|_| is_unheard) {
            lease.report_unheard();
        }
        if let Some(lease) = self.secrets.lease.take_if(|_| !grace.is_zero()) {
            self.secrets.awaiting_inactive.drain(..).for_each(|saved| lease.when_saved(saved));
            actix::spawn(async move {
                tokio::time::sleep(grace).await;
                drop(lease);
            });
        }
        self.release();
    }

    /// Takes `V` from a checkpoint or an Inactive, if it is about the present loan.
    pub(super) fn write_back(&self, values: &Bytes) {
        if let Some(lease) =
            self.secrets.lease.as_ref().filter(|_| self.activity.takes_write_backs())
        {
            lease.write_back(self.secrets.rotating_in(values));
        }
    }

    /// Takes `V` from a proxy's checkpoint, and finishes that once the values are on disk.
    pub(super) fn take_checkpoint(&self, values: &Bytes, responder: Responder) {
        self.write_back(values);
        let Some(lease) = &self.secrets.lease else { return };
        let (saved, receiver) = oneshot::channel();
        lease.when_saved(saved);
        actix::spawn(async move {
            tokio::select! {
                Ok(()) = receiver => {}
                () = responder.cancelled() => {}
            }
        });
    }

    /// Takes `V` from the answer to the last checkpoint, which lacks what could not be read.
    pub(super) fn take_last_values(&mut self, values: &Bytes) {
        self.write_back(values);
        if self.secrets.rotating_in(values).len() == self.secrets.rotating().count() {
            self.activity.handle_last_values();
        }
    }

    /// What an answer that has just come must wait for: the storing of any rotation behind it.
    pub(super) fn rotation_saved(&mut self) -> Option<oneshot::Receiver<()>> {
        let (lease, save) = self.secrets.lease.as_ref().zip(self.activity.save_before_answer())?;
        let (saved, receiver) = oneshot::channel();
        match save {
            Save::SoFar => lease.when_saved(saved),
            Save::ThroughInactive => self.secrets.awaiting_inactive.push(saved),
        }
        Some(receiver)
    }

    pub(super) fn rebind(&mut self, bindings: Bindings) {
        let Secrets { bindings: old, declared, .. } = &mut self.secrets;
        let is_changed = old.resolve(declared) != bindings.resolve(declared);
        *old = bindings;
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
            LeaseEvent::Granted(_) if !self.activity.handle_granted() => self.release(),
            LeaseEvent::Granted(values) => {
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
                let culprits = contention.culprits(std::mem::take(&mut self.secrets.blocked));
                self.refuse_jobs(&Cause::Cycle(contention).into(), |work| {
                    work.caller().is_some_and(|agent| culprits.contains(agent))
                });
            }
            LeaseEvent::Recalled => self.activity.handle_recalled(),
        }
        self.advance(ctx);
    }
}
