//! What a tool offers. It is cached across restarts, so that a client can list it without
//! locking a secret or waking the program.

use std::collections::BTreeSet;
use std::sync::Arc;

use purser_mcp::notice;
use purser_wire::tags::Exchange;
use serde::{Deserialize, Serialize};

use super::listing::Listing;

/// The kinds of list, each with the notification of its change.
pub(super) const LISTS: [(Exchange, &str); 4] = [
    (Exchange::ListTools, notice::TOOLS_CHANGED),
    (Exchange::ListResources, notice::RESOURCES_CHANGED),
    (Exchange::ListTemplates, notice::RESOURCES_CHANGED),
    (Exchange::ListPrompts, notice::PROMPTS_CHANGED),
];

/// The lists and instructions that a container gave when it started.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Offer {
    /// In the order of [`LISTS`]. The first is always there.
    pub(super) lists: [Option<Listing>; 4],
    pub(super) instructions: Option<Arc<str>>,
    /// The tool has resources, but sends no notification when their list changes.
    pub(super) has_silent_resources: bool,
    /// The offer came from another project, and is used only until this container has given its own.
    #[serde(skip)]
    pub(super) is_borrowed: bool,
}

#[derive(Clone, Default)]
pub(super) struct Catalog {
    offer: Offer,
    /// How many changes of each list were announced.
    changes: [u64; 4],
    /// How many of those the cached list reflects.
    seen: [u64; 4],
    /// The changes that the current process has announced.
    announced: BTreeSet<&'static str>,
    /// The lists were dropped while the container kept running, so a request for one may wake the
    /// program.
    pub(super) was_dropped: bool,
}

/// One list from the cache.
pub(super) struct Cached {
    pub(super) listing: Option<Listing>,
    pub(super) is_fresh: bool,
    /// Pass this to [`Catalog::put`] with a list that is fetched after this was read.
    pub(super) changes: u64,
}

/// A list that the program has given.
pub(super) struct Fetched {
    pub(super) exchange: Exchange,
    pub(super) listing: Listing,
    /// The value of [`Cached::changes`] before the list was requested.
    pub(super) changes: u64,
}

fn index(exchange: Exchange) -> usize {
    LISTS.iter().position(|(list, _)| *list == exchange).unwrap_or_default()
}

impl Catalog {
    pub(super) fn offer(&self) -> &Offer {
        &self.offer
    }

    pub(super) fn clear(&mut self) {
        self.offer = Offer::default();
    }

    /// Drops the lists, and returns the notifications for those that had items.
    pub(super) fn drop_lists(&mut self) -> Vec<&'static str> {
        let due = self.replace(Offer { lists: Default::default(), ..self.offer.clone() });
        self.was_dropped = true;
        due
    }

    /// Returns the notifications for the lists that differ.
    pub(super) fn replace(&mut self, offer: Offer) -> Vec<&'static str> {
        let old = std::mem::replace(&mut self.offer, offer);
        self.was_dropped = false;
        let items = |offer: &Offer, index: usize| offer.lists[index].clone().unwrap_or_default();
        let changed = (0..LISTS.len()).filter(|&index| {
            items(&old, index) != items(&self.offer, index)
                || (index == 0 && old.lists[0].is_none())
        });
        let mut due: Vec<_> = changed.map(|index| LISTS[index].1).collect();
        due.dedup();
        due
    }

    pub(super) fn get(&self, exchange: Exchange) -> Cached {
        let index = index(exchange);
        let (listing, changes) = (self.offer.lists[index].clone(), self.changes[index]);
        Cached { is_fresh: listing.is_some() && changes == self.seen[index], listing, changes }
    }

    /// Returns the list's notification if it differs from the cached one.
    pub(super) fn put(
        &mut self,
        Fetched { exchange, listing, changes }: Fetched,
    ) -> Option<&'static str> {
        let index = index(exchange);
        self.seen[index] = changes;
        let old = self.offer.lists[index].replace(listing);
        (old != self.offer.lists[index]).then_some(LISTS[index].1)
    }

    pub(super) fn notified(&mut self, method: &str) {
        for ((_, changed), changes) in LISTS.iter().zip(&mut self.changes) {
            if *changed == method {
                *changes += 1;
                self.announced.insert(changed);
            }
        }
    }

    /// Marks every list stale, because the program was started again. Returns the notifications
    /// for the lists that the old process had changed, since those changes may be lost.
    pub(super) fn invalidate(&mut self) -> BTreeSet<&'static str> {
        self.changes.iter_mut().for_each(|changes| *changes += 1);
        std::mem::take(&mut self.announced)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_that_is_announced_during_a_fetch_leaves_the_list_stale() {
        let mut catalog = Catalog::default();
        let before = catalog.get(Exchange::ListTemplates).changes;
        catalog.notified(notice::RESOURCES_CHANGED);
        for exchange in [Exchange::ListTemplates, Exchange::ListPrompts] {
            catalog.put(Fetched { exchange, listing: Listing::default(), changes: before });
        }
        assert!(!catalog.get(Exchange::ListTemplates).is_fresh);
        assert!(catalog.get(Exchange::ListPrompts).is_fresh);
    }
}
