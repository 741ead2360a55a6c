//! The vault: values, locks, and the queue of waiters.
//!
//! [`locks`] decides who holds what, [`ledger`] adds the values and what must reach the disk first,
//! [`machine`] schedules the writes, and the actor gives them a store and a mailbox.

mod actor;
mod edit;
mod lease;
pub(crate) mod ledger;
mod locks;
pub(crate) mod machine;
mod tokens;

use std::fmt;
use std::time::Duration;

use actix::{Actor, Addr, Recipient};
use purser_wire::payload::secret::{Mode, Secret};
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};

use self::actor::{Command, VaultActor};
pub(crate) use self::edit::EditError;
pub use self::edit::{Edit, Edited, MAX_VALUE};
use self::lease::Borrower;
pub(crate) use self::lease::{Lease, Notice};
pub use self::lease::{LeaseEvent, Ticket};
use self::ledger::Ledger;
pub(crate) use self::tokens::{Token, Tokens};
use crate::base::config::{AgentName, VaultKey};
use crate::base::store::{Store, StoredValue, Version};

/// How long a write-back may take before a shutdown reports that the disk refuses it.
const FLUSH_WAIT: Duration = Duration::from_secs(5);

/// How listings and marks name [`Holder::Refresh`].
pub const REFRESH: &str = "the daemon's refresh";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretRequest {
    pub name: String,
    pub key: VaultKey,
    pub mode: Mode,
}

/// The container that makes a claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    Agent(AgentName),
    /// A tool's container, by the name that messages use, such as `notes of agent editor`.
    Tool(String),
    /// The daemon itself, while it refreshes a login.
    Refresh,
    /// Whatever held a value when the last daemon died.
    Orphan,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent(name) => write!(f, "agent {name}"),
            Self::Tool(name) => write!(f, "tool {name}"),
            Self::Refresh => f.write_str(REFRESH),
            Self::Orphan => f.write_str("a container of the last daemon"),
        }
    }
}

/// An issuer's verdict on a login.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accepted,
    /// The text has the cause and the remedy.
    Refused(String),
    /// The outcome of its refresh is not known.
    MayBeSpent,
}

/// A key with no value free.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contention {
    pub key: VaultKey,
    /// Empty if the key is kept for an earlier waiter.
    pub holders: Vec<Holder>,
}

impl Contention {
    /// Those of the `blocked` agents whose calls must fail to break a cycle over this key: the ones
    /// that hold it, or all of them if none does.
    pub fn culprits(&self, mut blocked: Vec<AgentName>) -> Vec<AgentName> {
        let is_holder = |agent: &AgentName| self.holders.contains(&Holder::Agent(agent.clone()));
        if blocked.iter().any(is_holder) {
            blocked.retain(is_holder);
        }
        blocked
    }
}

impl fmt::Display for Contention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let holders: Vec<_> = self.holders.iter().map(Holder::to_string).collect();
        match holders.is_empty() {
            true => write!(f, "vault key `{}`, kept for an earlier waiter", self.key),
            false => write!(f, "vault key `{}`, held by {}", self.key, holders.join(" and ")),
        }
    }
}

/// Why a claim cannot be granted until the operator changes the vault.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "secret {name} is bound to vault key `{key}`, which is empty; store it with `purser vault set {key}`"
    )]
    Empty { name: String, key: VaultKey },
    #[error(
        "{wanted} rotating secrets are bound to vault key `{key}`, which has fewer values; add one with `purser vault add {key}`"
    )]
    TooFew { key: VaultKey, wanted: usize },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyListing {
    pub key: VaultKey,
    pub slots: Vec<SlotListing>,
    /// The containers that wait for one of them, in queue order.
    pub waiting: Vec<String>,
}

impl KeyListing {
    /// A line for each value that its issuer refuses, with the command that fixes it.
    pub fn refusals(&self) -> impl Iterator<Item = String> {
        let refused = self.slots.iter().filter_map(|slot| slot.refused.as_ref());
        refused.map(|why| format!("the login in vault key `{}` is refused: {why}", self.key))
    }
}

/// One value of a listing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotListing {
    pub slot: u32,
    pub version: i64,
    /// Who has it locked.
    pub holder: Option<String>,
    /// A holder that died without handing it back, and so may have spent it.
    pub unheard: Option<String>,
    /// A program took the tokens out of its copy, as it does when a refresh is refused.
    #[serde(default)]
    pub given_up: bool,
    /// Why its issuer refuses it, and the command that fixes that.
    #[serde(default)]
    pub refused: Option<String>,
    /// The disk that its holder waits for, with that disk's error.
    pub stalled: Option<String>,
}

/// Write-backs that are not on disk yet.
#[derive(Clone, Debug)]
pub(crate) struct Unsaved {
    pub(crate) keys: Vec<VaultKey>,
    /// The disk and its error, if a write has failed.
    pub(crate) disk: Option<String>,
}

impl fmt::Display for Unsaved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (keys, disk) = (self.keys.join("`, `"), self.disk.as_deref());
        let disk = disk.unwrap_or("the disk of the state folder, which is slow to answer");
        write!(f, "the rotation of `{keys}` is waiting for {disk}")
    }
}

