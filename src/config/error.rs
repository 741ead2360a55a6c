//! What can be wrong with a config file.

use std::io;
use std::ops::Range;
use std::path::PathBuf;

/// A config file that cannot be found, read or accepted.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfigError {
    #[error(
        "found no config file in {searched}; name one with `-c FILE`, or write one with `purser init`"
    )]
    NotFound { searched: String },
    #[error(
        "{path} does not exist; correct the path, or write a config there with `purser init -c FILE`"
    )]
    Missing { path: PathBuf },
    #[error("cannot read {path}: {cause}; a config is a readable TOML file, saved as UTF-8")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path}:{line}: {cause}\n{line:>5} | {excerpt}\n help: {remedy}")]
    Invalid { path: PathBuf, line: usize, excerpt: String, cause: String, remedy: String },
    /// The lock file beside the config cannot be read.
    #[error("{0}")]
    Lock(String),
}

/// A mistake at one place in the file.
#[derive(Debug)]
pub(super) struct Problem {
    /// The offset of the mistake.
    pub(super) at: usize,
    pub(super) cause: String,
    pub(super) remedy: String,
    /// The spans of further values to hide in the excerpt, because they might be secrets.
    pub(super) hidden: Vec<Range<usize>>,
}

pub(super) type Checked<T> = Result<T, Problem>;
