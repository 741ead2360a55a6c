//! What a tool offers. It is kept across restarts, so that listing needs neither its key nor its
//! program.

use std::collections::BTreeSet;
use std::sync::Arc;

use purser_mcp::notice;
use purser_wire::tags::Exchange;

use super::listing::Listing;

/// The kinds of list, each with the notification of its change.
pub(super) const LISTS: [(Exchange, &str); 4] = [
    (Exchange::ListTools, notice::TOOLS_CHANGED),
    (Exchange::ListResources, notice::RESOURCES_CHANGED),
    (Exchange::ListTemplates, notice::RESOURCES_CHANGED),
    (Exchange::ListPrompts, notice::PROMPTS_CHANGED),
];

/// What a container said of itself as it was deployed.
#[derive(Default)]
pub(super) struct Offer {
    /// In the order of [`LISTS`]. The first is always there.
    pub(super) lists: [Option<Listing>; 4],
    pub(super) instructions: Option<Arc<str>>,
    /// It has resources, and does not say when their list changes.
    pub(super) has_silent_resources: bool,
}

#[derive(Default)]
pub(super) struct Catalog {
    offer: Offer,
    /// How many changes of each list were announced.
    changes: [u64; 4],
    /// How many of those the kept list reflects.
    seen: [u64; 4],
    /// The changes that the present process has announced.
    announced: BTreeSet<&'static str>,
}

/// One list as it stands.
pub(super) struct Kept {
    pub(super) listing: Option<Listing>,
    pub(super) is_fresh: bool,
    /// To be given back with a list that is fetched from now on.
    pub(super) changes: u64,
}

fn place(exchange: Exchange) -> usize {
    LISTS.iter().position(|(list, _)| *list == exchange).unwrap_or_default()
}

impl Catalog {
    pub(super) fn is_empty(&self) -> bool {
        self.offer.lists[0].is_none()
    }

    pub(super) fn offer(&self) -> &Offer {
        &self.offer
    }

    pub(super) fn clear(&mut self) {
        self.offer = Offer::default();
    }

    /// Returns the notifications that are due.
    pub(super) fn replace(&mut self, offer: Offer) -> Vec<&'static str> {
        let old = std::mem::replace(&mut self.offer, offer);
        let items = |offer: &Offer, place: usize| offer.lists[place].clone().unwrap_or_default();
        let changed = (0..LISTS.len()).filter(|&place| {
            items(&old, place) != items(&self.offer, place)
                || (place == 0 && old.lists[0].is_none())
        });
        let mut due: Vec<_> = changed.map(|place| LISTS[place].1).collect();
        due.dedup();
        due
    }

    pub(super) fn get(&self, exchange: Exchange) -> Kept {
        let place = place(exchange);
        let (listing, changes) = (self.offer.lists[place].clone(), self.changes[place]);
        Kept { is_fresh: listing.is_some() && changes == self.seen[place], listing, changes }
    }

    pub(super) fn put(&mut self, exchange: Exchange, listing: Listing, changes: u64) {
        let place = place(exchange);
        (self.offer.lists[place], self.seen[place]) = (Some(listing), changes);
    }

    pub(super) fn notified(&mut self, method: &str) {
        for ((_, changed), changes) in LISTS.iter().zip(&mut self.changes) {
            if *changed == method {
                *changes += 1;
                self.announced.insert(changed);
            }
        }
    }

    /// A new process has taken over. Returns the notifications that are due, for the changes of
    /// the last one, which it may lack.
    pub(super) fn outdate(&mut self) -> BTreeSet<&'static str> {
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
        for list in [Exchange::ListTemplates, Exchange::ListPrompts] {
            catalog.put(list, Listing::default(), before);
        }
        assert!(!catalog.get(Exchange::ListTemplates).is_fresh);
        assert!(catalog.get(Exchange::ListPrompts).is_fresh);
    }
}
