//! Paths and mounts by descriptor, so that no link in an image or a volume leads out of it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Uid, chownat, fstat, mkdirat, mknodat,
    openat2, readlinkat,
};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};

/// The user and group that own new files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Owner {
    pub(super) uid: Uid,
    pub(super) gid: Gid,
}

impl Owner {
    pub(super) const ROOT: Self = Self { uid: Uid::ROOT, gid: Gid::ROOT };

    /// Makes it the owner of the entry `name` of `folder`; an empty name is `folder` itself.
    pub(super) fn give(self, folder: impl AsFd, name: &OsStr) -> io::Result<()> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        Ok(chownat(folder, name, Some(self.uid), Some(self.gid), flags)?)
    }
}

/// A container's root, in which paths resolve as they will for its processes.
pub(super) struct Tree(File);

impl Tree {
    pub(super) fn open(root: impl AsRef<Path>) -> io::Result<Self> {
        File::open(root).map(Self)
    }

    pub(super) fn find(&self, path: &Path) -> io::Result<OwnedFd> {
        resolve(&self.0, path, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS)
    }

    /// The path that `file` has for the container.
    pub(super) fn locate(&self, file: impl AsFd) -> io::Result<PathBuf> {
        let (root, path) = (path_of(&self.0).read_link()?, path_of(&file).read_link()?);
        Ok(Path::new("/").join(path.strip_prefix(root).map_err(io::Error::other)?))
    }

    pub(super) fn make_folder(&self, path: &Path, owner: Owner) -> io::Result<OwnedFd> {
        self.make(path, FileType::Directory, owner)
    }

    /// Finds `path`, making it as an empty `kind` if it is missing, and its parents likewise.
    pub(super) fn make(&self, path: &Path, kind: FileType, owner: Owner) -> io::Result<OwnedFd> {
        let missing = match self.find(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => error,
            found => return found,
        };
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(missing)?;
        let folder = self.make_folder(parent, owner)?;
        // A link to something missing. A loop of links has already failed in `find`.
        if let Ok(target) = readlinkat(&folder, name, Vec::new()) {
            return self.make(&parent.join(OsStr::from_bytes(target.as_bytes())), kind, owner);
        }
        let made = match kind {
            FileType::Directory => mkdirat(&folder, name, Mode::from_raw_mode(0o755)),
            _ => mknodat(&folder, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
        };
        // In a shared volume, another launcher may have been first.
        if made != Err(Errno::EXIST) {
            made?;
            owner.give(&folder, name)?;
        }
        self.find(path)
    }
}

/// An `O_PATH` descriptor for `path`.
pub(super) fn resolve(from: impl AsFd, path: &Path, how: ResolveFlags) -> io::Result<OwnedFd> {
    loop {
        match openat2(&from, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), how) {
            // A rename or a mount anywhere on the host can make the kernel ask to retry a `..`.
            Err(Errno::AGAIN) => {}
            result => return Ok(result?),
        }
    }
}

/// A path that leads to exactly the file that is open.
pub(super) fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

pub(super) fn kind_of(file: impl AsFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode))
}

pub(super) fn is_same(one: impl AsFd, other: impl AsFd) -> bool {
    let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    fstat(one).map(identity).is_ok_and(|one| fstat(other).map(identity) == Ok(one))
}

/// A detached mount of `file`, with all that is mounted below it.
pub(super) fn clone_mount(file: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    Ok(open_tree(file, "", flags)?)
}

/// A detached, empty tmpfs.
pub(super) fn tmpfs(size: u64, mode: u32) -> io::Result<OwnedFd> {
    let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "size", size.max(1).to_string())?;
    fsconfig_set_string(&context, "mode", format!("{mode:o}"))?;
    fsconfig_create(&context)?;
    let flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

pub(super) fn attach(mount: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(mount, "", target, "", flags)?)
}
