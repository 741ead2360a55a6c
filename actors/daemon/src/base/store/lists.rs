//! The last lists of each tool. They are encrypted, because a server may put a secret in a URI.
//!
//! Losing a row costs only a start of its tool, so no write here may use the vault's reserve.

use rusqlite::{OptionalExtension, Transaction};
use secrecy::{ExposeSecret, SecretString};

use super::rekey::Resealing;
use super::{StoreError, Tables};
use crate::base::config::VaultKey;

/// The most that one row holds. A transaction that replaces it fits the reserve of the log.
pub(crate) const MAX_LISTS: usize = 1 << 20;

/// Past either of these, the rows that were written first are deleted.
const MAX_TOTAL: i64 = 32 << 20;
const MAX_ROWS: i64 = 1024;

/// Whose lists a row holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ListOwner {
    pub(crate) tool: String,
    /// Says which agents share the container. It has the form of a database scope.
    pub(crate) scope: String,
    /// Empty if the container has no project.
    pub(crate) project: String,
}

impl ListOwner {
    fn columns(&self) -> (&str, &str, &str) {
        (&self.tool, &self.scope, &self.project)
    }

    fn place(&self) -> String {
        format!("the lists of {:?}", self.columns())
    }
}

pub(crate) struct StoredLists {
    /// The project of the container that gave them.
    pub(crate) project: String,
    pub(crate) json: SecretString,
}

impl Tables {
    /// Whether the tool has lists in this scope, for any project and definition.
    pub(crate) fn has_lists(&self, owner: &ListOwner) -> Result<bool, StoreError> {
        let query = "SELECT EXISTS (SELECT 1 FROM lists WHERE tool = ? AND scope = ?)";
        Ok(self.sql.query_row(query, [&owner.tool, &owner.scope], |row| row.get(0))?)
    }

    /// The lists of this definition: those of the owner's project, or else the latest of another.
    pub(crate) fn lists(
        &self,
        owner: &ListOwner,
        definition: &str,
    ) -> Result<Option<StoredLists>, StoreError> {
        let query =
            "SELECT project, sealed FROM lists WHERE tool = ? AND scope = ? AND definition = ?
                     ORDER BY project = ? DESC, rowid DESC LIMIT 1";
        let params = (&owner.tool, &owner.scope, definition, &owner.project);
        let row = self.sql.query_row(query, params, |row| <(String, Vec<u8>)>::try_from(row));
        let Some((project, sealed)) = row.optional()? else { return Ok(None) };
        let owner = ListOwner { project, ..owner.clone() };
        let json = self.cipher.unseal(&owner.place(), &sealed)?;
        Ok(Some(StoredLists { project: owner.project, json }))
    }

    /// Replaces the owner's lists. If the new ones are too large, only deletes the old ones.
    pub(crate) fn put_lists(
        &mut self,
        owner: &ListOwner,
        definition: &str,
        json: &str,
    ) -> Result<(), StoreError> {
        let is_same =
            |it: StoredLists| it.project == owner.project && it.json.expose_secret() == json;
        if self.lists(owner, definition).ok().flatten().is_some_and(is_same) {
            return Ok(());
        }
        let delete = "DELETE FROM lists WHERE tool = ? AND scope = ? AND project = ?";
        self.sql.execute(delete, owner.columns())?;
        if json.len() > MAX_LISTS {
            return Ok(());
        }
        let (tool, scope, project) = owner.columns();
        let sealed = self.cipher.seal(&owner.place(), json);
        self.reserve_beyond(2 * sealed.len() as u64)?;
        let insert = "INSERT INTO lists VALUES (?, ?, ?, ?, ?)";
        self.sql.execute(insert, (tool, scope, project, definition, sealed))?;
        let evict = "DELETE FROM lists WHERE rowid = (SELECT min(rowid) FROM lists)
                     AND (SELECT sum(length(sealed)) > ? OR count(*) > ? FROM lists)";
        while self.sql.execute(evict, [MAX_TOTAL, MAX_ROWS])? > 0 {}
        Ok(())
    }

    /// Deletes the rows for which `keep` is false, each in a transaction of its own.
    pub(crate) fn retain_lists(&self, keep: impl Fn(&ListOwner) -> bool) -> Result<(), StoreError> {
        for (row, _) in owners(&self.sql)?.iter().filter(|(_, owner)| !keep(owner)) {
            self.sql.execute("DELETE FROM lists WHERE rowid = ?", [row])?;
        }
        Ok(())
    }

    /// Text that changes when the operator sets, captures or empties the key, and not at a rotation.
    pub(crate) fn last_edit(&self, key: &VaultKey) -> Result<String, StoreError> {
        let query = "SELECT format('%d %s', total(is_current),
                         max(iif(origin IN ('set', 'restored', 'captured'),
                             format('%020d %d', version, written_at), '')))
                     FROM secrets WHERE key = ?";
        Ok(self.sql.query_row(query, [&**key], |row| row.get(0))?)
    }
}

fn owners(sql: &rusqlite::Connection) -> rusqlite::Result<Vec<(i64, ListOwner)>> {
    let mut query = sql.prepare("SELECT rowid, tool, scope, project FROM lists")?;
    let rows = query.query_map([], |row| {
        let (id, tool, scope, project) = row.try_into()?;
        Ok((id, ListOwner { tool, scope, project }))
    })?;
    rows.collect()
}

pub(super) fn reseal(change: &Transaction, keys: &Resealing) -> Result<(), StoreError> {
    for (id, owner) in owners(change)? {
        let query = "SELECT sealed FROM lists WHERE rowid = ?";
        let sealed: Vec<u8> = change.query_row(query, [id], |row| row.get(0))?;
        // A damaged list must not keep the vault from getting a new key.
        match keys.reseal(&owner.place(), &sealed) {
            Ok(new) => change.execute("UPDATE lists SET sealed = ? WHERE rowid = ?", (new, id))?,
            Err(_) => change.execute("DELETE FROM lists WHERE rowid = ?", [id])?,
        };
    }
    Ok(())
}
