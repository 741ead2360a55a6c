//! The one SQLite file, and the thread that waits for the disk so that no actor has to.

mod attachments;
mod cipher;
mod databases;
mod folder;
mod marks;
mod rekey;
mod schema;
mod secrets;
mod snapshot;
mod tokens;
mod witness;

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::{io, thread};

use rusqlite::Connection;
use tokio::sync::oneshot;

use self::cipher::Cipher;
pub(crate) use self::cipher::random;
pub use self::folder::FolderLock;
pub use self::marks::Mark;
pub use self::secrets::{Origin, SecretWrite, StoredValue, Version};
pub use self::snapshot::Snapshot;
use self::witness::{Testimony, Witness};

const FILE: &str = "purser.db";
const LOG: &str = "purser.db-wal";

/// Why the state cannot be opened, read or written.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// Another process has the folder.
    #[error("another purser is using the state folder {}; stop it with `purser down`, or set another `state_dir`", .0.display())]
    InUse(PathBuf),
    /// A file or folder is out of reach.
    #[error("cannot {action} {}: {error}", path.display())]
    Io {
        /// What was tried.
        action: &'static str,
        /// On what.
        path: PathBuf,
        /// The system's answer.
        error: io::Error,
    },
    /// A later release wrote the file.
    #[error("{} has format {found}, and this purser reads up to {known}; upgrade purser", path.display())]
    Newer {
        /// The file.
        path: PathBuf,
        /// Its format version.
        found: usize,
        /// The latest that this release knows.
        known: usize,
    },
    /// The file is no store, or is damaged.
    #[error("{} is damaged or is not Purser's ({why}); put back a copy with `purser restore`, or move it away to start empty", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        why: String,
    },
    /// The file opens, and lacks what was stored last.
    #[error("the store has lost version {version} of `{key}`: {LOG} is damaged or gone, or {FILE} is an older copy, so rotating values may be spent; put back what is missing, use `purser restore`, or delete {} to go on with what is left", note.display())]
    RolledBack {
        /// The file that says so.
        note: PathBuf,
        /// The key that was written last.
        key: String,
        /// Its version.
        version: i64,
    },
    /// The vault has a key, and this is not it.
    #[error("{} {problem}; put back the key file that this vault was made with, or name it in `[vault] key_file`, and in the `LoadCredential=` of a service that has one", path.display())]
    WrongKey {
        /// The key file.
        path: PathBuf,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// A stored value fails its authentication.
    #[error("the stored value of {0} is damaged; put back a copy with `purser restore`")]
    Tampered(String),
    /// SQLite failed.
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
    witness: Witness,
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
        let testimony = Testimony::read(&path)?;
        let (sql, cipher) = schema::open(&path, key_file, &testimony)?;
        Ok(Self { sql, cipher, witness: testimony.into_witness()?, _lock: None })
    }

    /// Until the log is folded in, it holds what was overwritten, and the file alone is out of date.
    pub(crate) fn fold_log_in(&self) -> Result<(), StoreError> {
        Ok(self.sql.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
    }
}

type Job = Box<dyn FnOnce(&mut Tables) + Send>;

/// Runs jobs on the tables, one at a time, in the order in which they were given.
#[derive(Clone)]
pub(crate) struct Store(mpsc::Sender<Job>);

impl Store {
    pub(crate) fn start(mut tables: Tables) -> Self {
        let (jobs, queue) = mpsc::channel::<Job>();
        thread::spawn(move || queue.into_iter().for_each(|job| job(&mut tables)));
        Self(jobs)
    }

    /// Queues `job` now; it runs whether or not the future is awaited.
    pub(crate) fn run<T, F>(&self, job: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Tables) -> T + Send + 'static,
    {
        let (done, result) = oneshot::channel();
        self.0.send(Box::new(move |tables| drop(done.send(job(tables))))).ok();
        async { result.await.expect("the store's thread outlives its handles") }
    }
}

#[cfg(test)]
mod tests;
