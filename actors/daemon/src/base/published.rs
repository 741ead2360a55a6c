//! A value that its owner changes, and that any thread can read and wait on.
//!
//! A reader gets a snapshot, and holds no lock while it uses that. So it may read other values
//! meanwhile, in any order, with no risk of a deadlock.

use std::sync::Arc;

use tokio::sync::watch;

/// Clones change the same value.
#[derive(Clone, Default)]
pub(crate) struct Publisher<T>(watch::Sender<Arc<T>>);

#[derive(Clone)]
pub(crate) struct Subscriber<T>(watch::Receiver<Arc<T>>);

impl<T: Clone> Publisher<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(watch::Sender::new(value.into()))
    }

    pub(crate) fn get(&self) -> Arc<T> {
        self.0.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> Subscriber<T> {
        Subscriber(self.0.subscribe())
    }

    /// Readers block until `change` returns, so a caller that gets its reply from inside `change` reads
    /// the new value.
    pub(crate) fn modify(&self, change: impl FnOnce(&mut T)) {
        self.0.send_modify(|value| change(Arc::make_mut(value)));
    }

    /// The same, but wakes the subscribers only if `change` returns `true`.
    pub(crate) fn modify_and_wake_if(&self, change: impl FnOnce(&mut T) -> bool) {
        self.0.send_if_modified(|value| change(Arc::make_mut(value)));
    }
}

impl<T> PartialEq for Publisher<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.same_channel(&other.0)
    }
}

impl<T> Subscriber<T> {
    pub(crate) fn get(&self) -> Arc<T> {
        self.0.borrow().clone()
    }

    /// The value after its next change. `None` once every publisher is gone.
    pub(crate) async fn next(&mut self) -> Option<Arc<T>> {
        self.0.changed().await.ok().map(|()| self.get())
    }

    /// Waits until `find` finds something. `None` once every publisher is gone.
    pub(crate) async fn find<F>(&mut self, mut find: impl FnMut(&T) -> Option<F>) -> Option<F> {
        loop {
            let value = self.0.borrow_and_update().clone();
            if let Some(found) = find(&value) {
                return Some(found);
            }
            drop(value);
            self.0.changed().await.ok()?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_neither_delays_a_change_nor_shows_it() {
        let publisher = Publisher::new(1);
        let (subscriber, before) = (publisher.subscribe(), publisher.get());
        publisher.modify(|value| *value = 2);
        assert_eq!((*before, *subscriber.get()), (1, 2));
    }
}
