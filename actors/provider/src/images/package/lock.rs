//! The lock file, which lies beside the config and has the [`Tree`] of each package. It decides what
//! is installed, and the store only caches that. Every function here blocks.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use purser_wire::payload::package::Package;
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
    /// Used instead of `shared` if the config's folder is read-only.
    local: PathBuf,
    changing: Mutex<()>,
}

/// One package's entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Locked {
    /// By [platform](super::toolchain::Toolchain::platform).
    pub(super) trees: BTreeMap<String, Tree>,
    /// For a repository, the commit.
    pub(super) version: String,
}

#[derive(Serialize, Deserialize)]
struct Content<'a> {
    format: u32,
    /// In the local file, the digest of the shared file that it was made from.
    #[serde(skip_serializing_if = "Option::is_none")]
    replaces: Option<Digest>,
    /// The entries as they are written, since parsing all of them would take much memory.
    #[serde(borrow)]
    packages: BTreeMap<String, &'a RawValue>,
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

    /// Fails if the file beside the config cannot be read.
    pub fn check(&self) -> Result<(), impl std::error::Error + use<>> {
        read(&self.shared).and_then(|text| parse(&self.shared, &text).map(drop))
    }

    pub(super) fn get(&self, package: &Package) -> Result<Option<Locked>, PackageError> {
        let texts = self.read()?;
        let all = self.parse(&texts)?;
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
        let name = package.to_string();
        let Some(locked) = locked else { return self.retain(|it| *it != name) };
        let (_changing, texts) = (self.begin_change(), self.read()?);
        let mut content = self.parse(&texts)?;
        let old = content.packages.get(&name).and_then(|it| serde_json::from_str(it.get()).ok());
        if old.as_ref() == Some(locked) {
            return Ok(());
        }
        let entry = locked.indented();
        let entry = entry.map_err(|it| PackageError::WriteLock(self.shared.clone(), it.into()))?;
        content.packages.insert(name, &entry);
        self.save(content)
    }

    pub(super) fn retain(&self, keep: impl Fn(&String) -> bool) -> Result<(), PackageError> {
        let (_changing, texts) = (self.begin_change(), self.read()?);
        let mut content = self.parse(&texts)?;
        match content.packages.extract_if(.., |name, _| !keep(name)).count() {
            0 => Ok(()),
            _ => self.save(content),
        }
    }

    fn begin_change(&self) -> MutexGuard<'_, ()> {
        self.changing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn save(&self, mut content: Content) -> Result<(), PackageError> {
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

    /// The texts of the shared and the local file.
    fn read(&self) -> Result<[String; 2], PackageError> {
        Ok([read(&self.shared)?, read(&self.local)?])
    }

    /// Merges the two files, and sets `replaces` to the shared file's digest. If the shared file
    /// has changed since the local one was written, its entries take precedence, and otherwise the
    /// local ones are used.
    fn parse<'a>(&self, [shared, local]: &'a [String; 2]) -> Result<Content<'a>, PackageError> {
        let replaces = Some(Digest::of(shared));
        let (shared, local) = (parse(&self.shared, shared)?, parse(&self.local, local)?);
        let mut packages = local.packages;
        if local.replaces != replaces {
            packages.extend(shared.packages);
        }
        Ok(Content { format: FORMAT, replaces, packages })
    }

    /// Writes the file atomically, with the config's owner and mode.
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
fn read(path: &Path) -> Result<String, PackageError> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Ok(format!(r#"{{"format":{FORMAT},"packages":{{}}}}"#))
        }
        text => text.map_err(|error| PackageError::ReadLock(path.to_owned(), error)),
    }
}

fn parse<'a>(path: &Path, text: &'a str) -> Result<Content<'a>, PackageError> {
    let error = match serde_json::from_str::<Content>(text.trim_start_matches('\u{feff}')) {
        Ok(content) if content.format == FORMAT => return Ok(content),
        Ok(_) => io::Error::other("a newer Purser wrote it"),
        Err(error) => error.into(),
    };
    Err(PackageError::ReadLock(path.to_owned(), error))
}

/// The temporary file for a write. Its name is fixed, so that it too can be protected from containers.
fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("new")
}

impl Locked {
    /// The entry after an install. The other platforms' trees stay unless the versions have changed.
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

    /// As it is written in the file, two levels deep.
    fn indented(&self) -> serde_json::Result<Box<RawValue>> {
        RawValue::from_string(serde_json::to_string_pretty(self)?.replace('\n', "\n    "))
    }

    /// The stamp in the pin of an install that was made from this entry on `platform`.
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
    fn each_entry_is_indented_as_part_of_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let lock = LockFile::of(&folder.path().join("purser.toml"), folder.path());
        let tree = Tree::Npm(r#"{".":{"a":{"version":"1"}}}"#.into());
        let locked = Locked::after(None, true, "1", "node".into(), tree);
        for package in ["npm:a", "npm:b"] {
            lock.set(&package.parse().unwrap(), Some(&locked)).unwrap();
        }
        let text = fs::read_to_string(&lock.shared).unwrap();
        assert_eq!(text, format!("{:#}\n", text.parse::<serde_json::Value>().unwrap()));
        assert_eq!(lock.get(&"npm:a".parse().unwrap()).unwrap(), Some(locked));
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
