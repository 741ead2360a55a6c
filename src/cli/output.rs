//! Printing. `println!` would panic once the reader has gone, as in `purser logs | head`.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use serde::Serialize;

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

/// Writes a container's text to standard output: as it is to a pipe, and escaped to a terminal,
/// which it could otherwise drive.
pub(crate) fn untrusted(text: &str) -> Result<()> {
    write(if io::stdout().is_terminal() { escaped(text) } else { text.to_owned() }.as_bytes())
}

/// Writes a value as one line of JSON.
pub(crate) fn json(value: &impl Serialize) -> Result<()> {
    untrusted(&(serde_json::to_string(value)? + "\n"))
}

/// Writes rows in columns. The cells are escaped.
pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<_> =
        rows.into_iter().map(|row| row.map(|cell| printable(&cell).to_string())).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [_; N] = std::array::from_fn(width);
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        line(cells.collect::<String>().trim_end())
    })
}

/// Writes a line to standard error. It may quote a container, so it is escaped.
pub(crate) fn note(text: impl Display) {
    // There is nowhere left to report a failure to report.
    let _ = writeln!(io::stderr(), "{}", escaped(text.to_string().trim_end()));
}

/// Writes `error: …` to standard error.
pub(crate) fn error(error: impl Display) {
    note(format_args!("error: {error}"));
}

/// Leaves line breaks and tabs, and nothing else that a terminal acts on.
fn escaped(text: &str) -> String {
    text.split('\n').map(printable).collect::<Vec<_>>().join("\n")
}
