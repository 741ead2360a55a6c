//! Lets one container at a time use an SQLite database that is in WAL mode.
//!
//! Its connections share an index by mapping the `-shm` file, and a mapping on a mount is a copy. Two
//! containers would each append to the log by their own copy, and overwrite each other's commits.
//!
//! Every connection holds a shared lock on one byte of that file. A borrower's connections lock a
//! stand-in byte instead, and the lender locks the real byte exclusively for all of them. SQLite in
//! any other container then sees the database as busy.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use purser_wire::payload::fuse::op::{Lock, LockKind};
use rustix::fs::OFlags;
use rustix::io::Result;

use super::folder::{path_of, reopen};
use super::locks::fcntl;

/// SQLite's `UNIX_SHM_DMS`.
const IN_USE: Lock = Lock { kind: LockKind::Exclusive, start: 128, length: 1 };

/// Far from any byte that SQLite locks.
const STAND_IN: u64 = 1 << 40;

/// Keeps other containers out of a database until its last clone is dropped.
#[derive(Clone)]
pub(super) struct Claim {
    _locked: Rc<File>,
}

impl Claim {
    pub(super) fn take(index: &File) -> Result<Self> {
        let own = reopen(index, OFlags::RDWR)?;
        fcntl(&own, libc::F_OFD_SETLK, IN_USE)?;
        Ok(Self { _locked: own.into() })
    }
}

/// The lock to take instead, if `lock` is the one that marks a database as in use.
pub(super) fn stand_in(file: &File, lock: Lock) -> Option<Lock> {
    let is_index = || {
        fs::read_link(path_of(file)).is_ok_and(|it| it.as_os_str().as_bytes().ends_with(b"-shm"))
    };
    ((lock.start, lock.length) == (IN_USE.start, IN_USE.length) && is_index())
        .then_some(Lock { start: STAND_IN, ..lock })
}
