//! Who holds which rotating value, and who is next.
//!
//! A claim gets all its keys at once or none, and claims are served in the order in which they were
//! made. The exception is a tool's claim that a holder is waiting for: it goes first, because
//! otherwise it could wait forever. If other claims wait for that holder too, it may also take
//! values that are reserved for earlier claims.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Contention, Holder, Ticket};
use crate::base::config::{AgentName, VaultKey};

/// The slots of a key that hold a value.
pub(super) trait FilledSlots {
    fn slots(&self, key: &VaultKey) -> impl Iterator<Item = u32>;
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    /// One slot for each key asked for, in that order.
    Grant(Ticket, Vec<u32>),
    Wait(Ticket, Contention),
    Cycle(Ticket, Contention),
    Recall(Ticket),
}

struct Waiter {
    holder: Holder,
    keys: Vec<VaultKey>,
    /// Agents with a call that waits for this claim.
    blocks: Vec<AgentName>,
    /// When `blocks` last changed, by [`Locks::clock`].
    blocked_at: u64,
    told: Option<Contention>,
}

impl Waiter {
    fn needs(&self, key: &VaultKey) -> usize {
        self.keys.iter().filter(|wanted| *wanted == key).count()
    }

    fn is_blocking(&self, holder: &Holder) -> bool {
        matches!(holder, Holder::Agent(agent) if self.blocks.contains(agent))
    }
}

struct Lock {
    ticket: Ticket,
    holder: Holder,
    recalled: bool,
}

#[derive(Default)]
pub(super) struct Locks {
    queue: BTreeMap<Ticket, Waiter>,
    /// A lock outlives the value in its slot, so a key that is removed and set again stays locked.
    held: HashMap<VaultKey, BTreeMap<u32, Lock>>,
    clock: u64,
}

impl Locks {
    pub(super) fn claim(&mut self, ticket: Ticket, holder: Holder, keys: Vec<VaultKey>) {
        self.queue
            .insert(ticket, Waiter { holder, keys, blocks: Vec::new(), blocked_at: 0, told: None });
    }

    pub(super) fn blocks(&mut self, ticket: Ticket, agents: Vec<AgentName>) {
        self.clock += 1;
        if let Some(waiter) = self.queue.get_mut(&ticket) {
            (waiter.blocks, waiter.blocked_at) = (agents, self.clock);
        }
    }

    pub(super) fn release(&mut self, ticket: Ticket) {
        self.queue.remove(&ticket);
        self.held.retain(|_, locks| {
            locks.retain(|_, lock| lock.ticket != ticket);
            !locks.is_empty()
        });
    }

    pub(super) fn holder(&self, key: &VaultKey, slot: u32) -> Option<&Holder> {
        self.held.get(key)?.get(&slot).map(|lock| &lock.holder)
    }

    pub(super) fn ticket(&self, key: &VaultKey, slot: u32) -> Option<Ticket> {
        self.held.get(key)?.get(&slot).map(|lock| lock.ticket)
    }

    /// What a queued claim was last told that it waits for.
    pub(super) fn reason_to_wait(&self, ticket: Ticket) -> Option<&Contention> {
        self.queue.get(&ticket)?.told.as_ref()
    }

    /// Locks a slot for a holder that already has its value, and that cannot be recalled.
    pub(super) fn lock_for(&mut self, ticket: Ticket, holder: Holder, key: VaultKey, slot: u32) {
        self.held.entry(key).or_default().insert(slot, Lock { ticket, holder, recalled: true });
    }

    pub(super) fn waiters(&self, key: &VaultKey) -> impl Iterator<Item = &Holder> {
        self.queue.values().filter(|waiter| waiter.keys.contains(key)).map(|waiter| &waiter.holder)
    }

