//! Keeps Purser's own files from a container whose volume holds them.
//!
//! A mount over a single file protects it only until the host replaces that file, as editors do
//! when they save: the kernel then drops the mount. Folders stay, so the guard protects folders:
//!
//! - A hidden folder is covered with an empty one.
//! - The folder of a read-only file is *sealed*: it is mounted read-only, and each of its other
//!   entries is mounted writable over itself. The folder of any link in the path of a hidden folder
//!   or a read-only file is sealed too.
//! - Each folder on the way is *pinned*, by a mount over itself, which cannot be renamed.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use libc::MOUNT_ATTR_RDONLY;
use rustix::fs::ResolveFlags;

use super::source::{Resolution, below};
use super::{sys, tree};
use crate::runtime::embedded::error::{Doing, Error};
use crate::runtime::embedded::message::Guarded;

/// Each entry of a sealed folder costs a mount.
const MAX_MOUNTS: usize = 2000;

/// What to protect in one volume's source, as paths relative to it.
#[derive(Debug, Default)]
pub(super) struct Guard {
    source: PathBuf,
    pub(super) hidden: BTreeSet<PathBuf>,
    read_only: BTreeSet<PathBuf>,
    sealed: BTreeSet<PathBuf>,
    pinned: BTreeSet<PathBuf>,
}

/// A folder that is to be made read-only, once every mount point in it exists.
pub(super) struct Seal {
    folder: PathBuf,
    mount: OwnedFd,
}

impl Guard {
    /// `source` is canonical.
    pub(super) fn of(source: &Path, guarded: &Guarded) -> Result<Self, Error> {
        let resolutions = |paths: &[PathBuf]| -> Result<Vec<_>, Error> {
            paths
                .iter()
                .map(|path| Resolution::of(path).doing(format_args!("find {path:?}")))
                .collect()
        };
        let (hidden, read_only) = (resolutions(&guarded.hidden)?, resolutions(&guarded.read_only)?);
        if let Some(resolution) =
            hidden.iter().find(|resolution| below(&resolution.end, source).is_some())
        {
            return Err(Error::HiddenSource {
                path: source.into(),
                hidden: resolution.end.clone(),
            });
        }

        // What lies inside a hidden folder needs nothing more.
        let is_covered = |path: &Path| {
            hidden
                .iter()
                .any(|resolution| path != resolution.end && path.starts_with(&resolution.end))
        };
        let inside =
            |path: &PathBuf| below(source, path).filter(|_| !is_covered(path)).map(Path::to_owned);
        let mut guard = Self { source: source.into(), ..Self::default() };
        for Resolution { end, .. } in &hidden {
            let Some(relative) = inside(end) else { continue };
            if !end.is_dir() {
                return Err(Error::HoldsHiddenFile { path: source.into(), file: end.clone() });
            }
            guard.hidden.insert(relative);
        }
        guard.read_only.extend(read_only.iter().filter_map(|resolution| inside(&resolution.end)));

        let resolutions = || hidden.iter().chain(&read_only);
        guard
            .pinned
            .extend(resolutions().flat_map(|resolution| &resolution.folders).filter_map(inside));
        let links = resolutions().flat_map(|resolution| &resolution.links).filter_map(inside);
        for entry in links.chain(guard.read_only.iter().cloned()) {
            let nearest_folder = entry.ancestors().skip(1).find(|up| guard.pinned.contains(*up));
            guard.sealed.extend(nearest_folder.map(Path::to_owned));
        }
        Ok(guard)
    }

    /// Guards the source, which is attached as `volume`.
    pub(super) fn apply(&self, volume: &OwnedFd, writable: bool) -> Result<Vec<Seal>, Error> {
        let action = format_args!("guard Purser's own files in {:?}", self.source);
        let mut seals = Vec::new();
        if writable {
            let entries = self.entries_to_mount(volume).doing(action)?;
            if entries.len() > MAX_MOUNTS {
                return Err(Error::TooManyToGuard(self.source.clone()));
            }
            for entry in &entries {
                self.mount_over_itself(volume, entry).doing(action)?;
            }
            for folder in &self.sealed {
                let mount = open(volume, folder).doing(action)?;
                seals.push(Seal { folder: self.source.join(folder).components().collect(), mount });
            }
        }
        for folder in &self.hidden {
            cover(volume, folder).doing(action)?;
        }
        Ok(seals)
    }

    /// Parents come before their children.
    fn entries_to_mount(&self, volume: &OwnedFd) -> io::Result<BTreeSet<PathBuf>> {
        let mut entries = &self.pinned | &self.read_only;
        for folder in &self.sealed {
            for entry in fs::read_dir(tree::path_of(&open(volume, folder)?))? {
                let entry = entry?;
                if !entry.file_type()?.is_symlink() {
                    entries.insert(folder.join(entry.file_name()));
                }
            }
        }
        Ok(entries)
    }

    fn mount_over_itself(&self, volume: &OwnedFd, entry: &Path) -> io::Result<()> {
        let mount = || {
            let mut mount = open(volume, entry)?;
            if entry != Path::new("") {
                let target = mount;
                mount = tree::clone_mount(&target)?;
                tree::attach(&mount, target)?;
            }
            if self.read_only.contains(entry) {
                sys::restrict_mount(&mount, MOUNT_ATTR_RDONLY, true)?;
            }
            Ok::<_, io::Error>(())
        };
        match mount() {
            // The entry is missing. Its folder is sealed, so the container cannot create it.
            Err(gone) if gone.kind() == ErrorKind::NotFound && !self.pinned.contains(entry) => {
                Ok(())
            }
            result => result,
        }
    }
}

impl Seal {
    /// Makes the folder read-only, and returns a warning for the operator.
    pub(super) fn close(self) -> Result<String, Error> {
        sys::restrict_mount(&self.mount, MOUNT_ATTR_RDONLY, false)
            .doing(format_args!("make {:?} read-only", self.folder))?;
        Ok(format!(
            "{:?} holds Purser's config, so the container can change what is in it but cannot \
             add, rename or remove its top entries; to avoid that, mount a folder below it or keep \
             the config elsewhere",
            self.folder
        ))
    }
}

fn cover(volume: &OwnedFd, folder: &Path) -> io::Result<()> {
    let empty = tree::tmpfs(0, 0o555)?;
    sys::restrict_mount(&empty, MOUNT_ATTR_RDONLY, false)?;
    tree::attach(empty, open(volume, folder)?)
}

fn open(volume: &OwnedFd, entry: &Path) -> io::Result<OwnedFd> {
    if entry == Path::new("") {
        return volume.try_clone();
    }
    tree::resolve(volume, entry, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
}
