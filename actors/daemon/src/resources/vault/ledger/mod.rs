//! The vault's rules, with no I/O: what each claim gets, what a write-back becomes, and when a lock
//! is free again.
//!
//! ```text
//!   claim ──► queued ──► locked ──────────────► granted ──► released ───────────────► gone
//!                          its marks are on disk               its write-backs are on disk
//! ```

mod given_up;
mod marks;
mod stalls;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use purser_wire::payload::secret::{Mode, Secret, Values};

use self::given_up::is_given_up;
use self::marks::Marks;
use self::stalls::Stalls;
use super::edit::check_size;
use super::locks::{Decision, FilledSlots, Locks};
use super::{
    Edit, EditError, Holder, KeyListing, LeaseEvent, Refusal, SecretRequest, SlotListing, Ticket,
};
use crate::base::config::{AgentName, VaultKey};
use crate::base::store::{Origin, SecretWrite, StoredValue};

/// One of a key's values.
type KeySlot = (VaultKey, u32);

/// The current values, exactly as they are on disk.
#[derive(Default)]
struct CurrentValues(BTreeMap<VaultKey, BTreeMap<u32, StoredValue>>);

impl CurrentValues {
    fn values(&self, key: &VaultKey) -> impl Iterator<Item = &StoredValue> + use<'_> {
        self.0.get(key).into_iter().flat_map(BTreeMap::values)
    }

    fn value(&self, key: &VaultKey, slot: u32) -> Option<&StoredValue> {
        self.0.get(key)?.get(&slot)
    }
}

impl FilledSlots for CurrentValues {
    fn slots(&self, key: &VaultKey) -> impl Iterator<Item = u32> {
        self.values(key).map(|value| value.slot)
    }
}

/// A rotating value that is locked to a claim.
struct LockedValue {
    name: String,
    at: KeySlot,
    /// The value that the container last reported.
    reported: Secret,
    /// The last reported value that was not given up.
    accepted: Secret,
    /// The operator has changed the slot since, so write-backs go only to the history.
    is_superseded: bool,
}

struct Claim {
    holder: Holder,
    requests: Vec<SecretRequest>,
    /// `None` while the claim is queued.
    locked: Option<Vec<LockedValue>>,
    is_released: bool,
    /// Its container ended without handing the values back.
    is_unreturned: bool,
}

impl Claim {
    fn locked(&self) -> impl Iterator<Item = &LockedValue> {
        self.locked.iter().flatten()
    }

    fn locked_mut(&mut self) -> impl Iterator<Item = &mut LockedValue> {
        self.locked.iter_mut().flatten()
    }
}

/// A write-back that waits for its turn at the disk.
struct QueuedWrite {
    ticket: Ticket,
    at: KeySlot,
    secret: Secret,
    is_given_up: bool,
}

/// A write-back on its way to the disk.
#[derive(Debug)]
pub struct Rotation {
    pub ticket: Ticket,
    pub holder: Holder,
    pub write: SecretWrite,
    /// The program took its tokens out of the value, so this goes only to the history.
    pub is_given_up: bool,
}

/// At most one write is under way at a time: from `next_rotation` or `plan`, to `rotated` or `edited`.
#[derive(Default)]
pub struct Ledger {
    current: CurrentValues,
    /// The values that a program gave up, each with what it wrote in its place.
    given_up: BTreeMap<KeySlot, Secret>,
    /// The keys whose login is being captured. While such a key is empty, a fixed secret that is bound
    /// to it gets an empty value.
    may_be_empty: BTreeSet<VaultKey>,
    locks: Locks,
    marks: Marks,
    stalls: Stalls,
    claims: BTreeMap<Ticket, Claim>,
    queued: VecDeque<QueuedWrite>,
    /// The write-back that is being written.
    writing: Option<(Ticket, VaultKey)>,
    events: VecDeque<(Ticket, LeaseEvent)>,
}

impl Ledger {
    pub fn new(values: Vec<(VaultKey, StoredValue)>) -> Self {
        let mut ledger = Self::default();
        for (key, value) in values {
            ledger.current.0.entry(key).or_default().insert(value.slot, value);
        }
        ledger
    }

