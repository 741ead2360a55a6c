//! The vault's table. A key has numbered slots, one for each value that it holds; each write to any
//! of them is the key's next version.

use std::fmt;

use purser_wire::payload::secret::Secret;
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{OptionalExtension, Transaction, params};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};

use super::rekey::Resealing;
use super::{StoreError, Tables};
use crate::base::config::VaultKey;

/// How many versions of each slot are kept. The current one is kept however old it is.
const VERSIONS_KEPT: u32 = 10;

/// Who wrote a version, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// The operator stored it.
    Set,
    /// The operator brought an earlier version back.
    Restored,
    /// A program logged in, and the operator had asked to capture that login.
    Captured,
    /// A container handed it back, or the daemon refreshed it.
    Rotated,
    /// A container returned it, but it was stored only in the history: the operator had changed the
    /// key, or the program had removed its tokens from the value.
    Superseded,
}

impl Origin {
    fn as_str(self) -> &'static str {
        match self {
            Self::Set => "set",
            Self::Restored => "restored",
            Self::Captured => "captured",
            Self::Rotated => "rotated",
            Self::Superseded => "superseded",
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromSql for Origin {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_value(value.as_str()?.into()).map_err(FromSqlError::other)
    }
}

/// One row of a key's history, without its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub version: i64,
    /// Which of the key's values it is a version of.
    pub slot: u32,
    pub current: bool,
    /// Who wrote the version, and why.
    pub origin: Origin,
    /// When, in seconds since 1970.
    pub written_at: i64,
}

#[derive(Clone, Debug)]
pub struct StoredValue {
    pub slot: u32,
    pub version: i64,
    pub secret: Secret,
}

/// One transaction on one key.
#[derive(Clone, Debug)]
pub struct SecretWrite {
    pub key: VaultKey,
    /// Slots that stop having a current value.
    pub vacate: Vec<u32>,
    /// A new version for a slot, current unless it is [`Origin::Superseded`].
    pub insert: Option<(u32, Secret, Origin)>,
    /// Whether the history of the key's vacant slots is erased.
    pub purge: bool,
}

impl Tables {
    pub(crate) fn current_secrets(&self) -> Result<Vec<(VaultKey, StoredValue)>, StoreError> {
        self.secrets_where("is_current")
    }

    /// The versions that are newer than their slot's current one, and so are only in the history.
    /// Oldest first.
    pub(crate) fn later_versions(&self) -> Result<Vec<(VaultKey, StoredValue)>, StoreError> {
        self.secrets_where(
            "version > (SELECT version FROM secrets WHERE key = s.key AND slot = s.slot AND is_current)",
        )
    }

    fn secrets_where(
        &self,
        condition: &'static str,
    ) -> Result<Vec<(VaultKey, StoredValue)>, StoreError> {
        let mut query = self.sql.prepare(&format!(
            "SELECT key, slot, version, sealed FROM secrets s WHERE {condition} ORDER BY key, version"
        ))?;
        let rows = query.query_map([], |row| <(String, u32, i64, Vec<u8>)>::try_from(row))?;
        rows.map(|row| {
            let (key, slot, version, sealed) = row?;
            let key = key.parse().map_err(|_| StoreError::Tampered(format!("{key:?}")))?;
            let secret = self.unseal_secret(&key, version, &sealed)?;
            Ok((key, StoredValue { slot, version, secret }))
        })
        .collect()
    }

