//! One open folder of a layer. Every operation takes one plain name, and follows no symlink.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self as sys, AtFlags, CWD, FileType, Gid, Mode, OFlags, Timespec, Uid};
use rustix::io::Errno;

use crate::images::limits::Budget;
use crate::images::readers::BUFFER;
use crate::noted_owner;

const OPEN_FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// An ordinary user mounts overlayfs with `userxattr`.
fn opaque_attribute() -> &'static str {
    if is_root() { "trusted.overlay.opaque" } else { "user.overlay.opaque" }
}

pub(super) fn is_opaque(folder: &Path) -> bool {
    sys::lgetxattr(folder, opaque_attribute(), &mut [0; 1]).is_ok()
}

#[derive(Clone, Copy)]
pub(super) struct Attributes {
    mode: u32,
    uid: u32,
    gid: u32,
    modified: i64,
}

impl Attributes {
    const OF_A_NEW_FOLDER: Self = Self { mode: 0o755, uid: 0, gid: 0, modified: 0 };

    /// Some writers leave numbers blank, which means zero.
    pub(super) fn of(header: &tar::Header) -> io::Result<Self> {
        let id = |id: io::Result<u64>| {
            let id = u32::try_from(id.unwrap_or(0)).ok().filter(|&id| id != u32::MAX);
            id.ok_or_else(|| io::Error::other("its owner is not a valid id"))
        };
        let modified = header.mtime().ok().and_then(|time| time.try_into().ok()).unwrap_or(0);
        let mode = header.mode().unwrap_or(0);
        Ok(Self { mode, uid: id(header.uid())?, gid: id(header.gid())?, modified })
    }
}

pub(super) enum Step {
    Folder(Folder),
    Symlink(PathBuf),
}

pub(super) struct Folder {
    own: OwnedFd,
    /// Where `own` is. Like the paths in `below`, it passes through no symlink of a layer.
    path: PathBuf,
    /// The same folder in each lower layer that shows through, the highest first.
    below: Vec<PathBuf>,
}

impl Folder {
    pub(super) fn root(path: &Path, below: &[PathBuf]) -> io::Result<Self> {
        let own = sys::open(path, OPEN_FOLDER, Mode::empty())?;
        let below = if is_opaque(path) { Vec::new() } else { below.to_vec() };
        Ok(Self { own, path: path.to_owned(), below })
    }

    /// One step of a walk. A folder that this layer lacks is made.
    pub(super) fn step(&self, name: &OsStr, budget: &Budget) -> io::Result<Step> {
        match (self.own_type(name)?, self.lower(name)) {
            (Some(FileType::Directory), _) => self.open(name).map(Step::Folder),
            (Some(FileType::Symlink), _) => {
                let target = sys::readlinkat(&self.own, name, Vec::new())?;
                Ok(Step::Symlink(OsString::from_vec(target.into_bytes()).into()))
            }
            (None, Some((path, lower))) if lower.is_symlink() => {
                fs::read_link(path).map(Step::Symlink)
            }
            (None | Some(FileType::CharacterDevice), _) => {
                budget.spend(0)?;
                let folder = self.add_folder(name)?;
                folder.inherit_attributes()?;
                Ok(Step::Folder(folder))
            }
            (Some(_), _) => Err(Errno::NOTDIR.into()),
        }
    }

    /// Overlayfs shows a folder's mode and owner from the highest layer that has it. So a folder
    /// that a layer has only as the parent of its entries must copy them from the layer below.
    pub(super) fn inherit_attributes(&self) -> io::Result<()> {
        let Some(path) = self.below.first() else { return self.set(Attributes::OF_A_NEW_FOLDER) };
        let lower = fs::symlink_metadata(path)?;
        let (uid, gid) = match is_root() {
            true => (lower.uid(), lower.gid()),
            false => noted_owner::read(path).unwrap_or_default(),
        };
        self.set(Attributes { mode: lower.mode(), uid, gid, modified: lower.mtime() })
    }

    /// Without root, folders keep the owner's permissions, so that they can be filled and deleted.
    pub(super) fn set(&self, attributes: Attributes) -> io::Result<()> {
        let mode = attributes.mode | if is_root() { 0 } else { 0o700 };
        apply(&self.own, OsStr::new("."), Attributes { mode, ..attributes }, true)
    }

    pub(super) fn make_opaque(&mut self) -> io::Result<()> {
        self.below.clear();
        Ok(sys::fsetxattr(&self.own, opaque_attribute(), b"y", sys::XattrFlags::empty())?)
    }

