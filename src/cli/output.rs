//! Printing. `println!` would panic once the pipe is closed, as in `purser logs | head`.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::logging::printable;

/// The reader of standard output has closed the pipe. The command then exits with status 0.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(crate) struct Closed;

/// Writes to standard output, unchanged and at once.
pub(crate) fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    checked(stdout.write_all(bytes).and_then(|()| stdout.flush()))
}

/// Writes lines to standard output, many in one write.
pub(crate) fn lines(lines: impl IntoIterator<Item = impl Display>) -> Result<()> {
    let mut stdout = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let written = lines.into_iter().try_for_each(|line| writeln!(stdout, "{line}"));
    checked(written.and_then(|()| stdout.flush()))
}

fn checked(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Writes a line to standard output.
pub(crate) fn line(text: impl Display) -> Result<()> {
    write(format!("{text}\n").as_bytes())
}

/// Writes a container's text to standard output. On a terminal, control characters are escaped so
/// that the container cannot send the terminal commands.
pub(crate) fn untrusted(text: &str) -> Result<()> {
    write(if io::stdout().is_terminal() { escaped(text) } else { text.to_owned() }.as_bytes())
}

/// Writes a value as one line of JSON.
pub(crate) fn json(value: &impl Serialize) -> Result<()> {
    untrusted(&(serde_json::to_string(value)? + "\n"))
}

/// Writes a row of titles, and the rows in columns below it.
pub(crate) fn table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    columns([titles.map(String::from)].into_iter().chain(rows))
}

/// Writes rows in aligned columns. The cells are escaped.
pub(crate) fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<_> =
        rows.into_iter().map(|row| row.map(|cell| printable(&cell).to_string())).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [_; N] = std::array::from_fn(width);
    lines(rows.iter().map(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    }))
}

/// Writes a line to standard error. It may quote a container, so it is escaped.
pub(crate) fn note(text: impl Display) {
    // If standard error cannot be written, there is nowhere to report that.
    let _ = writeln!(io::stderr(), "{}", escaped(text.to_string().trim_end()));
}

/// Writes `error: …` to standard error.
pub(crate) fn error(error: impl Display) {
    note(format_args!("error: {error}"));
}

/// What [`error`] writes, for a terminal that may be in raw mode.
pub(crate) fn error_line(error: &impl Display) -> String {
    escaped(&format!("error: {error}")) + "\r\n"
}

/// Escapes every control character except line breaks and tabs.
fn escaped(text: &str) -> String {
    text.split('\n').map(printable).collect::<Vec<_>>().join("\n")
}
