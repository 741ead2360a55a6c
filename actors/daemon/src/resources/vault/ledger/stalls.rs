//! Tracks which claims are waiting because the disk refuses the vault's writes.

use std::collections::BTreeSet;

use super::{Ledger, rotating};
use crate::base::config::VaultKey;
use crate::resources::vault::{LeaseEvent, Ticket, Unsaved};

/// Each text describes the disk and its error, and follows the words "waiting for".
#[derive(Default)]
pub(super) struct Stalls {
    pub(super) of_rotation: Option<String>,
    pub(super) of_marks: Option<String>,
    /// The claims that were last told that they are stalled.
    told: BTreeSet<Ticket>,
}

impl Ledger {
    /// The write from `next_rotation` has failed, and will be retried.
    pub fn rotation_failed(&mut self, disk: String) {
        self.stalls.of_rotation = Some(disk);
        self.report_stalls();
    }

    pub(in crate::resources::vault) fn are_marks_stalled(&self) -> bool {
        self.stalls.of_marks.is_some()
    }

    /// What an exit would lose now.
    pub(in crate::resources::vault) fn unsaved(&self) -> Option<Unsaved> {
        let queued = self.queued.iter().map(|write| &write.at.0);
        let keys: BTreeSet<_> = queued.chain(self.writing.iter().map(|(_, key)| key)).collect();
        let keys: Vec<_> = keys.into_iter().cloned().collect();
        (!keys.is_empty()).then(|| Unsaved { keys, disk: self.stalls.of_rotation.clone() })
    }

    /// What keeps the holder of this value from using it or from freeing it.
    pub(super) fn stall_of_value(&self, key: &VaultKey, slot: u32) -> Option<&String> {
        self.stall_of_holder(self.locks.ticket(key, slot)?)
    }

    /// A claim is stalled if its own writes are, or if it is queued behind a holder whose writes are.
    pub(super) fn stall_of_claim(&self, ticket: Ticket) -> Option<&String> {
        let claim = self.claims.get(&ticket)?;
        if claim.locked.is_some() {
            return self.stall_of_holder(ticket);
        }
        rotating(&claim.requests).find_map(|request| {
            let mut values = self.current.values(&request.key);
            values.find_map(|value| self.stall_of_value(&request.key, value.slot))
        })
    }

    fn stall_of_holder(&self, ticket: Ticket) -> Option<&String> {
        let claim = self.claims.get(&ticket)?;
        let of_rotation = self.stalls.of_rotation.as_ref().filter(|_| !self.is_saved(Some(ticket)));
        of_rotation.or(self.stalls.of_marks.as_ref().filter(|_| self.marks.delay(claim)))
    }

    /// Reports ended stalls first and current stalls second, because one run can have both a released
    /// claim and a new one.
    pub(super) fn report_stalls(&mut self) {
        let Stalls { of_rotation, of_marks, told } = &self.stalls;
        if of_rotation.is_none() && of_marks.is_none() && told.is_empty() {
            return;
        }
        let stall = |ticket: &Ticket| Some((*ticket, self.stall_of_claim(*ticket)?.clone()));
        let stalled: Vec<_> = self.claims.keys().filter_map(stall).collect();
        let tickets = stalled.iter().map(|(ticket, _)| *ticket).collect();
        for ticket in std::mem::replace(&mut self.stalls.told, tickets) {
            if !self.stalls.told.contains(&ticket) {
                self.events.push_back((ticket, LeaseEvent::Stalled(None)));
                let waiting = self.locks.reason_to_wait(ticket).cloned().map(LeaseEvent::Waiting);
                self.events.extend(waiting.map(|event| (ticket, event)));
            }
        }
        let event = |(ticket, disk)| (ticket, LeaseEvent::Stalled(Some(disk)));
        self.events.extend(stalled.into_iter().map(event));
    }
}
