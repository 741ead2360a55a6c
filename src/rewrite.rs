//! Changes a user's file, and keeps its byte-order mark, line ends, mode and owner.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// The limit is high because Claude Code keeps its history in the file that lists its servers.
const LARGEST_FILE: u64 = 64 << 20;
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// A text file as it was found. It need not exist.
pub(crate) struct TextFile {
    /// With links followed, so that a file in a dotfiles repository stays there.
    path: PathBuf,
    found: Option<String>,
}

impl TextFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let found = read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let is_broken_link = found.is_none() && path.is_symlink();
        ensure!(!is_broken_link, "{} is a link to nothing; repair or remove it", path.display());
        Ok(Self { path: path.canonicalize().or_else(|_| std::path::absolute(path))?, found })
    }

    pub(crate) fn exists(&self) -> bool {
        self.found.is_some()
    }

    /// With no byte-order mark, and with plain newlines.
    pub(crate) fn text(&self) -> String {
        self.original().trim_start_matches(BYTE_ORDER_MARK).replace("\r\n", "\n")
    }

    fn original(&self) -> &str {
        self.found.as_deref().unwrap_or_default()
    }

    /// Copies it to a file beside it that only its owner can read. No earlier copy is replaced.
    pub(crate) fn back_up(&self) -> Result<PathBuf> {
        let copy = || -> Result<_> {
            let last = self.backup_numbers()?.first().copied().unwrap_or(0);
            let path = self.backup_path(u64::from(last) + 1);
            self.draft(self.original())?.persist_noclobber(&path)?;
            // The copy's name must be on disk before the file is replaced.
            File::open(self.folder())?.sync_all()?;
            Ok(path)
        };
        copy().with_context(|| format!("cannot back up {}", self.path.display()))
    }

    /// Its copies, newest first.
    pub(crate) fn backups(&self) -> Result<Vec<PathBuf>> {
        let numbers = if self.exists() { self.backup_numbers() } else { Ok(Vec::new()) };
        let numbers =
            numbers.with_context(|| format!("cannot list {}", self.folder().display()))?;
        Ok(numbers.into_iter().map(|number| self.backup_path(number.into())).collect())
    }

    fn backup_numbers(&self) -> io::Result<Vec<u32>> {
        let mut numbers = Vec::new();
        for file in fs::read_dir(self.folder())? {
            let path = file?.path();
            let number = path.to_string_lossy().rsplit('-').next().and_then(|it| it.parse().ok());
            let number: u32 = number.unwrap_or(1);
            if path == self.backup_path(number.into()) {
                numbers.push(number);
            }
        }
        numbers.sort_by(|a, b| b.cmp(a));
        Ok(numbers)
    }

    fn backup_path(&self, number: u64) -> PathBuf {
        let end = if number == 1 { String::new() } else { format!("-{number}") };
        self.path.with_added_extension(format!("before-purser{end}"))
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Replaces it in one step, with the mark, the line ends, the mode and the owner that it had.
    pub(crate) fn save(&self, text: &str) -> Result<()> {
        let original = self.original();
        let mark = if original.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK } else { "" };
        let newline = if original.contains("\r\n") { "\r\n" } else { "\n" };
        let replace = || {
            let draft = self.draft(&format!("{mark}{}", text.replace('\n', newline)))?;
            if let Ok(old) = self.path.metadata() {
                draft.as_file().set_permissions(old.permissions())?;
            }
            ensure!(read(&self.path)? == self.found, "it changed meanwhile; run this again");
            draft.persist(&self.path)?;
            Ok(())
        };
        replace().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn draft(&self, text: &str) -> io::Result<NamedTempFile> {
        let folder = self.folder();
        fs::create_dir_all(folder)?;
        let mut draft = NamedTempFile::new_in(folder)?;
        if let Ok(old) = self.path.metadata() {
            // Only root can change the owner. Other users edit their own files, so a failure is harmless.
            fchown(&draft, Some(old.uid()), Some(old.gid())).ok();
        }
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(draft)
    }
}

fn read(path: &Path) -> io::Result<Option<String>> {
    let mut file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?.take(LARGEST_FILE + 1),
    };
    let text = io::read_to_string(&mut file).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => io::Error::other("it is not UTF-8 text; save it as that"),
        _ => error,
    });
    if file.limit() == 0 {
        return Err(io::Error::other("it is larger than 64 MiB"));
    }
    text.map(Some)
}