    /// Hides what the lower layers have under this name, and leaves this layer's own entry alone.
    pub(super) fn white_out(&self, name: &OsStr) -> io::Result<()> {
        match self.own_type(name)? {
            Some(FileType::Directory) => self.open(name)?.make_opaque(),
            // Add a whiteout only if there is something to hide. In a folder that has no lower
            // folder, overlayfs would list the whiteout itself.
            None if self.lower(name).is_some() => {
                Ok(sys::mknodat(&self.own, name, FileType::CharacterDevice, Mode::empty(), 0)?)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn add_folder(&self, name: &OsStr) -> io::Result<Self> {
        let replaced = self.own_type(name)?;
        if replaced == Some(FileType::Directory) {
            return self.open(name);
        }
        self.remove(name)?;
        sys::mkdirat(&self.own, name, Mode::RWXU)?;
        let mut folder = self.open(name)?;
        if replaced.is_some() {
            folder.make_opaque()?;
        }
        Ok(folder)
    }

    pub(super) fn add_file(
        &self,
        name: &OsStr,
        content: &mut impl Read,
        attributes: Attributes,
    ) -> io::Result<()> {
        // A new inode, since the old one may be linked to a lower layer's.
        self.remove(name)?;
        let new = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(sys::openat(&self.own, name, new, Mode::RUSR | Mode::WUSR)?);
        let mut file = BufWriter::with_capacity(BUFFER, file);
        io::copy(content, &mut file)?;
        file.into_inner()?;
        apply(&self.own, name, attributes, true)
    }

    pub(super) fn add_symlink(
        &self,
        name: &OsStr,
        target: &Path,
        attributes: Attributes,
    ) -> io::Result<()> {
        self.remove(name)?;
        sys::symlinkat(target, &self.own, name)?;
        apply(&self.own, name, attributes, false)
    }

    pub(super) fn add_fifo(&self, name: &OsStr, attributes: Attributes) -> io::Result<()> {
        self.remove(name)?;
        sys::mknodat(&self.own, name, FileType::Fifo, Mode::RUSR, 0)?;
        apply(&self.own, name, attributes, true)
    }

    /// The link's own mode and owner are ignored: the inode may belong to a lower layer.
    pub(super) fn add_hard_link(
        &self,
        name: &OsStr,
        from: &Self,
        target: &OsStr,
    ) -> io::Result<()> {
        self.remove(name)?;
        let linked = match (from.own_type(target)?, from.lower(target)) {
            (None, Some((lower, _))) => sys::linkat(CWD, lower, &self.own, name, AtFlags::empty()),
            (None | Some(FileType::CharacterDevice), _) => {
                return Err(io::Error::other("it is a hard link to a file that the image lacks"));
            }
            (Some(_), _) => sys::linkat(&from.own, target, &self.own, name, AtFlags::empty()),
        };
        Ok(linked?)
    }

    fn open(&self, name: &OsStr) -> io::Result<Self> {
        let own = sys::openat(&self.own, name, OPEN_FOLDER, Mode::empty())?;
        let path = self.path.join(name);
        let mut below: Vec<PathBuf> = Vec::new();
        for (lower, state) in self.lower_entries(name) {
            if !state.is_dir() || is_opaque(below.last().unwrap_or(&path)) {
                break;
            }
            below.push(lower);
        }
        Ok(Self { own, path, below })
    }

    fn remove(&self, name: &OsStr) -> io::Result<()> {
        match sys::unlinkat(&self.own, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(Errno::ISDIR) => fs::remove_dir_all(self.path.join(name)),
            Err(error) => Err(error.into()),
        }
    }

    /// A character device can only be a whiteout.
    fn own_type(&self, name: &OsStr) -> io::Result<Option<FileType>> {
        match sys::statat(&self.own, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(state) => Ok(Some(FileType::from_raw_mode(state.st_mode))),
            Err(Errno::NOENT) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// What the lower layers show under this name.
    fn lower(&self, name: &OsStr) -> Option<(PathBuf, Metadata)> {
        self.lower_entries(name).next().filter(|(_, state)| !state.file_type().is_char_device())
    }

    fn lower_entries(&self, name: &OsStr) -> impl Iterator<Item = (PathBuf, Metadata)> {
        let paths = self.below.iter().map(move |folder| folder.join(name));
        paths.filter_map(|path| fs::symlink_metadata(&path).ok().map(|state| (path, state)))
    }
}

/// A symlink has no mode. The owner comes first, because changing it clears the setuid bit.
fn apply(
    folder: impl AsFd,
    name: &OsStr,
    attributes: Attributes,
    has_mode: bool,
) -> io::Result<()> {
    let Attributes { mode, uid, gid, modified } = attributes;
    if is_root() {
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        sys::chownat(&folder, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    } else {
        let folder = PathBuf::from(format!("/proc/self/fd/{}", folder.as_fd().as_raw_fd()));
        noted_owner::write(&folder.join(name), (uid, gid));
    }
    if has_mode {
        sys::chmodat(&folder, name, Mode::from_raw_mode(mode & 0o7777), AtFlags::empty())?;
    }
    let time = Timespec { tv_sec: modified, tv_nsec: 0 };
    let times = sys::Timestamps { last_access: time, last_modification: time };
    Ok(sys::utimensat(&folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
