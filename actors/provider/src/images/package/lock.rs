//! The lock file, which lies beside the config and has the [`Tree`] of each package. It decides what
//! is installed, and the store only caches that. Every function here blocks.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use purser_wire::payload::package::Package;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::warn;

use super::error::PackageError;
use super::tree::Tree;
use crate::images::digest::Digest;

const FORMAT: u32 = 1;

/// Where a config's packages are locked.
pub struct LockFile {
    config: PathBuf,
    shared: PathBuf,
    /// Takes its place if the config's folder is read-only.
    local: PathBuf,
    changing: Mutex<()>,
}

/// One package's entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Locked {
    /// For a repository, the commit.
    pub(super) version: String,
    /// By [platform](super::toolchain::Toolchain::platform).
    pub(super) trees: BTreeMap<String, Tree>,
}

#[derive(Serialize, Deserialize)]
struct Content<T> {
    format: u32,
    /// In the local file, the digest of the shared file that it was made from.
    #[serde(skip_serializing_if = "Option::is_none")]
    replaces: Option<Digest>,
    packages: BTreeMap<String, T>,
}

impl LockFile {
    /// If the config is a link, as into a repository of dotfiles, the lock lies beside the real file.
    pub fn of(config: &Path, state_dir: &Path) -> Self {
        let config = config.canonicalize().unwrap_or_else(|_| config.to_owned());
        let (shared, local) = (config.with_extension("lock"), state_dir.join("local.lock"));
        Self { config, shared, local, changing: Mutex::default() }
    }

    /// The files outside the state folder, which no container may write.
    pub fn paths(&self) -> [PathBuf; 2] {
        [self.shared.clone(), draft_of(&self.shared)]
    }

    pub(super) fn get(&self, package: &Package) -> Result<Option<Locked>, PackageError> {
        let all = self.read::<Box<RawValue>>()?;
        let Some(entry) = all.packages.get(&package.to_string()) else { return Ok(None) };
        let is_valid =
            |it: &Locked| package.at(&it.version).is_ok() && it.trees.values().all(Tree::is_plain);
        let locked = serde_json::from_str(entry.get()).ok().filter(is_valid);
        let invalid = || io::Error::other(format!("its entry for {package} is not valid"));
        locked.map(Some).ok_or_else(|| PackageError::ReadLock(self.shared.clone(), invalid()))
    }

    /// `None` removes the entry.
    pub(super) fn set(
        &self,
        package: &Package,
        locked: Option<&Locked>,
    ) -> Result<(), PackageError> {
        self.change(|packages| match locked {
            Some(locked) => drop(packages.insert(package.to_string(), serde_json::json!(locked))),
            None => drop(packages.remove(&package.to_string())),
        })
    }

    pub(super) fn retain(&self, names: &[String]) -> Result<(), PackageError> {
        self.change(|packages| packages.retain(|name, _| names.contains(name)))
    }

    fn change(
        &self,
        change: impl FnOnce(&mut BTreeMap<String, serde_json::Value>),
    ) -> Result<(), PackageError> {
        let _changing = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        let mut content = self.read()?;
        let before = content.packages.clone();
        change(&mut content.packages);
        if content.packages == before {
            return Ok(());
        }
        let replaces = content.replaces.take();
        let Err(cause) = self.write(&self.shared, &content) else {
            fs::remove_file(&self.local).ok();
            return Ok(());
        };
        let written = self.write(&self.local, &Content { replaces, ..content });
        written.map_err(|error| PackageError::WriteLock(self.local.clone(), error))?;
        let (shared, local) = (self.shared.display(), self.local.display());
        warn!(
            actor = "provider",
            "cannot write {shared} ({cause}), so packages are locked in {local}; copy it there for other machines to run the same code"
        );
        Ok(())
    }

