//! The vault's rules, with no disk and no mailbox: what each claim gets, what a write-back becomes,
//! and when a lock is free again.

mod marks;

use std::collections::{BTreeMap, VecDeque};

use purser_wire::payload::secret::{Mode, Secret, Values};

use self::marks::Marks;
use super::edit::check_size;
use super::locks::{Decision, Locks, Shelf};
use super::{Edit, EditError, Holder, KeyListing, LeaseEvent, Refusal, SlotListing, Ticket, Want};
use crate::config::{AgentName, VaultKey};
use crate::store::{Origin, SecretWrite, StoredValue};

/// The current values, exactly as they are on disk.
#[derive(Default)]
struct Book(BTreeMap<VaultKey, BTreeMap<u32, StoredValue>>);

impl Book {
    fn values(&self, key: &VaultKey) -> impl Iterator<Item = &StoredValue> + use<'_> {
        self.0.get(key).into_iter().flat_map(BTreeMap::values)
    }

    fn value(&self, key: &VaultKey, slot: u32) -> Option<&StoredValue> {
        self.0.get(key)?.get(&slot)
    }
}

impl Shelf for Book {
    fn slots(&self, key: &VaultKey) -> impl Iterator<Item = u32> {
        self.values(key).map(|value| value.slot)
    }
}

/// A rotating value that is out.
struct Loan {
    name: String,
    key: VaultKey,
    slot: u32,
    /// What the container last said that it has.
    latest: Secret,
    /// Whether `latest` has yet to be taken for writing.
    dirty: bool,
    /// The operator has changed the slot since, so write-backs go only to the history.
    superseded: bool,
}

struct Claim {
    holder: Holder,
    wants: Vec<Want>,
    /// `None` until the grant.
    loans: Option<Vec<Loan>>,
    released: bool,
    unheard: bool,
}

impl Claim {
    fn loans_mut(&mut self) -> impl Iterator<Item = &mut Loan> {
        self.loans.iter_mut().flatten()
    }
}

/// A write-back on its way to the disk.
pub struct Rotation {
    pub ticket: Ticket,
    pub holder: Holder,
    pub write: SecretWrite,
}

/// At most one write is under way at a time: from `next_rotation` or `plan`, to `rotated` or `edited`.
#[derive(Default)]
pub struct Ledger {
    book: Book,
    locks: Locks,
    marks: Marks,
    claims: BTreeMap<Ticket, Claim>,
    /// One entry for each dirty loan, and first the one that is being written.
    unsaved: VecDeque<Ticket>,
    events: VecDeque<(Ticket, LeaseEvent)>,
}

impl Ledger {
    pub fn new(values: Vec<(VaultKey, StoredValue)>) -> Self {
        let mut ledger = Self::default();
        for (key, value) in values {
            ledger.book.0.entry(key).or_default().insert(value.slot, value);
        }
        ledger
    }

    pub fn poll_event(&mut self) -> Option<(Ticket, LeaseEvent)> {
        self.events.pop_front()
    }

    pub fn claim(&mut self, ticket: Ticket, holder: Holder, wants: Vec<Want>) {
        if let Some(refusal) = self.refusal(&wants) {
            return self.events.push_back((ticket, LeaseEvent::Refused(refusal)));
        }
        let keys: Vec<_> = rotating(&wants).map(|want| want.key.clone()).collect();
        self.claims.insert(
            ticket,
            Claim { holder: holder.clone(), wants, loans: None, released: false, unheard: false },
        );
        if keys.is_empty() {
            return self.grant(ticket, Vec::new());
        }
        self.locks.claim(ticket, holder, keys);
        self.serve_queue();
    }

    pub fn blocks(&mut self, ticket: Ticket, agents: Vec<AgentName>) {
        self.locks.blocks(ticket, agents);
        self.serve_queue();
    }

