//! Changing the vault's key. No key is ever erased, and after a crash at any step the vault opens.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rusqlite::Transaction;
use secrecy::zeroize::Zeroizing;

use super::cipher::Cipher;
use super::{StoreError, Tables, definitions, jobs, lists, schema, secrets, tokens};

/// Decrypts with the old key, and encrypts with the new one.
pub(super) struct Resealing<'a> {
    old: &'a Cipher,
    new: &'a Cipher,
}

impl Resealing<'_> {
    pub(super) fn reseal(&self, place: &str, sealed: &[u8]) -> Result<Vec<u8>, StoreError> {
        Ok(self.new.seal_bytes(place, &Zeroizing::new(self.old.unseal_bytes(place, sealed)?)))
    }
}

type Reseal = fn(&Transaction, &Resealing) -> Result<(), StoreError>;

/// One for each table that has sealed values.
const TABLES: &[Reseal] = &[
    schema::reseal,
    secrets::reseal,
    tokens::reseal,
    lists::reseal,
    definitions::reseal,
    jobs::reseal,
];

impl Tables {
    /// Re-encrypts everything with a new key, which replaces the one in `key_file`. Returns the
    /// file that now has the old key.
    pub(crate) fn renew_key(&mut self, key_file: &Path) -> Result<PathBuf, StoreError> {
        schema::checked_cipher(&self.sql, key_file)?;
        self.reseal_under(&pending(key_file))?;
        put_in_place(key_file)
    }

    /// Re-encrypts everything with the key in `key_file`, which is created if it is missing.
    pub(crate) fn reseal_under(&mut self, key_file: &Path) -> Result<(), StoreError> {
        let new = Cipher::read_or_create(key_file)?;
        let change = self.sql.transaction()?;
        let resealing = Resealing { old: &self.cipher, new: &new };
        TABLES.iter().try_for_each(|reseal| reseal(&change, &resealing))?;
        change.commit()?;
        self.cipher = new;
        self.merge_and_erase_log()
    }
}

/// The file that holds the new key until everything is sealed under it.
pub(super) fn pending(key_file: &Path) -> PathBuf {
    key_file.with_added_extension("next")
}

/// Moves the pending key to `key_file`. Returns the file that now has the old key.
pub(super) fn put_in_place(key_file: &Path) -> Result<PathBuf, StoreError> {
    let old = (1..)
        .map(|count| key_file.with_added_extension(format!("old-{count}")))
        .find(|old| !old.exists())
        .expect("some number is unused");
    let put = || {
        fs::copy(key_file, &old)?;
        File::open(&old)?.sync_all()?;
        fs::rename(pending(key_file), key_file)?;
        File::open(key_file.parent().unwrap_or(key_file))?.sync_all()
    };
    put().map_err(StoreError::io("replace", key_file)).map(|()| old)
}
