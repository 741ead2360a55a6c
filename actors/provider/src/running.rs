//! The containers that a provider runs, by id.

use std::collections::HashMap;

use purser_wire::payload::inventory::ListedTool;
use purser_wire::payload::run::RunRequest;
use purser_wire::payload::sandbox::VolumeSource;
use purser_wire::{Client, Scope};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::Identity;
use crate::connect::Connectable;

/// The sum of the containers' ceilings, in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reserved {
    pub(crate) memory: u64,
    pub(crate) disk: u64,
}

struct Entry {
    owner: Identity,
    image: String,
    reserved: Reserved,
    volumes: Vec<VolumeSource>,
    /// Set for a tool once its id is sent.
    connectable: Option<Connectable>,
    /// The connection to its proxy, once it has one.
    proxy: Option<Client>,
}

/// Every container, from its accepted request until its last process is gone.
#[derive(Clone, Default)]
pub(crate) struct RunningContainers(watch::Sender<HashMap<String, Entry>>, CancellationToken);

impl RunningContainers {
    /// Registers a container under a new id.
    pub(crate) fn enter(&self, owner: Identity, request: &RunRequest) -> Place {
        let id = Uuid::new_v4().to_string();
        let RunRequest { memory, disk, template, sandbox, .. } = request;
        let entry = Entry {
            owner,
            image: request.image.digest.clone(),
            reserved: Reserved { memory: *memory, disk: *disk },
            volumes: sandbox.volume_sources().collect(),
            connectable: None,
            proxy: None,
        };
        self.0.send_modify(|entries| drop(entries.insert(id.clone(), entry)));
        let listing =
            ListedTool { id: id.clone(), template: template.clone(), name: sandbox.name.clone() };
        Place { id, listing, alive: watch::Sender::default(), among: self.clone() }
    }

    pub(crate) fn connectable(&self, owner: &Identity) -> Vec<Connectable> {
        let entries = self.0.borrow();
        let owned = entries.values().filter(|entry| entry.owner == *owner);
        owned.filter_map(|entry| entry.connectable.clone()).collect()
    }

    pub(crate) fn ids(&self, owner: &Identity) -> Vec<String> {
        let entries = self.0.borrow();
        entries.iter().filter(|(_, it)| it.owner == *owner).map(|(id, _)| id.clone()).collect()
    }

    /// The digests of the images that the owner's containers have.
    pub(crate) fn images(&self, owner: &Identity) -> Vec<String> {
        let entries = self.0.borrow();
        entries.values().filter(|it| it.owner == *owner).map(|it| it.image.clone()).collect()
    }

    pub(crate) fn uses_volume(&self, owner: &Identity, name: &str) -> bool {
        self.unless_volume_is_used(owner, name, || ()).is_none()
    }

    /// Runs `act` unless a container has the volume. No container can be registered, on any thread,
    /// until `act` has returned.
    pub(crate) fn unless_volume_is_used<T>(
        &self,
        owner: &Identity,
        name: &str,
        act: impl FnOnce() -> T,
    ) -> Option<T> {
        let (volume, entries) = (VolumeSource::Named(name.to_owned()), self.0.borrow());
        let is_used = entries.values().any(|it| it.owner == *owner && it.volumes.contains(&volume));
        (!is_used).then(act)
    }

    /// Tells every current and future container that the provider is shutting down.
    pub(crate) fn close(&self) {
        self.1.cancel();
    }

    pub(crate) fn contains(&self, owner: &Identity, id: &str) -> bool {
        self.0.borrow().get(id).is_some_and(|entry| entry.owner == *owner)
    }

    pub(crate) fn proxy(&self, owner: &Identity, id: &str) -> Option<Client> {
        self.0.borrow().get(id).filter(|entry| entry.owner == *owner)?.proxy.clone()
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

/// One container's registration. Dropping it removes the container from the list.
pub(crate) struct Place {
    id: String,
    listing: ListedTool,
    alive: watch::Sender<()>,
    among: RunningContainers,
}

impl Place {
    /// Lets a tool be listed and connected to.
    pub(crate) fn publish(&self, begin: Scope) {
        let connectable = Connectable::new(self.listing.clone(), begin, self.alive.subscribe());
        self.among.0.send_modify(|entries| {
            entries.entry(self.id.clone()).and_modify(|it| it.connectable = Some(connectable));
        });
    }

    /// Resolves when the provider shuts down.
    pub(crate) fn closing(&self) -> impl Future<Output = ()> + use<> {
        self.among.1.clone().cancelled_owned()
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) fn set_proxy(&self, proxy: Client) {
        self.among.0.send_modify(|entries| {
            entries.entry(self.id.clone()).and_modify(|entry| entry.proxy = Some(proxy));
        });
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.among.0.send_modify(|entries| drop(entries.remove(&self.id)));
    }
}
