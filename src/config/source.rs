//! The file's text: parsing it, and quoting it in errors without quoting a secret.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{Checked, ConfigError, Problem};
use super::locate::Location;
use super::node::{Node, Table};
use crate::logging::printable;
use crate::pasted;

const LARGEST_FILE: u64 = 4 << 20;
const LONGEST_EXCERPT: usize = 200;
/// The keys of an entry whose values may be secrets, and are never shown.
const PRIVATE_KEYS: [&str; 3] = ["env", "headers", "url"];

const ENTRY_TABLES: [&str; 3] = ["tools", "templates", "agents"];

/// A file that is valid TOML.
pub(super) struct Source {
    location: Location,
    text: String,
    root: Table,
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self, ConfigError> {
        Self::with_text(path, read_text)
    }

    /// Checks that the whole file is TOML, but leaves the tables of tools, templates and agents
    /// empty. They make up most of the file.
    pub(super) fn without_entries(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(path, read_text, &ENTRY_TABLES)
    }

    pub(super) fn with_text(
        path: &Path,
        text: impl FnOnce(&Path) -> io::Result<String>,
    ) -> Result<Self, ConfigError> {
        Self::parse(path, text, &[])
    }

    fn parse(
        path: &Path,
        text: impl FnOnce(&Path) -> io::Result<String>,
        emptied: &[&str],
    ) -> Result<Self, ConfigError> {
        let unreadable = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => ConfigError::Missing { path: path.to_owned() },
            _ => ConfigError::Unreadable { path: path.to_owned(), cause },
        };
        let location = Location::of(path).map_err(unreadable)?;
        let text = text(path).map_err(unreadable)?;
        let mut source = Self { location, text, root: Table::default() };
        let root = DeTable::parse(&source.text);
        let mut root = root.map_err(|it| source.explain(&source.syntax_problem(&it)))?.into_inner();
        for key in emptied {
            if let Some(DeValue::Table(table)) = root.get_mut(*key).map(Spanned::get_mut) {
                table.clear();
            }
        }
        source.root = Table::new("", root);
        Ok(source)
    }

    pub(super) fn read<T>(
        &self,
        reader: impl FnOnce(&Table, &Location) -> Checked<T>,
    ) -> Result<T, ConfigError> {
        reader(&self.root, &self.location).map_err(|problem| self.explain(&problem))
    }

    pub(super) fn explain(&self, problem: &Problem) -> ConfigError {
        let line = self.line_around(problem.at);
        let hidden: Vec<_> = self.private_values().chain(problem.hidden.iter().cloned()).collect();
        let mut excerpt = String::new();
        for (offset, c) in self.text[line.clone()].trim_end().char_indices().take(LONGEST_EXCERPT) {
            if !hidden.iter().any(|span| span.contains(&(line.start + offset))) {
                excerpt.push(c);
            } else if !excerpt.ends_with('…') {
                excerpt.push('…');
            }
        }
        ConfigError::Invalid {
            path: self.location.file.clone(),
            line: self.text[..line.start].matches('\n').count() + 1,
            excerpt: printable(&excerpt).into(),
            cause: printable(&problem.cause).into(),
            remedy: printable(&problem.remedy).into(),
        }
    }

    fn line_around(&self, at: usize) -> Range<usize> {
        let (before, after) = self.text.split_at(self.text.floor_char_boundary(at));
        let start = before.rfind('\n').map_or(0, |newline| newline + 1);
        start..before.len() + after.find('\n').unwrap_or(after.len())
    }

    fn private_values(&self) -> impl Iterator<Item = Range<usize>> {
        let entries =
            ENTRY_TABLES.iter().flat_map(|kind| self.root.table(kind)).flat_map(Table::nodes);
        let private =
            entries.flat_map(Node::table).flat_map(|it| PRIVATE_KEYS.map(|key| it.get(key)));
        private.flatten().flat_map(Node::value_spans)
    }

    /// Without a parse, it is unknown which values are private. So once an entry has mentioned a
    /// private key, the excerpt shows only the key of the faulty line.
    fn syntax_problem(&self, error: &toml::de::Error) -> Problem {
        let at = error.span().map_or(0, |span| span.start);
        let line = self.line_around(at);
        let so_far = &self.text[..line.end];
        let entry =
            ENTRY_TABLES.iter().filter_map(|kind| so_far.rfind(&format!("\n[{kind}."))).max();
        let mut hidden = Vec::new();
        if PRIVATE_KEYS.iter().any(|key| so_far[entry.unwrap_or(0)..].contains(key))
            && entry.is_none_or(|at| at + 1 != line.start)
        {
            let is_key =
                |key: &&str| key.chars().all(|c| c.is_alphanumeric() || " \t._-".contains(c));
            let key = self.text[line.clone()].split_once(" =").map(|(key, _)| key).filter(is_key);
            hidden.push(line.start + key.map_or(0, |key| key.len() + " = ".len())..line.end);
        }
        let remedy = if error.message().contains("duplicate") {
            "keep one of the two"
        } else {
            pasted::remedy(&self.text[line]).unwrap_or(
                "write `key = value` or `[table]`, with text in straight quotes and every bracket closed",
            )
        };
        let cause = format!("this is not valid TOML: {}", error.message());
        Problem { at, cause, remedy: remedy.into(), hidden }
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?.take(LARGEST_FILE + 1);
    let text = io::read_to_string(&mut file)?;
    if file.limit() == 0 {
        return Err(io::Error::other("the file is larger than 4 MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