#[derive(Clone)]
pub(crate) struct Vault {
    actor: Addr<VaultActor>,
    store: Store,
    edits: watch::Receiver<()>,
}

impl Vault {
    /// `ledger` must have the store's current contents.
    pub(crate) fn start(ledger: Ledger, store: Store) -> Self {
        let (edited, edits) = watch::channel(());
        Self { actor: VaultActor::start(ledger, store.clone(), edited), store, edits }
    }

    /// Asks for all of `requests` at once. The answers come as [`Notice`]s.
    pub(crate) fn claim(
        &self,
        holder: Holder,
        requests: Vec<SecretRequest>,
        notices: Recipient<Notice>,
    ) -> Lease {
        let ticket = Ticket::next();
        self.actor.do_send(Command::Claim { ticket, holder, requests, notices });
        Lease { vault: self.actor.clone(), ticket }
    }

    /// Locks a value for the daemon's own refresh, under its key's name. `None` if the key is empty.
    pub(crate) fn borrow(
        &self,
        key: &VaultKey,
    ) -> impl Future<Output = Option<(Lease, Secret)>> + use<> {
        let request =
            SecretRequest { name: key.to_string(), key: key.clone(), mode: Mode::Rotating };
        let (reply, value) = oneshot::channel();
        let notices = Borrower(Some(reply)).start().recipient();
        let lease = self.claim(Holder::Refresh, vec![request], notices);
        async { Some((lease, value.await.ok()??)) }
    }

    /// Lets containers start while this key is empty, so that one of them can log in.
    pub(crate) fn allow_empty(&self, key: VaultKey, is_allowed: bool) {
        self.actor.do_send(Command::AllowEmpty(key, is_allowed));
    }

    /// Locks, for the time `grace`, the values that were held when the last daemon died. Call it once,
    /// before any claim.
    pub(crate) fn lock_orphans(&self, grace: Duration) {
        self.actor.do_send(Command::LockOrphans(grace));
    }

    /// Changes a key, and returns once the change is on disk.
    pub(crate) async fn edit(&self, key: VaultKey, edit: Edit) -> Result<Edited, EditError> {
        self.ask(|reply| Command::Edit { key, edit, reply }).await
    }

    /// Brings back `version`, or else the newest one that is not current.
    pub(crate) async fn restore(
        &self,
        key: VaultKey,
        version: Option<i64>,
    ) -> Result<Edited, EditError> {
        let history = self.history(key.clone()).await?;
        let newest = history.iter().find(|row| !row.current).map(|row| row.version);
        let version = version.or(newest).ok_or_else(|| EditError::NothingEarlier(key.clone()))?;
        let stored = self.version(key.clone(), version).await?;
        self.edit(key, Edit::Restore { slot: stored.slot, secret: stored.secret }).await
    }

    /// A current value, or an earlier `version`.
    pub(crate) async fn get(
        &self,
        key: VaultKey,
        slot: Option<u32>,
        version: Option<i64>,
    ) -> Result<Secret, EditError> {
        match version {
            Some(version) => Ok(self.version(key, version).await?.secret),
            None => self.ask(|reply| Command::Get { key, slot, reply }).await,
        }
    }

    /// The value that a fixed secret of this key is given.
    pub(crate) async fn current(&self, key: VaultKey) -> Option<Secret> {
        self.ask(|reply| Command::Current(key, reply)).await
    }

    pub(crate) async fn history(&self, key: VaultKey) -> Result<Vec<Version>, EditError> {
        let asked = key.clone();
        let history = self.store.run(move |tables| tables.history(&asked)).await?;
        if history.is_empty() { Err(EditError::Empty(key)) } else { Ok(history) }
    }

    pub(crate) async fn list(&self) -> Vec<KeyListing> {
        self.ask(Command::List).await
    }

    /// Clears the marks of the values that have come back, and resolves when every write-back so far
    /// is on disk.
    pub(crate) async fn flush(&self) {
        self.ask(Command::Flush).await
    }

    pub(crate) async fn unsaved(&self) -> Option<Unsaved> {
        self.ask(Command::Unsaved).await
    }

    /// Flushes, and returns what is still not on disk after [`FLUSH_WAIT`].
    pub(crate) async fn try_flush(&self) -> Option<Unsaved> {
        tokio::time::timeout(FLUSH_WAIT, self.flush()).await.err()?;
        self.unsaved().await
    }

    /// The write-backs that the disk has refused, and still refuses after a few more tries.
    pub(crate) async fn stalled_writes(&self) -> Option<Unsaved> {
        self.unsaved().await?.disk?;
        self.try_flush().await
    }

    /// A receiver that is notified whenever the operator changes a key.
    pub(crate) fn edits(&self) -> watch::Receiver<()> {
        let mut edits = self.edits.clone();
        edits.mark_unchanged();
        edits
    }

    async fn version(&self, key: VaultKey, version: i64) -> Result<StoredValue, EditError> {
        let asked = key.clone();
        let stored = self.store.run(move |tables| tables.secret_version(&asked, version)).await?;
        stored.ok_or(EditError::NoVersion { key, version })
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> T {
        let (reply, answer) = oneshot::channel();
        self.actor.do_send(command(reply));
        answer.await.expect("the vault lives while it has a handle, and answers every question")
    }
}

#[cfg(test)]
mod tests;
