//! The client's file that `connect` and `disconnect` change.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use super::UsageError;
use super::report::{Row, Status};
use crate::clients::{Client, Document, Malformed, Served};
use crate::import::{self, Listed};
use crate::rewrite::TextFile;

/// If Gemini CLI has this list, it starts no server that is missing from it.
const ALLOWED: [&str; 2] = ["mcp", "allowed"];

/// An earlier copy of the file, and its entries.
type Backup<'a> = (&'a Document, Vec<Listed<'a>>);

pub(super) struct ClientFile {
    pub(super) client: Client,
    pub(super) path: PathBuf,
    pub(super) document: Document,
    file: TextFile,
    /// What [`ALLOWED`] is to hold, if the file has that list.
    allowed: Vec<Value>,
}

impl ClientFile {
    pub(super) fn open(client: Client, path: &Path) -> Result<Self> {
        let file = TextFile::open(path)?;
        let document = Document::parse(client, &file.text()).map_err(|it| refused(path, it))?;
        let allowed = document.get(&ALLOWED).and_then(Value::as_array).cloned().unwrap_or_default();
        Ok(Self { client, path: path.to_owned(), document, file, allowed })
    }

    pub(super) fn set(&mut self, place: &[&str], new: Option<&Value>) -> Result<()> {
        Ok(self.document.set(place, new).map_err(|it| refused(&self.path, it))?)
    }

    /// Makes the entry at `place` run `purser mcp`.
    pub(super) fn connect(&mut self, place: &[&str], served: &Served) -> Result<()> {
        let entry = self.client.connected(self.document.get(place), served)?;
        self.set(place, Some(&entry))
    }

    pub(super) fn allow(&mut self, name: &str) {
        if !self.allowed.is_empty() && !self.allowed.contains(&json!(name)) {
            self.allowed.push(json!(name));
        }
    }

    /// The copies that were made before each change, newest first. They hold the original entries.
    pub(super) fn backups(&self) -> Result<Vec<Document>> {
        let read = |path: PathBuf| Ok(Self::open(self.client, &path)?.document);
        self.file.backups()?.into_iter().map(read).collect()
    }

    /// Puts back what was there before `server` was connected.
    pub(super) fn disconnect(
        &mut self,
        server: &Listed,
        served: &Served,
        backups: &[Backup],
    ) -> Result<Row> {
        let row = |status| Row::new(server.name, server.project, status);
        match self.original(server, served, backups) {
            Some((backup, old)) => {
                let entry = self.client.restored(server.entry, old.entry);
                let restored = self.document.restore(&server.place, &entry, backup, &old.place);
                restored.map_err(|it| refused(&self.path, it))?;
                Ok(row(Status::Restored))
            }
            None if served.tool.is_none() => {
                self.set(&server.place, None)?;
                // An empty list would allow every server.
                if self.allowed.iter().any(|name| name != server.name) {
                    self.allowed.retain(|name| name != server.name);
                }
                Ok(row(Status::Removed))
            }
            None => Ok(row(Status::Kept).because(
                "no `.before-purser` copy beside the file has its original; edit the entry by hand",
            )),
        }
    }

    /// The entry that `server` took the place of, and the backup that has it.
    fn original<'a>(
        &self,
        server: &Listed,
        served: &Served,
        backups: &'a [Backup<'a>],
    ) -> Option<(&'a Document, &'a Listed<'a>)> {
        for (backup, entries) in backups {
            let old = match (entries.iter().rfind(|old| old.place == server.place), &served.tool) {
                (Some(old), _) => Some(old),
                // The merged entry was added, and replaced nothing.
                (None, None) => return None,
                // The user has renamed the entry.
                (None, Some(tool)) => entries
                    .iter()
                    .rfind(|old| old.tool == *tool && old.project == server.project)
                    .filter(|old| self.document.get(&old.place).is_none()),
            };
            if let Some(old) = old.filter(|old| Served::by(old.entry).is_none()) {
                return Some((backup, old));
            }
        }
        None
    }

    /// Writes the changes, and returns a line that says where the old file is. `None` if nothing
    /// changed.
    ///
    /// The backup is on disk before the file is replaced in one step, so a crash loses no entry.
    pub(super) fn save(mut self) -> Result<Option<String>> {
        if !self.allowed.is_empty() {
            self.set(&ALLOWED, Some(&json!(self.allowed)))?;
        }
        let text = self.document.text();
        if text == self.file.text() {
            return Ok(None);
        }
        let backup = self.file.exists().then(|| self.file.back_up()).transpose()?;
        self.file.save(&text)?;
        let line = |it: PathBuf| format!("\nThe old file, with any secrets, is {}.", it.display());
        Ok(Some(backup.map(line).unwrap_or_default()))
    }
}

pub(super) fn with_entries(backups: &[Document]) -> Vec<Backup<'_>> {
    backups.iter().map(|it| (it, import::list(&it.content).unwrap_or_default())).collect()
}

fn refused(path: &Path, error: Malformed) -> UsageError {
    UsageError(format!("{}: {error}", path.display()))
}