    /// Serves the queue as far as it can be served. Call it after every change.
    pub(super) fn decide(&mut self, filled: &impl FilledSlots) -> Vec<Decision> {
        let mut decisions = Vec::new();
        let mut order: Vec<_> = self.queue.keys().copied().collect();
        order.sort_by_cached_key(|ticket| {
            !self.all_holders().any(|holder| self.queue[ticket].is_blocking(holder))
        });

        let mut reserved: BTreeMap<VaultKey, usize> = BTreeMap::new();
        for ticket in order {
            let waiter = &self.queue[&ticket];
            let overtakes = self.holds_up_the_queue(waiter);
            let is_short = |key: &&VaultKey| {
                let reserved = reserved.get(*key).filter(|_| !overtakes).copied().unwrap_or(0);
                self.free(key, filled).count() < waiter.needs(key) + reserved
            };
            match waiter.keys.iter().find(is_short).cloned() {
                None => decisions.extend(self.grant(ticket, filled)),
                Some(short) => {
                    waiter
                        .keys
                        .iter()
                        .for_each(|key| *reserved.entry(key.clone()).or_default() += 1);
                    decisions.extend(self.keep_waiting(ticket, short));
                }
            }
        }
        for (key, wanted) in reserved {
            if self.free(&key, filled).count() < wanted {
                decisions.extend(self.recall(&key));
            }
        }
        while let Some((ticket, contention)) = self.find_cycle(filled) {
            self.blocks(ticket, Vec::new());
            decisions.push(Decision::Cycle(ticket, contention));
        }
        decisions
    }

    fn holds_up_the_queue(&self, waiter: &Waiter) -> bool {
        self.held.iter().any(|(key, locks)| {
            locks.values().any(|lock| waiter.is_blocking(&lock.holder))
                && self.waiters(key).next().is_some()
        })
    }

    fn grant(&mut self, ticket: Ticket, filled: &impl FilledSlots) -> Option<Decision> {
        let waiter = self.queue.remove(&ticket)?;
        let mut slots = Vec::new();
        for key in waiter.keys {
            let slot = self.free(&key, filled).next()?;
            let lock = Lock { ticket, holder: waiter.holder.clone(), recalled: false };
            self.held.entry(key).or_default().insert(slot, lock);
            slots.push(slot);
        }
        Some(Decision::Grant(ticket, slots))
    }

    fn keep_waiting(&mut self, ticket: Ticket, key: VaultKey) -> Option<Decision> {
        let contention = self.contention(key);
        let told = self.queue.get_mut(&ticket)?.told.replace(contention.clone());
        (told.as_ref() != Some(&contention)).then_some(Decision::Wait(ticket, contention))
    }

    fn recall(&mut self, key: &VaultKey) -> Vec<Decision> {
        let locks = self.held.get_mut(key).into_iter().flat_map(BTreeMap::values_mut);
        let newly = locks.filter_map(|lock| {
            (!std::mem::replace(&mut lock.recalled, true)).then_some(lock.ticket)
        });
        newly.map(Decision::Recall).collect()
    }

    /// The claim that closed a cycle of waits, if there is one.
    fn find_cycle(&self, filled: &impl FilledSlots) -> Option<(Ticket, Contention)> {
        let mut stuck: HashSet<_> = self
            .queue
            .iter()
            .filter(|(_, waiter)| !waiter.blocks.is_empty())
            .map(|(ticket, _)| *ticket)
            .collect();
        // A holder that waits for no stuck claim will hand its values back. So remove, one by one,
        // each claim that those values could serve. The claims that remain wait for each other.
        let blocked_key = |ticket: &Ticket, stuck: &HashSet<Ticket>| {
            let waiter = &self.queue[ticket];
            let is_stuck = |holder| stuck.iter().any(|other| self.queue[other].is_blocking(holder));
            waiter.keys.iter().find(|key| {
                let obtainable =
                    filled.slots(key).filter(|slot| !self.holder(key, *slot).is_some_and(is_stuck));
                obtainable.count() < waiter.needs(key)
            })
        };
        while let Some(servable) =
            stuck.iter().find(|ticket| blocked_key(ticket, &stuck).is_none()).copied()
        {
            stuck.remove(&servable);
        }
        let last = stuck.iter().max_by_key(|ticket| self.queue[ticket].blocked_at)?;
        Some((*last, self.contention(blocked_key(last, &stuck)?.clone())))
    }

    fn free(&self, key: &VaultKey, filled: &impl FilledSlots) -> impl Iterator<Item = u32> {
        filled.slots(key).filter(|slot| self.holder(key, *slot).is_none())
    }

    fn all_holders(&self) -> impl Iterator<Item = &Holder> {
        self.held.values().flat_map(BTreeMap::values).map(|lock| &lock.holder)
    }

    fn contention(&self, key: VaultKey) -> Contention {
        let holders = self
            .held
            .get(&key)
            .into_iter()
            .flat_map(BTreeMap::values)
            .map(|lock| lock.holder.clone());
        Contention { holders: holders.collect(), key }
    }
}
