//! A run's lease from the vault, and the bindings that say which keys it claims.

use std::rc::Rc;

use actix::Recipient;
use purser_wire::payload::secret::{Declaration, Values};
use tokio::sync::oneshot;

use crate::resources::bindings::{BindingError, Bindings};
use crate::resources::broker::Session;
use crate::resources::vault::{Holder, Lease, LeaseEvent, Notice, Ticket, Vault};
use crate::run::fault::Cause;
use crate::run::machine::Event;

pub(super) struct Secrets {
    vault: Vault,
    holder: Holder,
    bindings: Bindings,
    broker: Option<Rc<Session>>,
    lease: Option<Lease>,
}

impl Secrets {
    pub(super) fn new(
        vault: Vault,
        holder: Holder,
        bindings: Bindings,
        broker: Option<Rc<Session>>,
    ) -> Self {
        broker.iter().for_each(|broker| broker.bind(&bindings));
        Self { vault, holder, bindings, broker, lease: None }
    }

    pub(super) fn check(&self, declared: &Declaration) -> Result<(), BindingError> {
        self.bindings.resolve(declared).map(drop)
    }

    /// `true` if a declared secret is now bound differently.
    pub(super) fn rebind(&mut self, bindings: Bindings, declared: &Declaration) -> bool {
        self.broker.iter().for_each(|broker| broker.bind(&bindings));
        let old = std::mem::replace(&mut self.bindings, bindings);
        old.resolve(declared) != self.bindings.resolve(declared)
    }

    pub(super) fn claim(
        &mut self,
        declared: &Declaration,
        notices: Recipient<Notice>,
    ) -> Result<(), BindingError> {
        let wants = self.bindings.resolve(declared)?;
        self.lease = Some(self.vault.claim(self.holder.clone(), wants, notices));
        Ok(())
    }

    /// What the run's machine is told of the vault's `event`. It never sees a brokered value.
    pub(super) fn conceal(&self, event: LeaseEvent) -> Event {
        match (event, &self.broker) {
            (LeaseEvent::Granted(values), Some(broker)) => match broker.conceal(values) {
                Ok(values) => Event::Vault(LeaseEvent::Granted(values)),
                Err(why) => Event::ClaimFailed(Cause::UnfitValue(why).into()),
            },
            (event, _) => Event::Vault(event),
        }
    }

    pub(super) fn is_current(&self, ticket: Ticket) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.ticket == ticket)
    }

    pub(super) fn with_lease(&self, tell: impl FnOnce(&Lease)) {
        self.lease.as_ref().map(tell);
    }

    /// Writes the values back. Resolves when they are on disk, and never if they cannot be stored.
    pub(super) fn store(&self, values: Values) -> impl Future<Output = ()> + use<> {
        let (saved, is_saved) = oneshot::channel();
        self.with_lease(|lease| {
            lease.write_back(values);
            lease.when_saved(saved);
        });
        async {
            if is_saved.await.is_err() {
                std::future::pending().await
            }
        }
    }

    pub(super) fn release(&mut self) {
        self.lease = None;
    }
}
