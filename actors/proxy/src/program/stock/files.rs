//! A secret's file, which the program may rewrite, rename over, or delete and create.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use purser_wire::payload::adapter::SecretSpec;
use purser_wire::payload::secret::{self, Secret};
use purser_wire::payload::{ContainerPath, Failure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags, inotify};
use serde::de::IgnoredAny;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::file::{ReadError, is_mounted, read_text};
use crate::files::{Files, SecretName};
use crate::process::Owner;
use crate::program::secret_failure;

#[derive(Debug, thiserror::Error)]
pub(super) enum NoValue {
    #[error("was never fed")]
    NeverFed,
    #[error("is empty")]
    Empty,
    #[error("was JSON and is not any more")]
    BrokenJson,
    #[error("is no longer at its path, because the program moved a folder above it")]
    Moved,
    #[error(transparent)]
    Unreadable(#[from] ReadError),
}

/// The form of the value that was fed. A rotated value must have the same form.
#[derive(Clone, Copy)]
enum Form {
    Text,
    /// A string that holds a JSON document.
    JsonText,
    /// A JSON value other than a string.
    Json,
}

impl Form {
    fn of(value: &Secret) -> Self {
        let text = value.expose_text();
        if !value.expose_json().starts_with('"') {
            Self::Json
        } else if document(&text).starts_with(['{', '[']) && is_json(&text) {
            Self::JsonText
        } else {
            Self::Text
        }
    }

    fn read(self, text: &str) -> Result<Secret, NoValue> {
        match self {
            _ if document(text).is_empty() => Err(NoValue::Empty),
            Self::Json => Secret::from_json(document(text).as_bytes()).ok_or(NoValue::BrokenJson),
            Self::JsonText if !is_json(text) => Err(NoValue::BrokenJson),
            Self::JsonText | Self::Text => Ok(Secret::from_text(text)),
        }
    }
}

fn document(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(document(text)).is_ok()
}

/// The file's last valid contents, kept so that an unchanged file is not parsed again.
struct Known {
    form: Form,
    text: String,
    value: Secret,
}

/// The file of each secret that has one, by the secret's name, and a watcher if any of them rotates.
pub(super) fn open_all(
    specs: &BTreeMap<String, SecretSpec>,
    files: &Files,
    owner: Owner,
) -> Result<(BTreeMap<String, SecretFile>, Option<Watcher>), Failure> {
    let failure = |name: &str, path: &ContainerPath, error: &dyn Display| {
        secret_failure(name, format!("cannot use {path}: {error}"))
    };
    let specs = specs.iter().filter(|(_, spec)| !spec.is_copy).filter_map(|(name, spec)| {
        Some((name, spec.file.as_ref()?, spec.mode == secret::Mode::Rotating))
    });
    let is_in = |path: &ContainerPath, folder: &ContainerPath| {
        path.split().is_some_and(|it| it.0 == *folder)
    };
    let mut opened = BTreeMap::new();
    // Open the files that are not directly in a split folder first. One may be further below such a
    // folder, where this thread can open nothing after the split.
    for (name, path, _) in specs.clone() {
        if !files.split_folders().iter().any(|folder| is_in(path, folder)) {
            let file =
                SecretFile::open(path, owner).map_err(|error| failure(name, path, &error))?;
            opened.insert(name.clone(), file);
        }
    }
    for folder in files.split_folders() {
        let inside = specs.clone().filter(|(_, path, _)| is_in(path, folder));
        let names = inside.clone().filter_map(|(_, path, rotates)| {
            Some(SecretName { name: path.split()?.1.into(), rotates })
        });
        let memory = files.split(folder, names.collect());
        for (name, path, _) in inside {
            let memory = memory.as_ref().map_err(|error| failure(name, path, error))?;
            let file = memory.try_clone().and_then(|memory| SecretFile::new(path, memory, owner));
            opened.insert(name.clone(), file.map_err(|error| failure(name, path, &error))?);
        }
    }
    let mut watcher = None;
    for (name, path, _) in specs.filter(|(.., rotates)| *rotates) {
        let made = watcher.take().map_or_else(Watcher::new, Ok);
        let watched = made.and_then(|made| opened[name].allow_rotation(watcher.insert(made)));
        watched.map_err(|error| failure(name, path, &error))?;
    }
    Ok((opened, watcher))
}

pub(super) struct SecretFile {
    pub(super) path: ContainerPath,
    /// Opened before the program runs, so that the program cannot redirect it with a symbolic link.
    folder: File,
    folder_identity: Identity,
    name: String,
    /// The file in memory that the provider mounted at this path, if the path is in a volume.
    /// Values are written through this descriptor, never by name, so they cannot reach the volume.
    placeholder: Option<File>,
    owner: Owner,
    known: RefCell<Option<Known>>,
}

impl SecretFile {
    fn open(path: &ContainerPath, owner: Owner) -> io::Result<Self> {
        let folder = path.to_path_buf().with_file_name("");
        fs::create_dir_all(&folder)?;
        Self::new(path, File::open(folder)?, owner)
    }

