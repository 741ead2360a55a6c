//! A run's lease from the vault, and the bindings that say which keys it claims.

use actix::Recipient;
use purser_wire::payload::secret::{Declaration, Values};
use tokio::sync::oneshot;

use crate::resources::bindings::{BindingError, Bindings};
use crate::resources::vault::{Holder, Lease, Notice, Ticket, Vault};

pub(super) struct Secrets {
    vault: Vault,
    holder: Holder,
    bindings: Bindings,
    lease: Option<Lease>,
}

impl Secrets {
    pub(super) fn new(vault: Vault, holder: Holder, bindings: Bindings) -> Self {
        Self { vault, holder, bindings, lease: None }
    }

    pub(super) fn check(&self, declared: &Declaration) -> Result<(), BindingError> {
        self.bindings.resolve(declared).map(drop)
    }

    /// `true` if a declared secret is now bound differently.
    pub(super) fn rebind(&mut self, bindings: Bindings, declared: &Declaration) -> bool {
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

    pub(super) fn is_current(&self, ticket: Ticket) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.ticket == ticket)
    }

    pub(super) fn with_lease(&self, tell: impl FnOnce(&Lease)) {
        self.lease.as_ref().map(tell);
    }

    /// Resolves when the values are on disk, and otherwise never.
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
