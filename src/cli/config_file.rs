//! The config, for the commands that change it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use purser_daemon::api::methods::{Reload, VaultInsert};
use purser_daemon::config::ToolConfig;
use toml_edit::DocumentMut;

use super::UsageError;
use super::daemon::Address;
use crate::config::{self, Loaded, Search};
use crate::import::Merge;
use crate::rewrite::TextFile;

/// How many values are sent to the vault at once. A larger batch needs fewer disk syncs, but delays
/// rotations for longer.
const DEPOSITS_AT_ONCE: usize = 32;

/// A valid config, as it was found.
pub(super) struct ConfigFile {
    pub(super) path: PathBuf,
    pub(super) file: TextFile,
    pub(super) loaded: Loaded,
}

/// The tool that the operator named.
pub(super) fn find_tool<'a>(loaded: &'a Loaded, name: &str) -> Result<&'a ToolConfig, UsageError> {
    let tools = &loaded.daemon.tools;
    tools.get(name).ok_or_else(|| {
        let nearest = config::nearest(name, tools.keys().map(|name| &**name));
        let remedy =
            nearest.map_or("`purser add` adds one".into(), |it| format!("the nearest is {it:?}"));
        UsageError(format!("{} has no tool {name:?}; {remedy}", loaded.path.display()))
    })
}

impl ConfigFile {
    pub(super) fn open(config: Option<&Path>) -> Result<Self> {
        Self::at(config::load(&config::locate(config, Search::Everywhere)?)?.path)
    }

    /// If no config is found, opens the user's own config, which is empty until it is saved.
    pub(super) fn open_or_new(config: Option<&Path>) -> Result<Self> {
        let path =
            config::locate(config, Search::Everywhere).or_else(|it| config::users().ok_or(it))?;
        let cannot_write = || format!("cannot write {}", path.display());
        path.parent().map_or(Ok(()), fs::create_dir_all).with_context(cannot_write)?;
        Self::at(path)
    }

    fn at(path: PathBuf) -> Result<Self> {
        let file = TextFile::open(&path)?;
        Ok(Self { loaded: config::load_text(&path, &file.text())?, path, file })
    }

    pub(super) fn address(&self) -> Address {
        Address::of_loaded(&self.loaded)
    }

    pub(super) fn tool(&self, name: &str) -> Result<&ToolConfig, UsageError> {
        find_tool(&self.loaded, name)
    }

    /// Its text after `edit`, if that is valid.
    pub(super) fn edited(&self, edit: impl FnOnce(&mut DocumentMut)) -> Result<(String, Loaded)> {
        let mut document = self.file.text().parse()?;
        edit(&mut document);
        // Never write an empty file, because a daemon assumes that an empty config is still being
        // saved.
        let text = Some(document.to_string()).filter(|it| !it.is_empty()).unwrap_or("\n".into());
        let loaded = self.check(&text)?;
        Ok((text, loaded))
    }

    fn check(&self, text: &str) -> Result<Loaded> {
        config::load_text(&self.path, text)
            .context("nothing was changed, since the result is invalid")
    }

    /// Saves the tools that `add` adds, and their secrets.
    pub(super) async fn merge<T>(&self, add: impl FnOnce(&mut Merge) -> Result<T>) -> Result<T> {
        let vault = self.address().connect_or_open().await?;
        let contents = super::import::contents(&vault).await?;
        let mut merge = Merge::new(&self.path, &self.file.text(), contents)?;
        let added = add(&mut merge)?;
        let text = merge.text();
        self.check(&text)?;
        // The vault is written first, so that the config never names a key whose value was not stored.
        for deposits in merge.deposits.chunks(DEPOSITS_AT_ONCE) {
            let insert =
                |(key, value)| vault.one(VaultInsert { key, value, add: false, slot: None });
            let stored = join_all(deposits.iter().cloned().map(insert)).await;
            stored.into_iter().try_for_each(|it| it.map(drop))?;
        }
        self.save(&text).await?;
        Ok(added)
    }

    /// Writes `text` if it is new, and has a running daemon apply it.
    pub(super) async fn save(&self, text: &str) -> Result<()> {
        if text == self.file.text() {
            return Ok(());
        }
        self.file.save(text)?;
        if let Some(daemon) = self.address().try_connect().await? {
            daemon.all(Reload {}).await.context("the config is written, but was not reloaded")?;
        }
        Ok(())
    }
}
