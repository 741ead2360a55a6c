//! Disk space that the store keeps for itself, so that it can write when a tool has filled the disk.
//!
//! The space is allocated at the ends of the main file and of the write-ahead log, where SQLite
//! ignores it until it grows into it. It is never freed, so no other writer can take it.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use rusqlite::{FileControl, MAIN_DB};
use rustix::fs::{FallocateFlags, fallocate};

use super::{FILE, LOG, StoreError, Tables};

const MIB: u64 = 1 << 20;

/// The least free space in the main file: twice the largest value.
const MAIN_RESERVE: u64 = 2 * MIB;

/// The part of `MAIN_RESERVE` that only the vault may use.
const VAULTS_OWN: u64 = MAIN_RESERVE * 3 / 4;

/// Holds `LOG_PAGES`, and a transaction that stores one value of the largest size and erases another.
const LOG_RESERVE: u64 = 4 * MIB;

/// At this length SQLite merges the log into the main file, and then writes it from the start again.
const LOG_PAGES: u32 = 256;

/// Sizes in SQLite's log format.
const LOG_HEADER: u64 = 32;
const FRAME_HEADER: u64 = 24;

pub(super) struct Reserve {
    /// Closing this would drop SQLite's POSIX locks on the file, so it must outlive the connection.
    main: File,
    log: File,
    /// How many bytes of the main file are known to be allocated.
    allocated: u64,
}

impl Tables {
    /// Allocates the reserve. If the disk has no room for it, each later write tries again.
    pub(crate) fn keep_reserve(&mut self) -> Result<(), StoreError> {
        let open = |name| {
            let path = self.folder.join(name);
            File::options().write(true).open(&path).map_err(StoreError::io("open", &path))
        };
        self.reserve = Some(Reserve { log: open(LOG)?, main: open(FILE)?, allocated: 0 });
        self.sql.pragma_update(None, "wal_autocheckpoint", LOG_PAGES)?;
        self.refill_reserve()
    }

    pub(super) fn refill_reserve(&mut self) -> Result<(), StoreError> {
        self.reserve_beyond(0)
    }

    /// Allocates room for a write of this size, in addition to the full reserve.
    pub(super) fn reserve_beyond(&mut self, bytes: u64) -> Result<(), StoreError> {
        let wanted = (self.used()? + bytes + MAIN_RESERVE).next_multiple_of(MIB);
        let Some(reserve) = self.reserve.as_mut().filter(|it| it.allocated < wanted) else {
            return Ok(());
        };
        let allocate = |file, bytes| fallocate(file, FallocateFlags::empty(), 0, bytes);
        let allocated =
            allocate(&reserve.log, LOG_RESERVE).and_then(|()| allocate(&reserve.main, wanted));
        // Each merge truncates the main file to its used pages, rounded up to the chunk size.
        let length = reserve.main.metadata().map_err(StoreError::io("read", &self.folder))?.len();
        let mut chunk = length.try_into().unwrap_or(0);
        self.sql.file_control(Some(MAIN_DB), FileControl::ChunkSize(&mut chunk))?;
        allocated
            .map_err(|error| StoreError::io("reserve space in", &self.folder)(error.into()))?;
        reserve.allocated = wanted;
        Ok(())
    }

    /// As [`Self::reserve_beyond`], for a job. On a full disk, jobs may use the reserve for as long as
    /// it keeps room for a value of the largest size.
    pub(super) fn make_room(&mut self, bytes: usize) -> Result<(), StoreError> {
        let reserved = self.reserve_beyond(bytes as u64);
        let is_full = matches!(&reserved, Err(StoreError::Io { error, .. })
            if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded));
        let needed = self.used()? + bytes as u64 + VAULTS_OWN;
        let is_short = self.reserve.as_ref().is_some_and(|it| it.allocated < needed);
        if is_full && is_short { reserved } else { Ok(()) }
    }

    fn used(&self) -> Result<u64, StoreError> {
        Ok(self.pragma("page_count")? * self.pragma("page_size")?)
    }

    /// Brings the main file up to date with the log.
    pub(super) fn merge_log(&self) -> Result<(), StoreError> {
        match self.reserve {
            Some(_) => self.wal_checkpoint("RESTART").map(drop),
            None => self.merge_and_truncate_log(),
        }
    }

    /// Merges the log and frees its space. Call it only when no container is running.
    pub(crate) fn merge_and_truncate_log(&self) -> Result<(), StoreError> {
        self.wal_checkpoint("TRUNCATE").map(drop)
    }

    /// Merges the log, and erases from it every copy of a value that was deleted or re-encrypted.
    pub(super) fn merge_and_erase_log(&self) -> Result<(), StoreError> {
        self.merge_log()?;
        let Some(Reserve { log, .. }) = &self.reserve else { return Ok(()) };
        // This write changes no data, but makes SQLite restart the log from its beginning. SQLite never
        // reads past the new frames, so the rest can be zeroed.
        self.sql
            .execute_batch(&format!("PRAGMA user_version = {}", self.pragma("user_version")?))?;
        let frames = self.wal_checkpoint("RESTART")?;
        let used = LOG_HEADER + frames * (FRAME_HEADER + self.pragma("page_size")?);
        let erase = || {
            let unused = log.metadata()?.len().saturating_sub(used);
            log.write_all_at(&vec![0; unused as usize], used)?;
            log.sync_data()
        };
        erase().map_err(StoreError::io("erase", &self.folder.join(LOG)))
    }

    /// Returns how many frames the log has.
    fn wal_checkpoint(&self, mode: &str) -> Result<u64, StoreError> {
        let pragma = format!("PRAGMA wal_checkpoint({mode})");
        Ok(self.sql.query_row(&pragma, [], |row| row.get::<_, u32>(1))?.into())
    }

    fn pragma(&self, name: &str) -> Result<u64, StoreError> {
        Ok(self.sql.pragma_query_value(None, name, |row| row.get::<_, u32>(0))?.into())
    }
}
