//! The recorded definitions of each tool. They are sealed, as its lists are.
//!
//! A row that is damaged reads as a record of nothing, so that a pinned tool stays withheld.

use rusqlite::{OptionalExtension, Transaction};
use secrecy::SecretString;

use super::rekey::Resealing;
use super::{StoreError, Tables};

fn place(column: &str, tool: &str) -> String {
    format!("the {column} of the definitions of {tool}")
}

impl Tables {
    /// Each tool that has a record, with its digests.
    pub(crate) fn definition_digests(&self) -> Result<Vec<(String, SecretString)>, StoreError> {
        let unseal = |(tool, sealed): (String, Vec<u8>)| {
            let digests = self.cipher.unseal(&place("digests", &tool), &sealed);
            (tool, digests.unwrap_or_default())
        };
        Ok(column(&self.sql, "digests")?.into_iter().map(unseal).collect())
    }

    /// The tool's texts, and what [`set_shown`](Self::set_shown) has noted since they were written.
    pub(crate) fn definitions(
        &self,
        tool: &str,
    ) -> Result<(SecretString, Option<String>), StoreError> {
        let query = "SELECT texts, shown FROM definitions WHERE tool = ?";
        let row = self.sql.query_row(query, [tool], |row| row.try_into());
        let (sealed, shown): (Vec<u8>, _) = row.optional()?.unwrap_or_default();
        Ok((self.cipher.unseal(&place("texts", tool), &sealed).unwrap_or_default(), shown))
    }

    /// Does nothing if the tool has a record.
    pub(crate) fn add_definitions(
        &mut self,
        tool: &str,
        digests: &str,
        texts: &str,
    ) -> Result<(), StoreError> {
        self.insert_definitions("IGNORE", tool, digests, texts)
    }

    pub(crate) fn replace_definitions(
        &mut self,
        tool: &str,
        digests: &str,
        texts: &str,
    ) -> Result<(), StoreError> {
        self.insert_definitions("REPLACE", tool, digests, texts)
    }

    fn insert_definitions(
        &mut self,
        on_conflict: &str,
        tool: &str,
        digests: &str,
        texts: &str,
    ) -> Result<(), StoreError> {
        let digests = self.cipher.seal(&place("digests", tool), digests);
        let texts = self.cipher.seal(&place("texts", tool), texts);
        self.reserve_beyond(2 * (digests.len() + texts.len()) as u64)?;
        let insert = format!("INSERT OR {on_conflict} INTO definitions VALUES (?, NULL, ?, ?)");
        self.sql.execute(&insert, (tool, digests, texts))?;
        Ok(())
    }

    pub(crate) fn set_shown(&self, tool: &str, shown: Option<String>) -> Result<(), StoreError> {
        let update = "UPDATE definitions SET shown = ? WHERE tool = ?";
        match self.sql.execute(update, (shown, tool))? {
            0 => Err(rusqlite::Error::QueryReturnedNoRows.into()),
            _ => Ok(()),
        }
    }

    pub(crate) fn delete_definitions(&self, tool: &str) -> Result<(), StoreError> {
        self.sql.execute("DELETE FROM definitions WHERE tool = ?", [tool])?;
        Ok(())
    }
}

fn column(sql: &rusqlite::Connection, name: &str) -> rusqlite::Result<Vec<(String, Vec<u8>)>> {
    let mut query = sql.prepare(&format!("SELECT tool, {name} FROM definitions"))?;
    query.query_map([], |row| row.try_into())?.collect()
}

pub(super) fn reseal(change: &Transaction, keys: &Resealing) -> Result<(), StoreError> {
    for name in ["digests", "texts"] {
        for (tool, sealed) in column(change, name)? {
            let sealed = keys.reseal(&place(name, &tool), &sealed).unwrap_or_default();
            let update = format!("UPDATE definitions SET {name} = ? WHERE tool = ?");
            change.execute(&update, (sealed, tool))?;
        }
    }
    Ok(())
}
