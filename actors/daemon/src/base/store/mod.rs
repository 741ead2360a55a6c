//! The SQLite database, and the thread that does its I/O so that no actor blocks.

mod attachments;
mod cipher;
mod databases;
mod definitions;
mod folder;
mod jobs;
mod last_write;
mod lists;
mod marks;
mod observations;
mod rekey;
mod reserve;
mod schema;
mod secrets;
mod snapshot;
mod tokens;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use rusqlite::Connection;
use tokio::sync::oneshot;

use self::cipher::Cipher;
pub(crate) use self::cipher::random;
pub(crate) use self::definitions::Pieces;
pub use self::folder::FolderLock;
pub(crate) use self::jobs::{Added, Once};
use self::last_write::{LastWrite, LastWriteFile};
pub(crate) use self::lists::{ListOwner, MAX_LISTS, StoredLists};
pub use self::marks::Mark;
use self::reserve::Reserve;
pub use self::secrets::{Origin, SecretWrite, StoredValue, Version};
pub use self::snapshot::Snapshot;

const FILE: &str = "purser.db";
const LOG: &str = "purser.db-wal";

/// The pause before a write that failed is tried again.
pub(crate) const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Why the state cannot be opened, read or written.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("another purser is using the state folder {}; stop it with `purser down`, or set another `state_dir`", .0.display())]
    InUse(PathBuf),
    #[error("cannot {action} {}: {error}", path.display())]
    Io { action: &'static str, path: PathBuf, error: io::Error },
    #[error("{} has format {found}, and this purser reads up to {known}; upgrade purser", path.display())]
    Newer { path: PathBuf, found: usize, known: usize },
    #[error("{} is damaged or is not Purser's ({why}); put back a copy with `purser restore`, or move it away to start empty", path.display())]
    Damaged { path: PathBuf, why: String },
    #[error("it has no vault; name a file that `purser backup` wrote")]
    NotABackup,
    #[error("the store has lost version {version} of `{key}`: {LOG} is damaged or gone, or {FILE} is an older copy, so rotating values may be spent; put back what is missing, use `purser restore`, or delete {} to go on with what is left", note.display())]
    RolledBack {
        /// The file that names the key and the version that were written last.
        note: PathBuf,
        key: String,
        version: i64,
    },
    #[error("{} {problem}; put back the key file that this vault was made with, or name it in `[vault] key_file`, and in the `LoadCredential=` of a service that has one", path.display())]
    WrongKey { path: PathBuf, problem: &'static str },
    #[error("the stored value of {0} is damaged; put back a copy with `purser restore`")]
    Tampered(String),
    #[error("the store failed: {0}; check the state folder's disk")]
    Sqlite(#[from] rusqlite::Error),
}

impl StoreError {
    fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io { action, path: path.to_owned(), error }
    }
}

/// The open file. Its methods block, so after start-up they run only inside [`Store::run`].
pub(crate) struct Tables {
    sql: Connection,
    cipher: Cipher,
    last_write: LastWriteFile,
    /// Only the daemon keeps one. It is declared after `sql` so that it is dropped after it.
    reserve: Option<Reserve>,
    /// The owners of revoked tokens that are not deleted yet.
    revoked: HashSet<String>,
    folder: PathBuf,
    _lock: Option<FolderLock>,
}

impl Tables {
    /// Locks the state folder and opens the file, making both if need be.
    pub(crate) fn open(state_dir: &Path, key_file: &Path) -> Result<Self, StoreError> {
        let lock = FolderLock::take(state_dir)?;
        Ok(Self { _lock: Some(lock), ..Self::open_unlocked(state_dir, key_file)? })
    }

    fn open_unlocked(state_dir: &Path, key_file: &Path) -> Result<Self, StoreError> {
        let path = state_dir.join(FILE);
        let last_write = LastWrite::read(&path)?;
        let (sql, cipher) = schema::open(&path, key_file, &last_write)?;
        Ok(Self {
            sql,
            cipher,
            last_write: last_write.open_for_writing()?,
            reserve: None,
            revoked: HashSet::new(),
            folder: state_dir.to_owned(),
            _lock: None,
        })
    }
}

type Access = Box<dyn FnOnce(&mut Tables) + Send>;

/// Runs closures on the tables, one at a time, in the order in which they were given.
#[derive(Clone)]
pub(crate) struct Store {
    accesses: mpsc::Sender<Access>,
    folder: Arc<Path>,
}

impl Store {
    pub(crate) fn start(mut tables: Tables) -> Self {
        let (accesses, queue) = mpsc::channel::<Access>();
        let folder = tables.folder.as_path().into();
        thread::spawn(move || queue.into_iter().for_each(|access| access(&mut tables)));
        Self { accesses, folder }
    }

    /// Describes the disk and its error, as text to follow the words "waiting for".
    pub(crate) fn describe_stall(&self, error: &StoreError) -> String {
        let cause = match error {
            StoreError::Sqlite(cause) => cause.to_string(),
            other => other.to_string(),
        };
        let folder = self.folder.display();
        format!(
            "the disk of the state folder {folder} ({cause}); free some space on it, or repair it"
        )
    }

    /// Queues `access` now; it runs whether or not the future is awaited.
    pub(crate) fn run<T, F>(&self, access: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Tables) -> T + Send + 'static,
    {
        let (done, result) = oneshot::channel();
        self.accesses.send(Box::new(move |tables| drop(done.send(access(tables))))).ok();
        async { result.await.expect("the store's thread outlives its handles") }
    }
}

#[cfg(test)]
mod tests;
