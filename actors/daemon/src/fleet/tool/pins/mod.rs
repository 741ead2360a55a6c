//! The record of each tool's definitions: those that it first listed, or that the operator has last
//! approved. A tool has one record for all its agents and projects. With one for each, a server could
//! get a change accepted by showing it to a new container first.

mod record;
mod review;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use tracing::warn;

pub use self::record::{DefinitionChange, DefinitionKind};
use self::record::{Listed, Texts};
pub(super) use self::record::{Record, instructions};
pub(crate) use self::review::{Review, ReviewError};
use super::ToolStatus;
use super::listing::Digest;
use crate::base::config::Config;
use crate::base::store::{RETRY_AFTER, Store};

/// How many of a tool's ended containers are remembered for a review.
const MAX_GONE: usize = 8;

#[derive(Clone)]
pub(crate) struct Pins {
    store: Store,
    /// One for each tool that is in the config or has a record. A declared tool has none.
    tools: Arc<Mutex<HashMap<String, Pin>>>,
}

#[derive(Default)]
struct Pin {
    /// `None` until the tool has first listed its tools.
    record: Option<Arc<Record>>,
    /// What ended containers last listed. A transient tool, or a project's, has usually ended by the
    /// time of a review.
    gone: VecDeque<Listed>,
    is_configured: bool,
}

/// How one container's definitions differ from the record.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Difference {
    /// The digests of the lists that differ.
    lists: Vec<Digest>,
    /// How many definitions are new or changed, apart from those that `allow` or `deny` excludes.
    pub(super) unknown: usize,
}

impl Difference {
    pub(super) fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }
}

impl Pins {
    pub(crate) fn new(store: Store, stored: Vec<(String, Vec<u8>)>) -> Self {
        let pins = stored.into_iter().map(|(tool, digests)| {
            let record = Some(Record::decode(&digests).into());
            (tool, Pin { record, ..Pin::default() })
        });
        Self { store, tools: Arc::new(Mutex::new(pins.collect())) }
    }

    /// A tool that leaves the config keeps its record. It may only be commented out, and would
    /// otherwise come back trusted with whatever it lists then.
    pub(crate) fn configure(&self, config: &Config) {
        let mut tools = self.tools();
        for (_, pin) in tools.iter_mut().filter(|(tool, _)| !config.tools.contains_key(&***tool)) {
            *pin = Pin { record: pin.record.take(), ..Pin::default() };
        }
        for tool in config.tools.keys() {
            tools.entry(tool.to_string()).or_default().is_configured = true;
        }
    }

    /// Drops the record of a tool from memory. Returns `false`, and keeps it, if the tool is in
    /// the config.
    pub(crate) fn forget(&self, tool: &str) -> bool {
        let mut tools = self.tools();
        tools.retain(|name, pin| name != tool || pin.is_configured);
        !tools.contains_key(tool)
    }

    fn tools(&self) -> MutexGuard<'_, HashMap<String, Pin>> {
        self.tools.lock().expect("a panic aborts the process")
    }

    pub(super) fn record(&self, tool: &str) -> Option<Arc<Record>> {
        self.tools().get(tool)?.record.clone()
    }

    /// Compares a container's definitions with the record. If the tool has no record yet, they become
    /// its record.
    pub(super) fn compare(&self, status: &ToolStatus) -> Option<Difference> {
        let (definition, listed) = (&status.assignment.definition, status.listed()?);
        let tool = definition.unique_name();
        // Calls on other threads need the lock, so it is not held while a long list is compared.
        let record = self.tools().get(&tool)?.record.clone();
        let record = record.or_else(|| self.record_first(tool, &listed))?;
        Some(Difference {
            lists: record.differing(&listed).map(|(_, list)| list.digest()).collect(),
            unknown: record
                .unknown(&listed)
                .filter(|(kind, it)| definition.allows(*kind, &it.name))
                .count(),
        })
    }

    /// Makes `listed` the tool's record, unless another container set one first. Returns the record.
    fn record_first(&self, tool: String, listed: &Listed) -> Option<Arc<Record>> {
        let (record, texts) = Record::of(std::slice::from_ref(listed), &Texts::default());
        let mut tools = self.tools();
        let record = tools.get_mut(&tool)?.record.get_or_insert_with(|| {
            let record = Arc::new(record);
            actix::spawn(self.clone().save_first(tool, record.clone(), texts));
            record
        });
        Some(record.clone())
    }

    /// Keeps trying for as long as this is the tool's record. If it were lost, the next daemon would
    /// accept whatever the tool lists then.
    async fn save_first(self, tool: String, record: Arc<Record>, texts: Texts) {
        let mut has_warned = false;
        while self.record(&tool).is_some_and(|it| Arc::ptr_eq(&it, &record)) {
            let (name, record, texts) = (tool.clone(), record.clone(), texts.clone());
            let saved = self
                .store
                .run(move |tables| tables.add_definitions(&name, record.encode(), texts.encode()));
            let Err(cause) = saved.await else { return };
            if !std::mem::replace(&mut has_warned, true) {
                warn!(actor = "daemon", tool, "its definitions are not stored yet: {cause}");
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    /// Remembers what a container last listed, once its tool has been dropped.
    pub(super) fn note_gone(&self, status: &ToolStatus) {
        let mut tools = self.tools();
        let pin = tools.get_mut(&status.assignment.definition.unique_name());
        let pin = pin.filter(|pin| pin.is_configured);
        let Some((Pin { gone, .. }, listed)) = pin.zip(status.listed()) else { return };
        gone.retain(|earlier| earlier.container != listed.container);
        gone.push_front(listed);
        gone.truncate(MAX_GONE);
    }
}

impl ToolStatus {
    /// `None` until it has a list of tools of its own.
    fn listed(&self) -> Option<Listed> {
        let offer = Some(self.catalog.offer()).filter(|it| self.is_listed() && !it.is_borrowed)?;
        let lists = DefinitionKind::ALL.map(|kind| match kind.list() {
            Some(list) => self.catalog.get(list).listing,
            None => Some(offer.instructions.iter().map(|text| instructions(text)).collect()),
        });
        let scope = self.assignment.database.without_project();
        let place = self.assignment.project_path().map(|path| format!(" in {path}"));
        Some(Listed { container: format!("{scope}{}", place.unwrap_or_default()), lists })
    }
}
