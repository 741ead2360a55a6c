//! An open state folder: what a daemon starts from, and all that the vault's commands need.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use secrecy::SecretString;

use crate::base::config::AgentName;
use crate::base::job::JobRow;
use crate::base::store::{Store, StoreError, Tables};
use crate::base::template::Template;
use crate::resources::vault::Vault;
use crate::resources::vault::ledger::Ledger;

/// Only one process can have the folder open at a time.
pub struct StateFolder {
    pub(crate) store: Store,
    pub(crate) vault: Vault,
    pub(crate) declared: BTreeMap<AgentName, Vec<Template>>,
    pub(crate) tokens: HashMap<String, SecretString>,
    /// Each tool that has recorded definitions, with their digests.
    pub(crate) definitions: Vec<(String, Vec<u8>)>,
    /// The unfinished jobs, each with the size of its message.
    pub(crate) jobs: Vec<(JobRow, usize)>,
}

impl StateFolder {
    /// Locks and reads the folder, making it if need be, and starts the Vault actor. It blocks, so
    /// it is for start-up.
    pub fn open(state_dir: &Path, vault_key_file: &Path) -> Result<Self, StoreError> {
        let tables = Tables::open(state_dir, vault_key_file)?;
        let (secrets, declared, tokens) =
            (tables.current_secrets()?, tables.declared_services()?, tables.tokens()?);
        let ledger = Ledger::new(secrets)
            .with_marks(tables.marks()?)
            .with_later_versions(tables.later_versions()?);
        let jobs = tables.unfinished_jobs()?;
        let definitions = tables.definition_digests()?;
        let store = Store::start(tables);
        Ok(Self {
            vault: Vault::start(ledger, store.clone()),
            store,
            declared,
            tokens,
            definitions,
            jobs,
        })
    }
}
