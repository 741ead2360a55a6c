//! The container's end of `purser cp`. It runs in a process of its own, as the program's user and
//! with its confinement, so that a link in the program's folders cannot lead to a file that the
//! program could not reach.

use std::env;
use std::fs::File;
use std::io::{stdin, stdout};
use std::os::fd::AsFd;

use purser_wire::payload::exec::CopyEnd;

/// The `argv[0]` that makes this binary run as the copy process. Its one argument is a [`CopyEnd`]
/// as JSON.
pub(super) const NAME: &str = "purser-cp";

/// If this is the copy process, copies and exits. Otherwise returns.
pub(crate) fn run_if_asked() {
    if env::args_os().next().is_none_or(|name| name != NAME) {
        return;
    }
    let copied = copy().inspect_err(|error| eprintln!("{error}"));
    std::process::exit(copied.is_err().into())
}

fn copy() -> anyhow::Result<()> {
    match serde_json::from_str(&env::args().nth(1).unwrap_or_default())? {
        CopyEnd::Pack { path, follow } => {
            // `Stdout` is line-buffered, and would search the archive for newlines.
            let output = File::from(stdout().as_fd().try_clone_to_owned()?);
            for path in purser_copy::pack(&path, follow, output)? {
                eprintln!("{}", purser_copy::left_out(&path));
            }
        }
        CopyEnd::Unpack { path, source } => purser_copy::unpack(stdin(), source.as_deref(), &path)?,
    }
    Ok(())
}
