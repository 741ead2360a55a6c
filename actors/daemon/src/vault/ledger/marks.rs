//! Which values may be spent, because their holder died without handing them back.
//!
//! The daemon may be the one to die. So the disk has every value that is out marked as unheard
//! already, and the hand-back takes the mark away.

use std::collections::{BTreeMap, BTreeSet};

use super::{Claim, Ledger};
use crate::config::VaultKey;
use crate::store::Mark;
use crate::vault::{Holder, Ticket};

const ORPHANS: Ticket = Ticket(u64::MAX);

type Place = (VaultKey, u32);

#[derive(Default)]
pub(super) struct Marks {
    unheard: BTreeMap<Place, String>,
    /// What was out when the last daemon died.
    orphaned: Vec<Place>,
    /// Where the disk is behind.
    touched: BTreeSet<Place>,
}

impl Marks {
    pub(super) fn unheard(&self, key: &VaultKey, slot: u32) -> Option<String> {
        self.unheard.get(&(key.clone(), slot)).cloned()
    }

    pub(super) fn touch(&mut self, key: &VaultKey, slot: u32) {
        self.touched.insert((key.clone(), slot));
    }

    /// Only another value ends the doubt: a holder that hands one back unchanged may not have tried it.
    pub(super) fn replaced(&mut self, key: &VaultKey, slot: u32) {
        self.unheard.remove(&(key.clone(), slot));
        self.touch(key, slot);
    }

    pub(super) fn freed(&mut self, claim: &Claim) {
        for loan in claim.loans.iter().flatten() {
            if claim.unheard && !loan.superseded {
                self.unheard.insert((loan.key.clone(), loan.slot), claim.holder.to_string());
            }
            self.touch(&loan.key, loan.slot);
        }
    }
}

impl Ledger {
    /// `marks` are those that the disk has.
    pub fn with_marks(mut self, marks: Vec<Mark>) -> Self {
        for Mark { key, slot, unheard, is_out } in marks {
            self.marks.unheard.extend(unheard.map(|holder| ((key.clone(), slot), holder)));
            self.marks.orphaned.extend(is_out.then_some((key, slot)));
        }
        self
    }

    /// The claim's container has ended with its values. They are flagged when its locks are freed.
    pub fn report_unheard(&mut self, ticket: Ticket) {
        self.claims.entry(ticket).and_modify(|claim| claim.unheard = true);
    }

    /// Locks what the last daemon's containers held, since one on another host may still be alive.
    pub fn lock_orphans(&mut self) {
        for (key, slot) in &self.marks.orphaned {
            self.locks.seize(ORPHANS, Holder::Orphan, key.clone(), *slot);
        }
    }

    /// The last daemon's containers are gone.
    pub fn free_orphans(&mut self) {
        self.marks.touched.extend(self.marks.orphaned.drain(..));
        self.locks.release(ORPHANS);
        self.serve_queue();
    }

    /// The marks that have changed since the last call.
    pub fn take_marks(&mut self) -> Vec<Mark> {
        std::mem::take(&mut self.marks.touched).into_iter().map(|place| self.mark(place)).collect()
    }

    fn mark(&self, (key, slot): Place) -> Mark {
        let ticket = self.locks.ticket(&key, slot);
        let borrower = ticket.and_then(|ticket| self.claims.get(&ticket)).filter(|claim| {
            let mut loans = claim.loans.iter().flatten();
            loans.any(|loan| loan.key == key && loan.slot == slot && !loan.superseded)
        });
        let borrower = borrower.map(|claim| claim.holder.to_string());
        let unheard = borrower.or_else(|| self.marks.unheard(&key, slot));
        Mark { key, slot, unheard, is_out: ticket.is_some() }
    }
}