    /// The two files as one, whose `replaces` is the shared file's digest. The local entries come
    /// first only until the shared file changes.
    fn read<T: DeserializeOwned>(&self) -> Result<Content<T>, PackageError> {
        let ((shared, digest), (local, _)) = (read::<T>(&self.shared)?, read::<T>(&self.local)?);
        let mut packages = local.packages;
        if local.replaces != Some(digest) {
            packages.extend(shared.packages);
        }
        Ok(Content { format: FORMAT, replaces: Some(digest), packages })
    }

    /// It gets the config's owner and mode.
    fn write(&self, path: &Path, content: &impl Serialize) -> io::Result<()> {
        let (draft, config) = (draft_of(path), self.config.metadata());
        fs::remove_file(&draft).ok();
        let mut file = File::create_new(&draft)?;
        let _unfinished = tempfile::TempPath::try_from_path(&draft)?;
        if let Ok(config) = config {
            // Only root can change the owner.
            fchown(&file, Some(config.uid()), Some(config.gid())).ok();
            file.set_permissions(config.permissions()).ok();
        }
        file.write_all((serde_json::to_string_pretty(content)? + "\n").as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    }
}

/// A missing file is an empty one.
fn read<T: DeserializeOwned>(path: &Path) -> Result<(Content<T>, Digest), PackageError> {
    let parse = || {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                format!(r#"{{"format":{FORMAT},"packages":{{}}}}"#)
            }
            text => text?,
        };
        let content: Content<T> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        if content.format != FORMAT {
            return Err(io::Error::other("a newer Purser wrote it"));
        }
        Ok((content, Digest::of(text)))
    };
    parse().map_err(|error| PackageError::ReadLock(path.to_owned(), error))
}

/// Its name is fixed, so that it too can be kept from containers.
fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("new")
}

impl Locked {
    /// The entry after an install. The other platforms' trees stay unless the versions have moved.
    pub(super) fn after(
        earlier: Option<&Self>,
        is_anew: bool,
        version: &str,
        platform: String,
        tree: Tree,
    ) -> Self {
        let stays = |it: &&Self| {
            it.version == version && (!is_anew || it.trees.get(&platform) == Some(&tree))
        };
        let mut trees = earlier.filter(stays).map(|it| it.trees.clone()).unwrap_or_default();
        trees.insert(platform, tree);
        Self { version: version.to_owned(), trees }
    }

    /// What the pin of an install has that was made from this entry on that platform.
    pub(super) fn stamp(&self, platform: &str) -> Option<String> {
        Some(Digest::of(format!("{} {}", self.version, self.trees.get(platform)?.text())).hex())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(version: &str) -> Locked {
        Locked { version: version.into(), trees: BTreeMap::new() }
    }

    #[test]
    fn a_lock_that_cannot_be_written_is_kept_with_the_state_until_the_shared_one_changes() {
        let folder = tempfile::tempdir().unwrap();
        let lock = LockFile::of(&folder.path().join("purser.toml"), folder.path());
        let package = "npm:a".parse().unwrap();
        lock.set(&package, Some(&at("1"))).unwrap();
        let shipped = fs::read_to_string(&lock.shared).unwrap();

        // Even root cannot write a file where a folder is.
        fs::create_dir(draft_of(&lock.shared)).unwrap();
        lock.set(&package, Some(&at("2"))).unwrap();
        assert_eq!(lock.get(&package).unwrap(), Some(at("2")));
        assert_eq!(fs::read_to_string(&lock.shared).unwrap(), shipped);

        fs::write(&lock.shared, shipped.replace("\"1\"", "\"3\"")).unwrap();
        assert_eq!(lock.get(&package).unwrap(), Some(at("3")));
    }

    #[test]
    fn a_lock_that_cannot_be_read_is_never_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let lock = LockFile::of(&folder.path().join("purser.toml"), folder.path());
        for text in ["<<<<<<< HEAD", r#"{"format":2,"packages":{}}"#] {
            fs::write(&lock.shared, text).unwrap();
            assert!(lock.set(&"npm:a".parse().unwrap(), Some(&at("1"))).is_err());
            assert_eq!(fs::read_to_string(&lock.shared).unwrap(), text);
        }
    }
}