    /// Notes the changed values. Returns the names whose values are unfit to replace the vault's.
    pub fn write_back(&mut self, ticket: Ticket, mut values: Values) -> Vec<String> {
        let mut unfit = Vec::new();
        for loan in self.claims.get_mut(&ticket).into_iter().flat_map(Claim::loans_mut) {
            let Some(secret) =
                values.swap_remove(&loan.name).filter(|secret| *secret != loan.latest)
            else {
                continue;
            };
            if check_size(&secret).is_err() {
                unfit.push(loan.name.clone());
                continue;
            }
            loan.latest = secret;
            if !std::mem::replace(&mut loan.dirty, true) {
                self.unsaved.push_back(ticket);
            }
        }
        unfit
    }

    pub fn release(&mut self, ticket: Ticket) {
        if let Some(claim) = self.claims.get_mut(&ticket) {
            claim.released = true;
            self.free_if_saved(ticket);
        }
    }

    /// Whether every write-back of this claim, or with `None` of any claim, is on disk.
    pub fn is_saved(&self, ticket: Option<Ticket>) -> bool {
        ticket.map_or(self.unsaved.is_empty(), |ticket| !self.unsaved.contains(&ticket))
    }

    /// Takes the oldest write-back for writing. It must be retried until `rotated` can be called.
    pub fn next_rotation(&mut self) -> Option<Rotation> {
        let ticket = *self.unsaved.front()?;
        let claim = self.claims.get_mut(&ticket)?;
        let holder = claim.holder.clone();
        let loan = claim.loans_mut().find(|loan| loan.dirty)?;
        loan.dirty = false;
        let origin = if loan.superseded { Origin::Superseded } else { Origin::Rotated };
        let insert = Some((loan.slot, loan.latest.clone(), origin));
        Some(Rotation {
            ticket,
            holder,
            write: SecretWrite { key: loan.key.clone(), vacate: vec![], insert, purge: false },
        })
    }

    pub fn rotated(&mut self, rotation: Rotation, version: i64) {
        self.unsaved.pop_front();
        self.enter(rotation.write, version);
        self.free_if_saved(rotation.ticket);
    }

    pub fn plan(&self, key: VaultKey, edit: Edit) -> Result<SecretWrite, EditError> {
        let current: Vec<_> =
            self.book.values(&key).map(|value| (value.slot, &value.secret)).collect();
        let is_unused = |slot: &u32| {
            self.book.value(&key, *slot).is_none() && self.locks.holder(&key, *slot).is_none()
        };
        let unused_slot = (1..).find(is_unused).unwrap_or(u32::MAX);
        edit.plan(key, &current, unused_slot)
    }

    pub fn edited(&mut self, write: SecretWrite, version: i64) {
        let key = write.key.clone();
        let changed: Vec<_> = write
            .vacate
            .iter()
            .chain(write.insert.iter().map(|(slot, ..)| slot))
            .copied()
            .collect();
        self.enter(write, version);

        let mut waiting = Vec::new();
        for (ticket, claim) in &mut self.claims {
            let mut is_stale =
                claim.wants.iter().any(|want| want.key == key && want.mode == Mode::Fixed);
            for loan in
                claim.loans_mut().filter(|loan| loan.key == key && changed.contains(&loan.slot))
            {
                (loan.superseded, is_stale) = (true, true);
            }
            match claim.loans {
                None => waiting.push(*ticket),
                Some(_) if is_stale => self.events.push_back((*ticket, LeaseEvent::Recalled)),
                Some(_) => {}
            }
        }
        for ticket in waiting {
            if let Some(refusal) = self.refusal(&self.claims[&ticket].wants) {
                self.claims.remove(&ticket);
                self.locks.release(ticket);
                self.events.push_back((ticket, LeaseEvent::Refused(refusal)));
            }
        }
        self.serve_queue();
    }

    pub fn get(&self, key: VaultKey, slot: Option<u32>) -> Result<Secret, EditError> {
        let mut values =
            self.book.values(&key).filter(|value| slot.is_none_or(|slot| slot == value.slot));
        match (values.next(), values.next(), slot) {
            (Some(value), None, _) => Ok(value.secret.clone()),
            (Some(_), Some(_), _) => Err(EditError::Ambiguous(key)),
            (None, _, Some(slot)) => Err(EditError::NoSlot { key, slot }),
            (None, _, None) => Err(EditError::Empty(key)),
        }
    }

