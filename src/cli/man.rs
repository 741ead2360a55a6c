//! `purser man`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The folder for the man pages, such as ~/.local/share/man/man1
    folder: PathBuf,
}

pub(super) fn run(Args { folder }: Args, command: clap::Command) -> Result<()> {
    fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(command, &folder))
        .with_context(|| format!("cannot write to {}", folder.display()))
}