    fn new(path: &ContainerPath, folder: File, owner: Owner) -> io::Result<Self> {
        let (_, name) = path.split().ok_or(io::ErrorKind::IsADirectory)?;
        let (placeholder, folder_identity) = (placeholder(&folder, name)?, folder_identity(path)?);
        if placeholder.is_none() && !is_in_root(&folder)? && !is_in_memory(&folder)? {
            let why = "it leads into a volume, which would keep the value; choose another `file`";
            return Err(io::Error::other(why));
        }
        let (path, name) = (path.clone(), name.into());
        Ok(Self { path, folder, folder_identity, name, placeholder, owner, known: None.into() })
    }

    /// Watches the file, and makes its folder writable so that the program can replace the file.
    fn allow_rotation(&self, watcher: &Watcher) -> io::Result<()> {
        let everyone_may_write = self.folder.metadata()?.mode() & 0o002 != 0;
        if !everyone_may_write && !self.owner.uid.is_root() {
            self.owner.give(&self.folder)?;
        }
        let finished = inotify::WatchFlags::CLOSE_WRITE | inotify::WatchFlags::MOVED_TO;
        inotify::add_watch(&watcher.0, self.path.to_path_buf().with_file_name(""), finished)?;
        Ok(())
    }

    /// Replaces whatever is there, and follows no link.
    pub(super) fn write(&self, value: &Secret) -> io::Result<()> {
        self.known.take();
        let text = value.expose_text().into_owned();
        match &self.placeholder {
            Some(file) => file.set_len(0).and_then(|()| file.write_all_at(text.as_bytes(), 0))?,
            None => rename_into_place(&self.folder, &self.name, &text, self.owner)?,
        }
        self.known.replace(Some(Known { form: Form::of(value), text, value: value.clone() }));
        Ok(())
    }

    pub(super) fn read(&self) -> Result<Secret, NoValue> {
        let mut known = self.known.borrow_mut();
        let known = known.as_mut().ok_or(NoValue::NeverFed)?;
        let text = read_text(&self.folder, &self.name, OFlags::NOFOLLOW)?;
        if text != known.text {
            (known.value, known.text) = (known.form.read(&text)?, text);
        } else if !self.is_in_place() {
            // The program may have saved a new value at the original path, which is no longer
            // watched.
            return Err(NoValue::Moved);
        }
        Ok(known.value.clone())
    }

