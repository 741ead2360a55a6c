//! The recorded definitions of each tool. They are encrypted, as its lists are.
//!
//! A damaged record reads as an empty one, so that a pinned tool's definitions stay withheld.

use rusqlite::{OptionalExtension, Transaction};

use super::rekey::Resealing;
use super::{StoreError, Tables};

/// A record is stored in parts of about this size, since SQLite copies a row twice to write it.
const PART: usize = 128 << 10;

const DIGESTS: &str = "digests";
const TEXTS: &str = "texts";

/// Byte slices that are stored as their concatenation.
pub(crate) trait Pieces<'a>: Iterator<Item = &'a [u8]> + Clone {}

impl<'a, T: Iterator<Item = &'a [u8]> + Clone> Pieces<'a> for T {}

fn place(tool: &str, content: &str, part: u32) -> String {
    format!("part {part} of the {content} of the definitions of {tool}")
}

impl Tables {
    /// Each tool that has a record, with its digests.
    pub(crate) fn definition_digests(&self) -> Result<Vec<(String, Vec<u8>)>, StoreError> {
        let mut query = self.sql.prepare("SELECT tool FROM definitions")?;
        let tools = query.query_map([], |row| row.get::<_, String>(0))?;
        let digests = |tool: String| self.joined(&tool, DIGESTS).map(|digests| (tool, digests));
        tools.map(|tool| digests(tool?)).collect()
    }

    /// The tool's texts, and what [`set_shown`](Self::set_shown) has noted since they were written.
    pub(crate) fn definitions(&self, tool: &str) -> Result<(Vec<u8>, Option<String>), StoreError> {
        Ok((self.joined(tool, TEXTS)?, self.shown(tool)?.flatten()))
    }

    /// `None` if the tool has no record.
    fn shown(&self, tool: &str) -> rusqlite::Result<Option<Option<String>>> {
        let query = "SELECT shown FROM definitions WHERE tool = ?";
        self.sql.query_row(query, [tool], |row| row.get(0)).optional()
    }

    fn joined(&self, tool: &str, content: &str) -> Result<Vec<u8>, StoreError> {
        let query =
            "SELECT sealed FROM definition_parts WHERE tool = ? AND content = ? ORDER BY part";
        let (mut query, mut joined) = (self.sql.prepare(query)?, Vec::new());
        for (part, sealed) in (0..).zip(query.query_map([tool, content], |row| row.get(0))?) {
            let sealed: Vec<u8> = sealed?;
            match self.cipher.unseal_bytes(&place(tool, content, part), &sealed) {
                Ok(bytes) => joined.extend(bytes),
                Err(_) => return Ok(Vec::new()),
            }
        }
        Ok(joined)
    }

    /// Does nothing if the tool has a record.
    pub(crate) fn add_definitions<'a>(
        &mut self,
        tool: &str,
        digests: impl Pieces<'a>,
        texts: impl Pieces<'a>,
    ) -> Result<(), StoreError> {
        match self.shown(tool)? {
            Some(_) => Ok(()),
            None => self.replace_definitions(tool, digests, texts),
        }
    }

    pub(crate) fn replace_definitions<'a>(
        &mut self,
        tool: &str,
        mut digests: impl Pieces<'a>,
        mut texts: impl Pieces<'a>,
    ) -> Result<(), StoreError> {
        let size: usize = digests.clone().chain(texts.clone()).map(<[u8]>::len).sum();
        self.reserve_beyond(2 * size as u64)?;
        let change = self.sql.transaction()?;
        delete(&change, tool)?;
        change.execute("INSERT INTO definitions VALUES (?, NULL)", [tool])?;
        let contents: [(_, &mut dyn Iterator<Item = &[u8]>); 2] =
            [(DIGESTS, &mut digests), (TEXTS, &mut texts)];
        for (content, pieces) in contents {
            for (part, bytes) in (0..).zip(parts(pieces)) {
                let sealed = self.cipher.seal_bytes(&place(tool, content, part), &bytes);
                let insert = "INSERT INTO definition_parts VALUES (?, ?, ?, ?)";
                change.execute(insert, (tool, content, part, sealed))?;
            }
        }
        Ok(change.commit()?)
    }

    pub(crate) fn set_shown(&self, tool: &str, shown: Option<String>) -> Result<(), StoreError> {
        let update = "UPDATE definitions SET shown = ? WHERE tool = ?";
        match self.sql.execute(update, (shown, tool))? {
            0 => Err(rusqlite::Error::QueryReturnedNoRows.into()),
            _ => Ok(()),
        }
    }

    pub(crate) fn delete_definitions(&mut self, tool: &str) -> Result<(), StoreError> {
        let change = self.sql.transaction()?;
        delete(&change, tool)?;
        Ok(change.commit()?)
    }
}

fn parts<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> impl Iterator<Item = Vec<u8>> {
    let mut pieces = pieces.flat_map(|piece| piece.chunks(PART));
    std::iter::from_fn(move || {
        let mut part = pieces.next()?.to_vec();
        while part.len() < PART
            && let Some(piece) = pieces.next()
        {
            part.extend_from_slice(piece);
        }
        Some(part)
    })
}

fn delete(change: &Transaction, tool: &str) -> rusqlite::Result<()> {
    change.execute("DELETE FROM definition_parts WHERE tool = ?", [tool])?;
    change.execute("DELETE FROM definitions WHERE tool = ?", [tool]).map(drop)
}

pub(super) fn reseal(change: &Transaction, keys: &Resealing) -> Result<(), StoreError> {
    let mut query = change.prepare("SELECT rowid, tool, content, part FROM definition_parts")?;
    let rows: Vec<(i64, String, String, u32)> =
        query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
    for (id, tool, content, part) in rows {
        let query = "SELECT sealed FROM definition_parts WHERE rowid = ?";
        let sealed: Vec<u8> = change.query_row(query, [id], |row| row.get(0))?;
        let sealed = keys.reseal(&place(&tool, &content, part), &sealed).unwrap_or_default();
        change.execute("UPDATE definition_parts SET sealed = ? WHERE rowid = ?", (sealed, id))?;
    }
    Ok(())
}
