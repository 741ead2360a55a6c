//! `purser init`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::output;
use crate::config;

const STARTER: &str = include_str!("../../config/starter.toml");

pub(super) fn run(config: Option<&Path>) -> Result<()> {
    let path = config::chosen(config).unwrap_or_else(|| config::FILE_NAME.into());
    let cannot_write = || format!("cannot write {}", path.display());
    path.parent().map_or(Ok(()), fs::create_dir_all).with_context(cannot_write)?;
    match File::create_new(&path).and_then(|mut file| file.write_all(STARTER.as_bytes())) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            bail!("{} already exists; edit it, or name another file with `-c FILE`", path.display())
        }
        result => result.with_context(cannot_write)?,
    }
    let flag = if config.is_some() { " with the same `-c`" } else { "" };
    output::line(format_args!("Wrote {}. Start it with `purser up`{flag}.", path.display()))
}
