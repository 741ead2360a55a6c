//! Where a stream's segments are.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Author;

/// The files `logs/NAME-NUMBER.jsonl` that hold the lines of one [`Author`].
#[derive(Debug)]
pub(super) struct Stream {
    pub(super) folder: PathBuf,
    prefix: &'static str,
}

impl Stream {
    pub(super) fn new(state_dir: &Path, author: Author) -> Self {
        let prefix = match author {
            Author::Actor => "actors-",
            Author::Call => "calls-",
            Author::Output => "output-",
        };
        Self { folder: state_dir.join("logs"), prefix }
    }

    pub(super) fn path(&self, segment: u64) -> PathBuf {
        self.folder.join(format!("{}{segment:06}.jsonl", self.prefix))
    }

    /// The segments that exist, oldest first.
    pub(super) fn segments(&self) -> io::Result<Vec<u64>> {
        let mut segments = Vec::new();
        for entry in unless_missing(fs::read_dir(&self.folder))?.into_iter().flatten() {
            segments.extend(entry?.file_name().to_str().and_then(|name| self.number(name)));
        }
        segments.sort_unstable();
        Ok(segments)
    }

    fn number(&self, file_name: &str) -> Option<u64> {
        file_name.strip_prefix(self.prefix)?.strip_suffix(".jsonl")?.parse().ok()
    }
}

/// A file of the journal may not have been made yet, or may just have been evicted.
pub(super) fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
