//! A copy of the store, for a backup, and the checks before one is put back.

use std::path::Path;

use super::{FILE, LOG, StoreError, Tables, last_write, schema};
use crate::base::config::VaultKey;

impl Tables {
    /// Writes a consistent copy into `folder`, sealed as the original is.
    pub(crate) fn snapshot(&self, folder: &Path) -> Result<(), StoreError> {
        let path = folder.join(FILE);
        schema::private_file(&path)?;
        self.sql.execute("VACUUM INTO CAST(? AS TEXT)", [path.as_os_str().as_encoded_bytes()])?;
        Ok(())
    }
}

/// A copy of a store, in a folder of its own, whose current values have all been decrypted.
pub struct Snapshot(Tables);

impl Snapshot {
    /// The files that a store consists of. A snapshot has only the first.
    pub const FILES: [&str; 4] = [FILE, LOG, "purser.db-shm", last_write::FILE];

    /// Opens the copy in `folder`, and migrates it to the present format.
    pub fn open(folder: &Path, key_file: &Path) -> Result<Self, StoreError> {
        let path = folder.join(FILE);
        // Opening a missing or empty file would make a new store.
        if !path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
            return Err(StoreError::NotABackup);
        }
        let tables = Tables::open(folder, key_file)?;
        tables.current_secrets()?;
        tables.prevent_repeats()?;
        Ok(Self(tables))
    }

    /// The keys that have rotated in `state_dir` to a value that this copy does not have. The
    /// caller must hold that folder's lock.
    pub fn rotated_since(
        &self,
        state_dir: &Path,
        key_file: &Path,
    ) -> Result<Vec<VaultKey>, StoreError> {
        if !state_dir.join(FILE).exists() {
            return Ok(Vec::new());
        }
        let present = Tables::open_unlocked(state_dir, key_file)?;
        let mut keys = Vec::new();
        for (key, value) in present.current_secrets()? {
            let copied = self.0.secret_version(&key, value.version)?;
            let is_rotated = present
                .history(&key)?
                .iter()
                .any(|row| row.version == value.version && row.origin == super::Origin::Rotated);
            if is_rotated && copied.is_none_or(|copied| copied.secret != value.secret) {
                keys.push(key);
            }
        }
        keys.dedup();
        Ok(keys)
    }

    /// Re-encrypts the copy with the key in `key_file`, which is created if it is missing, and
    /// closes it.
    pub fn seal_under(mut self, key_file: &Path) -> Result<(), StoreError> {
        self.0.reseal_under(key_file)
    }
}
