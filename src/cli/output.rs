//! Printing. `println!` would panic once the reader has gone, as in `purser logs | head`.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};

use crate::logging::printable;

/// Whoever read standard output has had enough. The command ends quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(crate) struct Closed;

/// Writes to standard output, unchanged and at once.
pub(crate) fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Writes a line to standard output.
pub(crate) fn line(text: impl Display) -> Result<()> {
    write(format!("{text}\n").as_bytes())
}

/// Writes `error: …` to standard error. It may quote a container, so each line is escaped.
pub(crate) fn error(error: impl Display) {
    let text: String =
        error.to_string().lines().map(|line| format!("{}\n", printable(line))).collect();
    // There is nowhere left to report a failure to report.
    let _ = write!(io::stderr(), "error: {text}");
}
