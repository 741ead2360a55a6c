//! A connection is two channels, one each way. This opens the first, and waits for the provider to
//! open the second.

use std::cell::RefCell;
use std::collections::HashMap;

use purser_wire::tags::{Channel, Tags};
use purser_wire::{Duplex, Inflow, Responder, Scope, connection_id, next_free};
use tokio::sync::{SetOnce, oneshot};

#[derive(Default)]
pub(crate) struct Halves {
    begin: SetOnce<(Scope, Tags)>,
    last_ids: RefCell<HashMap<Channel, u32>>,
    waiting: RefCell<HashMap<(Channel, u32), oneshot::Sender<Responder>>>,
}

impl Halves {
    pub(super) fn begun(&self, scope: Scope, tags: Tags) {
        self.begin.set((scope, tags)).ok();
    }

    /// Waits for Begun, since no channel opens before it. `None` if the connection is declined.
    pub(super) async fn connect(&self, channel: Channel) -> Option<Duplex> {
        let (scope, tags) = self.begin.wait().await;
        let id = next_free(self.last_ids.borrow_mut().entry(channel).or_default(), |id| {
            self.waiting.borrow().contains_key(&(channel, id))
        });
        let (joined, second_half) = oneshot::channel();
        self.waiting.borrow_mut().insert((channel, id), joined);
        let mut inflow = Inflow::new(scope.open(tags.request(channel, &id.to_be_bytes())));
        let outflow = tokio::select! {
            outflow = second_half => outflow.ok(),
            () = inflow.declined() => None,
        };
        self.waiting.borrow_mut().remove(&(channel, id));
        Some(Duplex { inflow, outflow: outflow? })
    }

    /// Pairs a second half with its first. One whose id is unknown or already paired gets a bare
    /// finish.
    pub(crate) fn join(&self, channel: Channel, id: &[u8], half: Responder) {
        let waiting =
            connection_id(id).and_then(|id| self.waiting.borrow_mut().remove(&(channel, id)));
        if let Some(waiting) = waiting {
            waiting.send(half).ok();
        }
    }
}
