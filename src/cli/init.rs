//! `purser init`.

use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use purser_daemon::FolderLock;

use super::{UsageError, output, preset};
use crate::config::{self, FILE_NAME, STATE_FOLDER};

const STARTER: &str = include_str!("../../config/starter.toml");

#[derive(clap::Args)]
pub(super) struct Args {
    /// Write a config in which this coding agent works on the present folder
    #[arg(long, value_name = "NAME", value_parser = preset::names())]
    preset: Option<String>,
}

pub(super) fn run(Args { preset }: Args, config: Option<&Path>) -> Result<()> {
    let flag = if config.is_some() { " with the same `-c`" } else { "" };
    let (chosen, hidden) = (config::chosen(config), Path::new(STATE_FOLDER).join(FILE_NAME));
    let Some(preset) = preset else {
        let path =
            chosen.unwrap_or_else(|| if hidden.exists() { hidden } else { FILE_NAME.into() });
        create(&path, STARTER)?;
        return output::line(format_args!(
            "Wrote {}. Start it with `purser up`{flag}.",
            path.display()
        ));
    };
    let here = env::current_dir()?;
    let home = env::home_dir().and_then(|home| home.canonicalize().ok());
    ensure!(
        !home.unwrap_or("/".into()).starts_with(&here),
        UsageError(format!(
            "the agent would get all of {}, and so your home folder with its keys; run this in a project's folder",
            here.display()
        ))
    );
    let (path, state, workspace) = match chosen {
        Some(path) => (path, "", here.display().to_string()),
        // No container can add a file to the folder of its own config, so that must not be the
        // top of the workspace.
        None => {
            ensure!(!Path::new(FILE_NAME).exists(), exists(FILE_NAME.as_ref()));
            FolderLock::take(STATE_FOLDER.as_ref())?;
            (
                hidden,
                "state_dir = \".\" # git ignores this folder, and no container sees it\n",
                "..".into(),
            )
        }
    };
    let volume = toml::Value::from(format!("{workspace}:/workspace"));
    let text = format!(
        "# `purser preset show {preset}` prints the keys that this agent starts from.\n\n\
         {state}listen = \"127.0.0.1:0\" # any free port, so that each repository can have a daemon\n\n\
         [agents.coder]\npreset = \"{preset}\"\nvolumes = [{volume}]\nbind.API_KEY = \"{preset}/key\"\n"
    );
    create(&path, &text)?;
    output::line(format_args!(
        "Wrote {}. Now run these{flag}:\n\n  purser vault set {preset}/key\n  \
         purser send coder \"What does this project do?\"",
        path.display()
    ))
}

fn create(path: &Path, text: &str) -> Result<()> {
    let cannot_write = || format!("cannot write {}", path.display());
    path.parent().map_or(Ok(()), fs::create_dir_all).with_context(cannot_write)?;
    match File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => bail!(exists(path)),
        result => result.with_context(cannot_write),
    }
}

fn exists(path: &Path) -> String {
    format!("{} already exists; edit it, or name another file with `-c FILE`", path.display())
}