    /// The newest first.
    pub(crate) fn history(&self, key: &VaultKey) -> Result<Vec<Version>, StoreError> {
        let mut query = self.sql.prepare(
            "SELECT version, slot, is_current, origin, written_at FROM secrets WHERE key = ? ORDER BY version DESC",
        )?;
        let rows = query.query_map([&**key], |row| {
            let (version, slot, current, origin, written_at) = row.try_into()?;
            Ok(Version { version, slot, current, origin, written_at })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    pub(crate) fn secret_version(
        &self,
        key: &VaultKey,
        version: i64,
    ) -> Result<Option<StoredValue>, StoreError> {
        let query = "SELECT slot, sealed FROM secrets WHERE key = ? AND version = ?";
        let row = self
            .sql
            .query_row(query, params![&**key, version], |row| <(u32, Vec<u8>)>::try_from(row));
        let Some((slot, sealed)) = row.optional()? else { return Ok(None) };
        Ok(Some(StoredValue { slot, version, secret: self.unseal_secret(key, version, &sealed)? }))
    }

    /// Returns the number of the inserted version, once it is on disk.
    pub(crate) fn write_secret(&mut self, write: &SecretWrite) -> Result<i64, StoreError> {
        let key = &*write.key;
        if write.purge {
            self.last_write.clear()?;
        }
        let change = self.sql.transaction()?;
        let run =
            |sql, params: &[&dyn rusqlite::ToSql]| change.prepare_cached(sql)?.execute(params);
        let next = "SELECT coalesce(max(version), 0) + 1 FROM secrets WHERE key = ?";
        let version: i64 = change.prepare_cached(next)?.query_row([key], |row| row.get(0))?;

        let replaced = write.insert.iter().filter(|(_, _, origin)| *origin != Origin::Superseded);
        for slot in write.vacate.iter().chain(replaced.map(|(slot, ..)| slot)) {
            run(
                "UPDATE secrets SET is_current = 0 WHERE key = ? AND slot = ? AND is_current",
                params![key, slot],
            )?;
        }
        if let Some((slot, secret, origin)) = &write.insert {
            let sealed = self.cipher.seal(&place(&write.key, version), secret.expose_json());
            run(
                "INSERT INTO secrets VALUES (?, ?, ?, ?, ?, unixepoch(), ?)",
                params![key, version, slot, *origin != Origin::Superseded, origin.as_str(), sealed],
            )?;
            run(
                "DELETE FROM secrets WHERE key = ?1 AND slot = ?2 AND NOT is_current AND version NOT IN
                 (SELECT version FROM secrets WHERE key = ?1 AND slot = ?2 ORDER BY version DESC LIMIT ?3)",
                params![key, slot, VERSIONS_KEPT],
            )?;
        }
        if write.purge {
            run(
                "DELETE FROM secrets WHERE key = ?1 AND slot NOT IN
                 (SELECT slot FROM secrets WHERE key = ?1 AND is_current)",
                params![key],
            )?;
        }
        change.commit()?;
        if write.insert.is_some() && !write.purge {
            self.last_write.record(key, version);
        }
        // On a full disk this fails, and the next write tries again.
        self.refill_reserve().ok();
        Ok(version)
    }

    /// As [`Self::write_secret`], for an operator's edit, which goes into the main file at once.
    pub(crate) fn edit_secret(&mut self, write: &SecretWrite) -> Result<i64, StoreError> {
        let version = self.write_secret(write)?;
        if write.purge {
            self.merge_and_erase_log()?;
        } else {
            // The edit is safe in the log if this fails.
            self.merge_log().ok();
        }
        Ok(version)
    }

    fn unseal_secret(
        &self,
        key: &VaultKey,
        version: i64,
        sealed: &[u8],
    ) -> Result<Secret, StoreError> {
        let place = place(key, version);
        let json = self.cipher.unseal(&place, sealed)?;
        Secret::from_json(json.expose_secret().as_bytes()).ok_or(StoreError::Tampered(place))
    }
}

pub(super) fn reseal(change: &Transaction, keys: &Resealing) -> Result<(), StoreError> {
    let mut query = change.prepare("SELECT key, version, sealed FROM secrets")?;
    let rows = query.query_map([], |row| <(String, i64, Vec<u8>)>::try_from(row))?;
    for (key, version, sealed) in rows.collect::<Result<Vec<_>, _>>()? {
        let sealed = keys.reseal(&place(&key, version), &sealed)?;
        let update = "UPDATE secrets SET sealed = ? WHERE key = ? AND version = ?";
        change.execute(update, (sealed, key, version))?;
    }
    Ok(())
}

fn place(key: &str, version: i64) -> String {
    format!("vault key `{key}`, version {version}")
}
