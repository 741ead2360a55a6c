//! Records which values are held by containers, so that the next daemon knows after a crash.

use rusqlite::params;

use super::{StoreError, Tables};
use crate::base::config::VaultKey;

/// The stored record of who holds one of a key's values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    pub key: VaultKey,
    pub slot: u32,
    /// The holder that has the value, or that ended without returning it.
    pub unheard: Option<String>,
    /// Whether the value is locked.
    pub is_out: bool,
    /// Why the value's issuer refuses it, and the remedy.
    pub refused: Option<String>,
}

impl Tables {
    pub(crate) fn marks(&self) -> Result<Vec<Mark>, StoreError> {
        let mut query =
            self.sql.prepare("SELECT key, slot, unheard, is_out, refused FROM marks")?;
        let rows = query.query_map([], |row| <(String, _, _, _, _)>::try_from(row))?;
        rows.map(|row| {
            let (key, slot, unheard, is_out, refused) = row?;
            let key = key.parse().map_err(|_| StoreError::Tampered(format!("{key:?}")))?;
            Ok(Mark { key, slot, unheard, is_out, refused })
        })
        .collect()
    }

    /// Writes without an fsync, because a grant may be waiting. The marks survive a crash of the
    /// process. They survive a power cut only if a value was written after them.
    pub(crate) fn write_marks(&mut self, marks: &[Mark]) -> Result<(), StoreError> {
        self.sql.execute_batch("PRAGMA synchronous = NORMAL")?;
        let written = self.replace_marks(marks);
        self.sql.execute_batch("PRAGMA synchronous = FULL")?;
        Ok(written?)
    }

    pub(crate) fn write_marks_with_fsync(&mut self, marks: &[Mark]) -> Result<(), StoreError> {
        Ok(self.replace_marks(marks)?)
    }

    fn replace_marks(&mut self, marks: &[Mark]) -> rusqlite::Result<()> {
        let change = self.sql.transaction()?;
        for Mark { key, slot, unheard, is_out, refused } in marks {
            if unheard.is_some() || *is_out || refused.is_some() {
                let replace = "REPLACE INTO marks VALUES (?, ?, ?, ?, ?)";
                change
                    .prepare_cached(replace)?
                    .execute(params![&**key, slot, unheard, is_out, refused])?;
            } else {
                let delete = "DELETE FROM marks WHERE key = ? AND slot = ?";
                change.prepare_cached(delete)?.execute(params![&**key, slot])?;
            }
        }
        change.commit()
    }
}