    fn is_in_place(&self) -> bool {
        folder_identity(&self.path).is_ok_and(|found| found == self.folder_identity)
    }
}

/// Replaces whatever has this name, and follows no link.
pub(super) fn rename_into_place(
    folder: &File,
    name: &str,
    text: &str,
    owner: Owner,
) -> io::Result<()> {
    // Another container may be writing to the same folder.
    let temporary = format!(".purser-feed.{:x}.tmp", RandomState::new().hash_one(name));
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = rustix::fs::openat(folder, &temporary, flags, Mode::RUSR | Mode::WUSR)?;
    let written = owner.give(&file).and_then(|()| File::from(file).write_all(text.as_bytes()));
    written
        .and_then(|()| Ok(rustix::fs::renameat(folder, &temporary, folder, name)?))
        .inspect_err(|_| _ = rustix::fs::unlinkat(folder, &temporary, AtFlags::empty()))
}

/// Whether the folder is in the container's own layer.
pub(super) fn is_in_root(folder: &File) -> io::Result<bool> {
    Ok(folder.metadata()?.dev() == fs::metadata("/")?.dev())
}

/// A device's major and minor number, and an inode.
type Identity = (u32, u32, u64);

/// With `DONT_SYNC` the kernel sends no request to the mount of a split folder.
fn folder_identity(file: &ContainerPath) -> io::Result<Identity> {
    let folder = file.to_path_buf().with_file_name("");
    let found = rustix::fs::statx(CWD, folder, AtFlags::STATX_DONT_SYNC, StatxFlags::INO)?;
    Ok((found.stx_dev_major, found.stx_dev_minor, found.stx_ino))
}

/// Opens `name` if it is a mount of a file in memory.
fn placeholder(folder: &File, name: &str) -> io::Result<Option<File>> {
    if !is_mounted(folder, name) {
        return Ok(None);
    }
    let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = rustix::fs::openat(folder, name, flags, Mode::empty())?;
    Ok(is_in_memory(&file)?.then(|| file.into()))
}

fn is_in_memory(file: impl AsFd) -> io::Result<bool> {
    Ok(i128::from(rustix::fs::fstatfs(file)?.f_type) == i128::from(libc::TMPFS_MAGIC))
}

/// Notices finished writes in the folders of rotating secrets.
pub(super) struct Watcher(AsyncFd<OwnedFd>);

impl Watcher {
    #[expect(unsafe_code)]
    fn new() -> io::Result<Self> {
        let queue = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
        // SAFETY: the descriptor is owned, so it stays open and the same until this is dropped.
        Ok(Self(unsafe { AsyncFd::register_with_interest(queue, Interest::READABLE) }?))
    }

    pub(super) async fn written(&self) -> io::Result<()> {
        self.0.async_io(Interest::READABLE, take_events).await
    }

    /// The kernel queues an event before the program's `close` or `rename` returns.
    pub(super) fn take_written(&self) -> bool {
        take_events(self.0.get_ref()).is_ok()
    }
}

/// Discards the events. The caller reads all the files again, since they are few and in memory.
fn take_events(queue: &OwnedFd) -> io::Result<()> {
    Ok(rustix::io::read(queue, &mut [0; 4096]).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rotate(fed: &str, contents: &str) -> Result<String, String> {
        let form = Form::of(&Secret::from_json(fed.as_bytes()).unwrap());
        form.read(contents).map(|value| value.expose_json().into()).map_err(|e| e.to_string())
    }

    #[test]
    fn a_value_comes_back_in_the_form_in_which_it_was_fed() {
        assert_eq!(rotate(r#""a""#, "{\"b\":1}\n").unwrap(), r#""{\"b\":1}\n""#);
        assert_eq!(rotate(r#""{}""#, "{\"b\":1}\n").unwrap(), r#""{\"b\":1}\n""#);
        assert_eq!(rotate("{}", "\u{feff}{\"b\":1}\r\n").unwrap(), r#"{"b":1}"#);
    }

    #[test]
    fn only_a_document_has_to_stay_json() {
        assert!(rotate("{}", "{\"b\":").is_err());
        assert!(rotate(r#"" [1]\n""#, "[1").is_err());
        assert_eq!(rotate(r#""123""#, "abc").unwrap(), r#""abc""#);
    }

    #[test]
    fn a_blank_file_is_no_value() {
        assert_eq!(rotate(r#""a""#, " \n").unwrap_err(), "is empty");
    }
}
