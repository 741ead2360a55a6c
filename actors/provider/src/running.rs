//! The containers that a provider runs, by id.

use std::collections::HashMap;

use tokio::sync::watch;
use uuid::Uuid;

use crate::Identity;

/// Bytes that are promised to containers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reserved {
    pub(crate) memory: u64,
    pub(crate) disk: u64,
}

struct Entry {
    owner: Identity,
    reserved: Reserved,
}

/// Every container, from its accepted request until its last process is gone.
#[derive(Clone, Default)]
pub(crate) struct RunningContainers(watch::Sender<HashMap<String, Entry>>);

impl RunningContainers {
    /// Mints an id and enters a container under it.
    pub(crate) fn enter(&self, owner: Identity, reserved: Reserved) -> Place {
        let id = Uuid::new_v4().to_string();
        self.0.send_modify(|entries| drop(entries.insert(id.clone(), Entry { owner, reserved })));
        Place { id, among: self.clone() }
    }

    pub(crate) fn contains(&self, owner: &Identity, id: &str) -> bool {
        self.0.borrow().get(id).is_some_and(|entry| entry.owner == *owner)
    }

    pub(crate) fn reserved(&self) -> Reserved {
        self.0.borrow().values().fold(Reserved::default(), |sum, entry| Reserved {
            memory: sum.memory.saturating_add(entry.reserved.memory),
            disk: sum.disk.saturating_add(entry.reserved.disk),
        })
    }

    pub(crate) async fn drained(&self) {
        self.0.subscribe().wait_for(HashMap::is_empty).await.ok();
    }
}

/// One container's place among them, which it leaves when this is dropped.
pub(crate) struct Place {
    id: String,
    among: RunningContainers,
}

impl Place {
    pub(crate) fn id(&self) -> &str {
        &self.id
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.among.0.send_modify(|entries| drop(entries.remove(&self.id)));
    }
}