    /// `later` are the versions that are newer than their slot's current one, and so are only in the
    /// history.
    pub fn with_later_versions(mut self, later: Vec<(VaultKey, StoredValue)>) -> Self {
        later.into_iter().for_each(|(key, it)| self.note_if_given_up((key, it.slot), it.secret));
        self
    }

    /// The next event. A grant, and the claim's later events apart from stalls, are held back until its
    /// values are marked on disk as held.
    pub fn poll_event(&mut self) -> Option<(Ticket, LeaseEvent)> {
        let next = self.events.iter().position(|(ticket, event)| {
            matches!(event, LeaseEvent::Stalled(_))
                || !self.claims.get(ticket).is_some_and(|claim| self.marks.delay(claim))
        })?;
        self.events.remove(next)
    }

    /// Whether the claim can still get events.
    pub fn has_claim(&self, ticket: Ticket) -> bool {
        self.claims.contains_key(&ticket)
    }

    pub fn claim(&mut self, ticket: Ticket, holder: Holder, requests: Vec<SecretRequest>) {
        if let Some(refusal) = self.refusal(&requests) {
            return self.events.push_back((ticket, LeaseEvent::Refused(refusal)));
        }
        let keys: Vec<_> = rotating(&requests).map(|request| request.key.clone()).collect();
        let claim = Claim {
            holder: holder.clone(),
            requests,
            locked: None,
            is_released: false,
            is_unreturned: false,
        };
        self.claims.insert(ticket, claim);
        if keys.is_empty() {
            return self.grant(ticket, Vec::new());
        }
        self.locks.claim(ticket, holder, keys);
        self.serve_queue();
    }

    pub fn allow_empty(&mut self, key: VaultKey, is_allowed: bool) {
        self.may_be_empty.remove(&key);
        self.may_be_empty.extend(is_allowed.then_some(key));
    }

    pub fn blocks(&mut self, ticket: Ticket, agents: Vec<AgentName>) {
        self.locks.blocks(ticket, agents);
        self.serve_queue();
    }

    /// Queues the changed values for the disk. Returns the names of those that are blank or too
    /// large, and are dropped.
    pub fn write_back(&mut self, ticket: Ticket, mut values: Values) -> Vec<String> {
        let mut dropped = Vec::new();
        for value in self.claims.get_mut(&ticket).into_iter().flat_map(Claim::locked_mut) {
            let changed = values.swap_remove(&value.name).filter(|it| *it != value.reported);
            let Some(secret) = changed else { continue };
            let size = check_size(&secret);
            let is_given_up =
                !matches!(size, Err(EditError::TooLarge)) && is_given_up(&value.accepted, &secret);
            if size.is_err() && !is_given_up {
                dropped.push(value.name.clone());
                continue;
            }
            value.reported = secret.clone();
            if !is_given_up {
                value.accepted = secret.clone();
            }
            // A value that is given up must not take the place of a rotation.
            self.queued.retain(|old| old.at != value.at || (is_given_up && !old.is_given_up));
            // Do not store the same given-up value again, or it would push older versions out of
            // the history.
            let is_repeat = self.given_up.get(&value.at) == Some(&secret)
                && self.current.value(&value.at.0, value.at.1).map(|it| &it.secret)
                    == Some(&value.accepted);
            if !(is_given_up && (is_repeat || value.is_superseded)) {
                let at = value.at.clone();
                self.queued.push_back(QueuedWrite { ticket, at, secret, is_given_up });
            }
        }
        self.report_stalls();
        dropped
    }

    pub fn release(&mut self, ticket: Ticket) {
        if let Some(claim) = self.claims.get_mut(&ticket) {
            claim.is_released = true;
            self.free_if_saved(ticket);
        }
    }

    /// Whether every write-back of this claim, or with `None` of any claim, is on disk.
    pub fn is_saved(&self, ticket: Option<Ticket>) -> bool {
        let queued = self.queued.iter().map(|write| write.ticket);
        let mut unsaved = queued.chain(self.writing.iter().map(|(ticket, _)| *ticket));
        !unsaved.any(|unsaved| ticket.is_none_or(|ticket| ticket == unsaved))
    }

