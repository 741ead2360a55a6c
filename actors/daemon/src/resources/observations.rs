//! Records what each entry's containers do. Repeating an observation costs only a lookup in memory.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use purser_wire::payload::egress::MAX_OBSERVATIONS;
use tracing::debug;

use crate::base::config::Config;
use crate::base::observation::Observation;
use crate::base::store::{Store, StoreError};

/// Long enough for a host name, its port and a mask.
const LONGEST_HOST: usize = 300;

pub(crate) struct Observations {
    store: Store,
    /// The observations since the daemon started, by owner.
    known: Mutex<HashMap<String, HashSet<Observation>>>,
    unsaved: Mutex<Vec<(String, Observation)>>,
    /// Allows one write at a time, so that many new hosts share a few writes and do not delay the vault.
    saving: tokio::sync::Mutex<()>,
}

/// Records the observations of one run. Those of a declared tool are recorded for its agents, since it
/// uses their `network`.
#[derive(Clone)]
pub(crate) struct Observer {
    all: Arc<Observations>,
    owners: Arc<[String]>,
}

impl Observations {
    pub(crate) fn new(store: Store) -> Arc<Self> {
        let (known, unsaved, saving) = Default::default();
        Arc::new(Self { store, known, unsaved, saving })
    }

    pub(crate) fn observer(self: &Arc<Self>, owners: Vec<String>) -> Observer {
        Observer { all: self.clone(), owners: owners.into() }
    }

    /// Stores the new observations. If that fails, the next call tries them again.
    pub(crate) async fn save(&self) -> Result<(), StoreError> {
        let _saving = self.saving.lock().await;
        let batch = std::mem::take(&mut *self.unsaved.lock());
        if batch.is_empty() {
            return Ok(());
        }
        let write = self.store.run(move |tables| (tables.add_observations(&batch), batch));
        let (written, batch) = write.await;
        written.inspect_err(|_| self.unsaved.lock().extend(batch))
    }

    /// Deletes the observations of entries and packages that the config no longer has, since a later
    /// entry of the same name may be another program.
    pub(crate) fn forget_removed(&self, config: &Config) {
        let owners = config
            .containers()
            .flat_map(|(kind, it)| [kind.path(&it.entry.name), it.image.to_string()]);
        let owners: HashSet<_> = owners.collect();
        self.known.lock().retain(|owner, _| owners.contains(owner));
        self.unsaved.lock().retain(|(owner, _)| owners.contains(owner));
        drop(self.store.run(move |tables| tables.retain_observations(&owners)));
    }
}

impl Observer {
    pub(crate) fn note(&self, mut observation: Observation) {
        if let Observation::Host(host) = &mut observation {
            host.truncate(host.floor_char_boundary(LONGEST_HOST));
        }
        for owner in self.owners.iter() {
            let mut known = self.all.known.lock();
            let known = known.entry(owner.clone()).or_default();
            if known.len() < MAX_OBSERVATIONS && known.insert(observation.clone()) {
                self.all.unsaved.lock().push((owner.clone(), observation.clone()));
                let all = self.all.clone();
                tokio::spawn(async move {
                    if let Err(cause) = all.save().await {
                        debug!(actor = "daemon", "a used host is not stored yet: {cause}");
                    }
                });
            }
        }
    }
}
