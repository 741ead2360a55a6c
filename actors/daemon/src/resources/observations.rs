//! Records what each entry's containers do. One that is known costs a lookup in memory.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use purser_wire::payload::egress::MAX_OBSERVATIONS;
use tokio::sync::Mutex;
use tracing::debug;

use crate::base::config::Config;
use crate::base::observation::Observation;
use crate::base::store::{Store, StoreError};

/// A name, its port and a mask.
const LONGEST_HOST: usize = 300;

pub(crate) struct Observations {
    store: Store,
    /// Those since the daemon started, by owner.
    known: RefCell<HashMap<String, HashSet<Observation>>>,
    unsaved: RefCell<Vec<(String, Observation)>>,
    /// A flood of new hosts then shares a few writes, and does not delay the vault's.
    saving: Mutex<()>,
}

/// Records for one run. A declared tool's owners are its agents, since it has their network.
#[derive(Clone)]
pub(crate) struct Observer {
    all: Rc<Observations>,
    owners: Rc<[String]>,
}

impl Observations {
    pub(crate) fn new(store: Store) -> Rc<Self> {
        let (known, unsaved, saving) = Default::default();
        Rc::new(Self { store, known, unsaved, saving })
    }

    pub(crate) fn observer(self: &Rc<Self>, owners: Vec<String>) -> Observer {
        Observer { all: self.clone(), owners: owners.into() }
    }

    /// If this fails, the next call writes the same ones.
    pub(crate) async fn save(&self) -> Result<(), StoreError> {
        let _saving = self.saving.lock().await;
        let batch = self.unsaved.take();
        if batch.is_empty() {
            return Ok(());
        }
        let write = self.store.run(move |tables| (tables.add_observations(&batch), batch));
        let (written, batch) = write.await;
        written.inspect_err(|_| self.unsaved.borrow_mut().extend(batch))
    }

    /// A later entry of the same name may be another program.
    pub(crate) fn forget_removed(&self, Config { tools, agents, .. }: &Config) {
        let tools = tools.values().map(|tool| ("tools", &tool.container));
        let agents = agents.values().filter_map(|it| Some(("agents", it.container.as_ref()?)));
        let owners = tools
            .chain(agents)
            .flat_map(|(kind, it)| [format!("{kind}.{}", it.entry.name), it.image.to_string()]);
        let owners: HashSet<_> = owners.collect();
        self.known.borrow_mut().retain(|owner, _| owners.contains(owner));
        self.unsaved.borrow_mut().retain(|(owner, _)| owners.contains(owner));
        drop(self.store.run(move |tables| tables.retain_observations(&owners)));
    }
}

impl Observer {
    pub(crate) fn note(&self, mut observation: Observation) {
        if let Observation::Host(host) = &mut observation {
            host.truncate(host.floor_char_boundary(LONGEST_HOST));
        }
        for owner in self.owners.iter() {
            let mut known = self.all.known.borrow_mut();
            let known = known.entry(owner.clone()).or_default();
            if known.len() < MAX_OBSERVATIONS && known.insert(observation.clone()) {
                self.all.unsaved.borrow_mut().push((owner.clone(), observation.clone()));
                let all = self.all.clone();
                actix::spawn(async move {
                    if let Err(cause) = all.save().await {
                        debug!(actor = "daemon", "a used host is not stored yet: {cause}");
                    }
                });
            }
        }
    }
}