    pub fn list(&self) -> Vec<KeyListing> {
        let slot = |key, value: &StoredValue| SlotListing {
            slot: value.slot,
            version: value.version,
            holder: self.locks.holder(key, value.slot).map(Holder::to_string),
            unheard: self.marks.unheard(key, value.slot),
        };
        let listing = |key| KeyListing {
            key: VaultKey::clone(key),
            slots: self.book.values(key).map(|value| slot(key, value)).collect(),
            waiting: self.locks.waiters(key).map(Holder::to_string).collect(),
        };
        self.book.0.keys().map(listing).collect()
    }

    fn refusal(&self, wants: &[Want]) -> Option<Refusal> {
        wants.iter().find_map(|Want { name, key, .. }| {
            let wanted = rotating(wants).filter(|want| want.key == *key).count();
            match self.book.values(key).count() {
                0 => Some(Refusal::Empty { name: name.clone(), key: key.clone() }),
                stocked => (stocked < wanted).then(|| Refusal::TooFew { key: key.clone(), wanted }),
            }
        })
    }

    fn enter(&mut self, write: SecretWrite, version: i64) {
        let slots = self.book.0.entry(write.key.clone()).or_default();
        for slot in &write.vacate {
            slots.remove(slot);
            self.marks.replaced(&write.key, *slot);
        }
        if let Some((slot, secret, _)) =
            write.insert.filter(|(.., origin)| *origin != Origin::Superseded)
        {
            slots.insert(slot, StoredValue { slot, version, secret });
            self.marks.replaced(&write.key, slot);
        }
        if slots.is_empty() {
            self.book.0.remove(&write.key);
        }
    }

    fn free_if_saved(&mut self, ticket: Ticket) {
        if self.is_saved(Some(ticket))
            && self.claims.get(&ticket).is_some_and(|claim| claim.released)
            && let Some(claim) = self.claims.remove(&ticket)
            && rotating(&claim.wants).next().is_some()
        {
            self.marks.freed(&claim);
            self.locks.release(ticket);
            self.serve_queue();
        }
    }

    fn serve_queue(&mut self) {
        for decision in self.locks.decide(&self.book) {
            match decision {
                Decision::Grant(ticket, slots) => self.grant(ticket, slots),
                Decision::Wait(ticket, why) => {
                    self.events.push_back((ticket, LeaseEvent::Waiting(why)))
                }
                Decision::Cycle(ticket, why) => {
                    self.events.push_back((ticket, LeaseEvent::Cycle(why)))
                }
                Decision::Recall(ticket) => self.events.push_back((ticket, LeaseEvent::Recalled)),
            }
        }
    }

    fn grant(&mut self, ticket: Ticket, locked: Vec<u32>) {
        let Some(claim) = self.claims.get_mut(&ticket) else { return };
        let (mut locked, mut values, mut loans) = (locked.into_iter(), Values::new(), Vec::new());
        for Want { name, key, mode } in &claim.wants {
            let value = match mode {
                Mode::Fixed => self.book.values(key).next(),
                Mode::Rotating => locked.next().and_then(|slot| self.book.value(key, slot)),
            };
            let Some(StoredValue { slot, secret, .. }) = value else { continue };
            values.insert(name.clone(), secret.clone());
            if *mode == Mode::Rotating {
                self.marks.touch(key, *slot);
                let (name, key, latest) = (name.clone(), key.clone(), secret.clone());
                loans.push(Loan {
                    name,
                    key,
                    slot: *slot,
                    latest,
                    dirty: false,
                    superseded: false,
                });
            }
        }
        claim.loans = Some(loans);
        self.events.push_back((ticket, LeaseEvent::Granted(values)));
    }
}

fn rotating(wants: &[Want]) -> impl Iterator<Item = &Want> {
    wants.iter().filter(|want| want.mode == Mode::Rotating)
}

#[cfg(test)]
mod tests;