    /// Takes the oldest write-back for writing. It must be retried until `rotated` can be called.
    pub fn next_rotation(&mut self) -> Option<Rotation> {
        let QueuedWrite { ticket, at, secret, is_given_up } = self.queued.pop_front()?;
        let claim = self.claims.get(&ticket)?;
        let is_superseded = claim.locked().any(|value| value.at == at && value.is_superseded);
        let origin =
            if is_superseded || is_given_up { Origin::Superseded } else { Origin::Rotated };
        let (key, slot) = at;
        self.writing = Some((ticket, key.clone()));
        let insert = Some((slot, secret, origin));
        let write = SecretWrite { key, vacate: vec![], insert, purge: false };
        Some(Rotation { ticket, holder: claim.holder.clone(), write, is_given_up })
    }

    pub fn rotated(&mut self, rotation: Rotation, version: i64) {
        (self.writing, self.stalls.of_rotation) = (None, None);
        self.apply(rotation.write, version);
        self.free_if_saved(rotation.ticket);
    }

    pub fn plan(&self, key: VaultKey, edit: Edit) -> Result<SecretWrite, EditError> {
        let current: Vec<_> =
            self.current.values(&key).map(|value| (value.slot, &value.secret)).collect();
        let is_unused = |slot: &u32| {
            self.current.value(&key, *slot).is_none() && self.locks.holder(&key, *slot).is_none()
        };
        let unused_slot = (1..).find(is_unused).unwrap_or(u32::MAX);
        edit.plan(key, &current, unused_slot)
    }

    pub fn edited(&mut self, write: SecretWrite, version: i64) {
        let key = write.key.clone();
        let inserted = write.insert.iter().map(|(slot, ..)| slot);
        let changed: Vec<_> =
            write.vacate.iter().chain(inserted).map(|slot| (key.clone(), *slot)).collect();
        let recalls = !matches!(write.insert, Some((.., Origin::Captured)));
        self.apply(write, version);

        let mut waiting = Vec::new();
        for (ticket, claim) in &mut self.claims {
            let mut is_stale =
                recalls && claim.requests.iter().any(|it| it.key == key && it.mode == Mode::Fixed);
            for value in claim.locked_mut().filter(|value| changed.contains(&value.at)) {
                (value.is_superseded, is_stale) = (true, true);
            }
            match claim.locked {
                None => waiting.push(*ticket),
                Some(_) if is_stale => self.events.push_back((*ticket, LeaseEvent::Recalled)),
                Some(_) => {}
            }
        }
        for ticket in waiting {
            if let Some(refusal) = self.refusal(&self.claims[&ticket].requests) {
                self.claims.remove(&ticket);
                self.locks.release(ticket);
                self.events.push_back((ticket, LeaseEvent::Refused(refusal)));
            }
        }
        self.serve_queue();
    }

    pub fn get(&self, key: VaultKey, slot: Option<u32>) -> Result<Secret, EditError> {
        let mut values =
            self.current.values(&key).filter(|value| slot.is_none_or(|slot| slot == value.slot));
        match (values.next(), values.next(), slot) {
            (Some(value), None, _) => Ok(value.secret.clone()),
            (Some(_), Some(_), _) => Err(EditError::Ambiguous(key)),
            (None, _, Some(slot)) => Err(EditError::NoSlot { key, slot }),
            (None, _, None) => Err(EditError::Empty(key)),
        }
    }

    pub(crate) fn first(&self, key: &VaultKey) -> Option<Secret> {
        self.current.values(key).next().map(|value| value.secret.clone())
    }

    pub fn list(&self) -> Vec<KeyListing> {
        let slot = |key: &VaultKey, &StoredValue { slot, version, .. }: &StoredValue| SlotListing {
            slot,
            version,
            holder: self.locks.holder(key, slot).map(Holder::to_string),
            unheard: self.marks.unreturned.get(&(key.clone(), slot)).cloned(),
            given_up: self.given_up.contains_key(&(key.clone(), slot)),
            refused: self.marks.refused.get(&(key.clone(), slot)).cloned(),
            stalled: self.stall_of_value(key, slot).cloned(),
        };
        let listing = |key: &VaultKey| KeyListing {
            key: key.clone(),
            slots: self.current.values(key).map(|value| slot(key, value)).collect(),
            waiting: self.locks.waiters(key).map(Holder::to_string).collect(),
        };
        self.current.0.keys().map(listing).collect()
    }

