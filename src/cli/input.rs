//! Text that a command is given on standard input or in a file.

use std::io::{self, Read};

use anyhow::{Context, Result};
use bytesize::ByteSize;

use super::{UsageError, output};

/// Asks, and reads a line. Anything but a yes is a no.
pub(super) fn agrees(question: &str) -> bool {
    output::note(format_args!("{question} [y/N]"));
    let answer = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    ["y", "yes"].contains(&&*answer.trim().to_lowercase())
}

/// Reads at most `limit` bytes of UTF-8. Errors call the text `what`, and never quote it.
pub(super) fn text(source: impl Read, limit: usize, what: &str) -> Result<String> {
    let mut bytes = Vec::new();
    source
        .take(limit as u64 + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {what}"))?;
    if bytes.len() > limit {
        return Err(UsageError(format!(
            "{what} is larger than the limit of {}",
            ByteSize(limit as u64)
        ))
        .into());
    }
    String::from_utf8(bytes).map_err(|_| {
        UsageError(format!("{what} is not UTF-8 text; convert it, or encode it as base64")).into()
    })
}
