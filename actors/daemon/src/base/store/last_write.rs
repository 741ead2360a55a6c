//! A small file beside the store that names the version stored last.
//!
//! SQLite treats a damaged log as one that ends early, and an emptied file as a new one, and the
//! vault would then hand out spent tokens. So a store that lacks the version named here is refused.
//! This file is written after each commit, so it can be older than the store but never newer.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rusqlite::Connection;

use super::StoreError;

pub(super) const FILE: &str = "purser.db-last";

/// SQLite's smallest page.
const SMALLEST_STORE: u64 = 512;

/// The file's contents from before the store was opened.
pub(super) struct LastWrite {
    path: PathBuf,
    last: Option<(i64, String)>,
}

impl LastWrite {
    /// Reads the file, and refuses a store that has been truncated. A missing store is accepted,
    /// since the user must have moved it away on purpose.
    pub(super) fn read(store: &Path) -> Result<Self, StoreError> {
        let path = store.with_file_name(FILE);
        let note = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok(Self { path, last: None });
            }
            note => note.map_err(StoreError::io("read", &path))?,
        };
        if !store.try_exists().map_err(StoreError::io("read", store))? {
            fs::remove_file(&path).map_err(StoreError::io("remove", &path))?;
            return Ok(Self { path, last: None });
        }
        if store.metadata().map_err(StoreError::io("read", store))?.len() < SMALLEST_STORE {
            return Err(StoreError::Damaged { path: store.into(), why: "it was emptied".into() });
        }
        Ok(Self { path, last: parse(&String::from_utf8_lossy(&note)) })
    }

    pub(super) fn check(&self, sql: &Connection, is_empty: bool) -> Result<(), StoreError> {
        let Some((version, key)) = self.last.clone() else { return Ok(()) };
        let query = "SELECT EXISTS (SELECT 1 FROM secrets WHERE key = ? AND version >= ?)";
        if !is_empty && sql.query_row(query, (&key, version), |row| row.get(0))? {
            return Ok(());
        }
        Err(StoreError::RolledBack { note: self.path.clone(), key, version })
    }

    pub(super) fn open_for_writing(self) -> Result<LastWriteFile, StoreError> {
        let file =
            File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.path);
        Ok(LastWriteFile {
            file: file.map_err(StoreError::io("open", &self.path))?,
            path: self.path,
        })
    }
}

/// Only the first line counts, so the file can be updated with one write and no truncation.
fn parse(note: &str) -> Option<(i64, String)> {
    let (version, key) = note.split_once('\n')?.0.split_once(' ')?;
    Some((version.parse().ok()?, key.to_owned()))
}

pub(super) struct LastWriteFile {
    file: File,
    path: PathBuf,
}

impl LastWriteFile {
    /// Call it after the commit. A failure is ignored, since the version is stored either way.
    pub(super) fn record(&self, key: &str, version: i64) {
        self.file.write_all_at(format!("{version} {key}\n").as_bytes(), 0).ok();
    }

    /// Call it before versions are erased, or the store would be refused for lacking them.
    pub(super) fn clear(&self) -> Result<(), StoreError> {
        let emptied = self.file.set_len(0).and_then(|()| self.file.sync_all());
        emptied.map_err(StoreError::io("write", &self.path))
    }
}
