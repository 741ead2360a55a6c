//! A borrower's locks, held on the real files so that they also apply to this container's programs.
//!
//! Each lock owner gets its own open file description, and takes OFD locks on it. Those conflict
//! with each other and with processes' locks, as POSIX locks do.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{io, thread};

use purser_wire::payload::fuse::op::{Handle, Lock, LockKind};
use rustix::fs::{FlockOperation, OFlags, fcntl_getfl, fstat};
use rustix::io::{Errno, Result};
use rustix::time::{ClockId, clock_gettime};

use super::folder::reopen;
use super::wal::{self, Claim};

const MAX_OWNERS: usize = 4096;

/// The slowest tick of the clock that stamps files, in milliseconds.
const LONGEST_TICK: usize = 10;

/// A device, an inode and an owner.
type Key = (u64, u64, u64);

#[derive(Default)]
pub(super) struct Locks(HashMap<Key, Held>);

struct Held {
    taken_through: Handle,
    own: File,
    claim: Option<Claim>,
}

impl Locks {
    pub(super) fn set(
        &mut self,
        handle: Handle,
        file: &File,
        owner: u64,
        lock: Lock,
    ) -> Result<()> {
        let key = key(file, owner)?;
        let stand_in = wal::stand_in(file, lock);
        let lock = stand_in.unwrap_or(lock);
        if lock.kind == LockKind::Unlocked {
            return self.give_up(key, lock);
        }
        let claim = stand_in.map(|_| self.claim(key, file)).transpose()?;
        let is_full = self.0.len() >= MAX_OWNERS;
        match self.0.entry(key) {
            Entry::Occupied(place) => {
                let held = place.into_mut();
                fcntl(&held.own, libc::F_OFD_SETLK, lock)?;
                held.claim = claim.or(held.claim.take());
            }
            Entry::Vacant(_) if is_full => return Err(Errno::NOLCK),
            Entry::Vacant(place) => {
                // The owner's next lock may come through a handle with another access mode, so try
                // to open the file for both reading and writing.
                let own = reopen(file, OFlags::RDWR)
                    .or_else(|_| reopen(file, fcntl_getfl(file)? & OFlags::RWMODE))?;
                fcntl(&own, libc::F_OFD_SETLK, lock)?;
                place.insert(Held { taken_through: handle, own, claim });
            }
        }
        Ok(())
    }

    fn give_up(&mut self, key: Key, lock: Lock) -> Result<()> {
        let Entry::Occupied(held) = self.0.entry(key) else { return Ok(()) };
        wait_for_next_tick(&held.get().own);
        match (lock.start, lock.length) {
            (0, 0) => drop(held.remove()),
            _ => drop(fcntl(&held.get().own, libc::F_OFD_SETLK, lock)?),
        }
        Ok(())
    }

    /// All of a borrower's lock owners share one claim on a database.
    fn claim(&self, (device, inode, _): Key, file: &File) -> Result<Claim> {
        let mut others = self.0.iter().filter(|(key, _)| (key.0, key.1) == (device, inode));
        others.find_map(|(_, held)| held.claim.clone()).map_or_else(|| Claim::take(file), Ok)
    }

    pub(super) fn test(&self, file: &File, owner: u64, lock: Lock) -> Result<Option<Lock>> {
        let own = self.0.get(&key(file, owner)?).map_or(file, |held| &held.own);
        let found = match wal::stand_in(file, lock) {
            Some(stand_in) => Lock { kind: fcntl(own, libc::F_OFD_GETLK, stand_in)?.kind, ..lock },
            None => fcntl(own, libc::F_OFD_GETLK, lock)?,
        };
        Ok((found.kind != LockKind::Unlocked).then_some(found))
    }

    pub(super) fn close(&mut self, handle: Handle) {
        self.0.retain(|_, held| held.taken_through != handle);
    }
}

pub(super) fn flock(file: &File, kind: LockKind) -> Result<()> {
    let operation = match kind {
        LockKind::Shared => FlockOperation::NonBlockingLockShared,
        LockKind::Exclusive => FlockOperation::NonBlockingLockExclusive,
        LockKind::Unlocked => {
            wait_for_next_tick(file);
            FlockOperation::Unlock
        }
    };
    rustix::fs::flock(file, operation)
}

fn key(file: &File, owner: u64) -> Result<Key> {
    fstat(file).map(|stat| (stat.st_dev, stat.st_ino, owner))
}

/// The borrower's kernel drops its cached pages when the file's mtime changes. A write in the same
/// tick as the last one would not change it, so the next holder is kept out until that tick is over.
fn wait_for_next_tick(file: &File) {
    let Ok(stat) = fstat(file) else { return };
    for _ in 0..LONGEST_TICK {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        if (now.tv_sec, now.tv_nsec) != (stat.st_mtime, stat.st_mtime_nsec as _) {
            return;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

#[expect(unsafe_code)]
pub(super) fn fcntl(file: &File, command: libc::c_int, lock: Lock) -> Result<Lock> {
    let kind = match lock.kind {
        LockKind::Shared => libc::F_RDLCK,
        LockKind::Exclusive => libc::F_WRLCK,
        LockKind::Unlocked => libc::F_UNLCK,
    };
    let mut range = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: lock.start.try_into().map_err(|_| Errno::INVAL)?,
        l_len: lock.length.try_into().map_err(|_| Errno::INVAL)?,
        l_pid: 0,
    };
    // SAFETY: the lock commands read and write one `flock`, which outlives the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } < 0 {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    let kind = match range.l_type.into() {
        libc::F_RDLCK => LockKind::Shared,
        libc::F_WRLCK => LockKind::Exclusive,
        _ => LockKind::Unlocked,
    };
    Ok(Lock { kind, start: range.l_start.cast_unsigned(), length: range.l_len.cast_unsigned() })
}