    fn refusal(&self, requests: &[SecretRequest]) -> Option<Refusal> {
        requests.iter().find_map(|SecretRequest { name, key, .. }| {
            let wanted = rotating(requests).filter(|request| request.key == *key).count();
            match self.current.values(key).count() {
                0 if wanted == 0 && self.may_be_empty.contains(key) => None,
                0 => Some(Refusal::Empty { name: name.clone(), key: key.clone() }),
                count => (count < wanted).then(|| Refusal::TooFew { key: key.clone(), wanted }),
            }
        })
    }

    /// Brings the ledger up to date with a write that is on disk.
    fn apply(&mut self, SecretWrite { key, vacate, insert, .. }: SecretWrite, version: i64) {
        let slots = self.current.0.entry(key.clone()).or_default();
        slots.retain(|slot, _| !vacate.contains(slot));
        let mut replaced = vacate;
        match insert {
            Some((slot, secret, Origin::Superseded)) => {
                self.note_if_given_up((key.clone(), slot), secret);
            }
            Some((slot, secret, _)) => {
                slots.insert(slot, StoredValue { slot, version, secret });
                replaced.push(slot);
            }
            None => {}
        }
        for at in replaced.into_iter().map(|slot| (key.clone(), slot)) {
            self.given_up.remove(&at);
            self.marks.handle_replaced(at);
        }
        if self.current.values(&key).next().is_none() {
            self.current.0.remove(&key);
        }
    }

    fn note_if_given_up(&mut self, at: KeySlot, later: Secret) {
        if self.current.value(&at.0, at.1).is_some_and(|it| is_given_up(&it.secret, &later)) {
            self.given_up.insert(at, later);
        }
    }

    fn free_if_saved(&mut self, ticket: Ticket) {
        if self.is_saved(Some(ticket))
            && self.claims.get(&ticket).is_some_and(|claim| claim.is_released)
            && let Some(claim) = self.claims.remove(&ticket)
            && rotating(&claim.requests).next().is_some()
        {
            self.marks.handle_unlocked(&claim);
            self.locks.release(ticket);
            self.serve_queue();
        } else {
            self.report_stalls();
        }
    }

    fn serve_queue(&mut self) {
        for decision in self.locks.decide(&self.current) {
            match decision {
                Decision::Grant(ticket, slots) => self.grant(ticket, slots),
                Decision::Wait(ticket, _) if self.stall_of_claim(ticket).is_some() => {}
                Decision::Wait(ticket, why) => {
                    self.events.push_back((ticket, LeaseEvent::Waiting(why)))
                }
                Decision::Cycle(ticket, why) => {
                    self.events.push_back((ticket, LeaseEvent::Cycle(why)))
                }
                Decision::Recall(ticket) => self.events.push_back((ticket, LeaseEvent::Recalled)),
            }
        }
        self.report_stalls();
    }

    fn grant(&mut self, ticket: Ticket, slots: Vec<u32>) {
        let Some(claim) = self.claims.get_mut(&ticket) else { return };
        let (mut slots, mut values, mut locked) = (slots.into_iter(), Values::new(), Vec::new());
        for SecretRequest { name, key, mode } in &claim.requests {
            let value = match mode {
                Mode::Fixed => self.current.values(key).next(),
                Mode::Rotating => slots.next().and_then(|slot| self.current.value(key, slot)),
            };
            let Some(StoredValue { slot, secret, .. }) = value else {
                values.insert(name.clone(), Secret::from_text(""));
                continue;
            };
            values.insert(name.clone(), secret.clone());
            if *mode == Mode::Rotating {
                let at = (key.clone(), *slot);
                self.marks.handle_locked(&at);
                locked.push(LockedValue {
                    name: name.clone(),
                    at,
                    reported: secret.clone(),
                    accepted: secret.clone(),
                    is_superseded: false,
                });
            }
        }
        claim.locked = Some(locked);
        self.events.push_back((ticket, LeaseEvent::Granted(values)));
    }
}

fn rotating(requests: &[SecretRequest]) -> impl Iterator<Item = &SecretRequest> {
    requests.iter().filter(|request| request.mode == Mode::Rotating)
}

#[cfg(test)]
mod tests;
