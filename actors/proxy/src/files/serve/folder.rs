//! The lent folder, and the only way from a path to a file in it.
//!
//! No link is ever followed here. The borrower's kernel follows them, among the borrower's files.

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use purser_wire::payload::ContainerPath;
use purser_wire::payload::fuse::op::{Attributes, ROOT_ID};
use purser_wire::payload::fuse::{Serve, Time};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, Stat, fstat, openat, openat2,
    statat,
};
use rustix::io::Errno;

use super::Secrets;
use super::refusal::Refusal;

type Result<T, E = Errno> = std::result::Result<T, E>;

/// A name in a folder, with its inode's number and its type.
type Entry = (Vec<u8>, u64, FileType);

/// These are never lent. The proxy's binary is in `/dev`, and the rest of its state is in `/proc`.
const SYSTEM: [&[u8]; 3] = [b"proc", b"sys", b"dev"];

const PATH: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const FOLDER: OFlags = PATH.union(OFlags::DIRECTORY);
const BENEATH: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);

pub(super) struct Folder {
    root: OwnedFd,
    root_inode: u64,
    /// The tmpfs of a split folder. A path that starts with `/` is in it.
    memory: Option<OwnedFd>,
    only: Option<String>,
    is_container_root: bool,
    /// The devices met so far, the root's first. A device's index is part of a file's id.
    devices: RefCell<Vec<u64>>,
}

impl Folder {
    pub(super) fn new(root: OwnedFd, memory: Option<OwnedFd>) -> Result<Self> {
        let (device, root_inode) = identity(&root)?;
        let devices = vec![device].into();
        Ok(Self { root, root_inode, memory, only: None, is_container_root: false, devices })
    }

    /// A symbolic link in the path is refused, since an earlier borrower may have left it there.
    pub(super) fn open(serve: &Serve, secrets: &Secrets) -> Result<Self, Refusal> {
        let mut path = serve.path.to_path_buf();
        path.extend(&serve.only);
        let top = serve.path.components().first().or(serve.only.as_ref());
        if top.is_some_and(|top| SYSTEM.contains(&top.as_bytes())) {
            return Err(Refusal::System(path));
        }
        let refusal = |error| match error {
            Errno::NOENT => Refusal::Missing(path.clone()),
            Errno::LOOP => Refusal::Link(path.clone()),
            Errno::NOTDIR => Refusal::NotFolder(path.clone()),
            error => Refusal::Other(path.clone(), error.into()),
        };
        let how = ResolveFlags::NO_SYMLINKS;
        let root = openat2(CWD, serve.path.to_path_buf(), FOLDER, Mode::empty(), how);
        let root = root.and_then(|root| secrets.under_mounts(root));
        let folder = Self {
            only: serve.only.clone(),
            is_container_root: serve.path.is_root(),
            ..root.and_then(|root| Self::new(root, None)).map_err(refusal)?
        };
        if let Some(secret) = secrets.files.iter().find(|file| folder.exposes(file, secrets)) {
            return Err(Refusal::Secret { path, secret: secret.clone() });
        }
        match serve.only.as_ref().map(|name| kind(folder.entry_file(name)?)).transpose() {
            Ok(None | Some(FileType::RegularFile)) => Ok(folder),
            Ok(Some(FileType::Symlink)) => Err(Refusal::Link(path)),
            Ok(Some(_)) => Err(Refusal::NotFile(path)),
            Err(error) => Err(refusal(error)),
        }
    }

    pub(super) fn root(&self) -> &OwnedFd {
        &self.root
    }

    fn entry_file(&self, name: &str) -> Result<OwnedFd> {
        if name.contains('/') { Err(Errno::INVAL) } else { self.find(name.as_bytes()) }
    }

    /// Whether lending this folder would expose `secret`. Compares inodes and not paths, since
    /// links and volumes give one folder several paths. An error counts as exposed.
    fn exposes(&self, secret: &ContainerPath, secrets: &Secrets) -> bool {
        let Some((parent, name)) = secret.split() else { return false };
        let search = || {
            let root = identity(&self.root)?;
            let folder = openat(CWD, parent.to_path_buf(), FOLDER, Mode::empty())?;
            let mut folder = secrets.under_mounts(folder)?;
            if let Some(only) = &self.only {
                return Ok(only == name && identity(&folder)? == root);
            }
            let mut below = None;
            loop {
                match identity(&folder)? {
                    here if here == root => return Ok(true),
                    here if below.replace(here) == Some(here) => return Ok(false),
                    _ => {
                        folder =
                            secrets.under_mounts(openat(&folder, "..", FOLDER, Mode::empty())?)?
                    }
                }
            }
        };
        search().unwrap_or_else(|error: Errno| error != Errno::NOENT)
    }

    /// The folder that `path` starts from, and the path relative to it.
    fn start<'a>(&self, path: &'a [u8]) -> (&OwnedFd, &'a [u8]) {
        self.memory.as_ref().zip(path.strip_prefix(b"/")).unwrap_or((&self.root, path))
    }

    fn check(&self, path: &[u8]) -> Result<()> {
        let (_, path) = self.start(path);
        let mut names = path.split(|byte| *byte == b'/');
        if !path.is_empty() && names.clone().any(|name| matches!(name, b"" | b"." | b"..")) {
            return Err(Errno::INVAL);
        }
        let is_system = self.is_container_root && names.next().is_some_and(|n| SYSTEM.contains(&n));
        let is_beside = self.only.as_ref().is_some_and(|only| only.as_bytes() != path);
        if is_system || is_beside { Err(Errno::NOENT) } else { Ok(()) }
    }

    fn resolve(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
        let (start, path) = self.start(path);
        let path = if path.is_empty() { b"." } else { path };
        openat2(start, path, flags, Mode::empty(), BENEATH)
    }

    /// An `O_PATH` descriptor of whatever is at `path`. If that is a link, it is not followed.
    pub(super) fn find(&self, path: &[u8]) -> Result<OwnedFd> {
        self.check(path)?;
        self.resolve(path, PATH | OFlags::NOFOLLOW)
    }

    /// The folder that holds `path`, and the name in it.
    pub(super) fn entry<'a>(&self, path: &'a [u8]) -> Result<(OwnedFd, &'a [u8])> {
        self.check(path)?;
        match parent_and_name(path) {
            (_, b"") => Err(Errno::BUSY),
            (parent, name) => Ok((self.resolve(parent, FOLDER)?, name)),
        }
    }

    /// Makes a new file, and fails if anything has its name.
    pub(super) fn create(&self, path: &[u8], access: OFlags, mode: Mode) -> Result<File> {
        let (parent, name) = self.entry(path)?;
        let flags = access | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        openat(parent, name, flags, mode).map(File::from)
    }

    /// The entries whose names sort after `after`, in order. Each is read with `stat` lazily.
    pub(super) fn list(
        &self,
        path: &[u8],
        after: &[u8],
    ) -> Result<impl Iterator<Item = Result<(Vec<u8>, Stat)>> + use<>> {
        let (folder, entries) = self.read(path, after)?;
        Ok(entries.into_iter().filter_map(move |(name, ..)| {
            match statat(&folder, &*name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => None,
                found => Some(found.map(|stat| (name, stat))),
            }
        }))
    }

    /// The entries in order, each with only its id and its type. That needs no `stat` of each.
    pub(super) fn names(&self, path: &[u8]) -> Result<Vec<(Vec<u8>, Attributes)>> {
        let (folder, entries) = self.read(path, b"")?;
        let (device, _) = identity(folder)?;
        let describe = |(name, inode, kind): Entry| {
            let (id, mode) = (self.id(device, inode), kind.as_raw_mode());
            let attributes = Attributes { id, mode, ..Attributes::default() };
            (kind != FileType::Unknown).then_some((name, attributes)).ok_or(Errno::OPNOTSUPP)
        };
        entries.into_iter().map(describe).collect()
    }

    fn read(&self, path: &[u8], after: &[u8]) -> Result<(OwnedFd, Vec<Entry>)> {
        self.check(path)?;
        let folder = self.resolve(path, OFlags::DIRECTORY | OFlags::CLOEXEC)?;
        let hides = |name: &[u8]| {
            matches!(name, b"." | b"..") || (path.is_empty() && self.check(name).is_err())
        };
        let (mut entries, mut buffer) = (Vec::new(), Vec::with_capacity(32 << 10));
        let mut reader = RawDir::new(&folder, buffer.spare_capacity_mut());
        while let Some(entry) = reader.next().transpose()? {
            let name = entry.file_name().to_bytes();
            if name > after && !hides(name) {
                entries.push((name.to_vec(), entry.ino(), entry.file_type()));
            }
        }
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        Ok((folder, entries))
    }

    /// A file's id. It is the inode number where possible, so that git's index is valid in both
    /// containers.
    fn id(&self, device: u64, inode: u64) -> u64 {
        let mut devices = self.devices.borrow_mut();
        if !devices.contains(&device) {
            devices.push(device);
        }
        let place = devices.iter().take_while(|other| **other != device).count();
        match inode ^ (place as u64).reverse_bits() {
            id if id == self.root_inode => ROOT_ID,
            ROOT_ID => self.root_inode,
            id => id,
        }
    }

    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ by architecture")]
    pub(super) fn attributes(&self, stat: &Stat) -> Attributes {
        let time = |secs, nanos| Time { secs: secs as i64, nanos: nanos as u32 };
        Attributes {
            id: self.id(stat.st_dev, stat.st_ino),
            mode: stat.st_mode,
            links: stat.st_nlink as u32,
            size: stat.st_size as u64,
            blocks: stat.st_blocks as u64,
            atime: time(stat.st_atime, stat.st_atime_nsec),
            mtime: time(stat.st_mtime, stat.st_mtime_nsec),
            ctime: time(stat.st_ctime, stat.st_ctime_nsec),
        }
    }
}

pub(super) fn parent_and_name(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|byte| *byte == b'/') {
        // The slash at the start of a path in memory belongs to the parent.
        Some(slash) => (&path[..slash.max(1)], &path[slash + 1..]),
        None => (&[], path),
    }
}

pub(super) fn identity(file: impl AsFd) -> Result<(u64, u64)> {
    fstat(file).map(|stat| (stat.st_dev, stat.st_ino))
}

pub(super) fn kind(file: impl AsFd) -> Result<FileType> {
    fstat(file).map(|stat| FileType::from_raw_mode(stat.st_mode))
}

/// A path that leads to exactly this file, for the calls that take no `O_PATH` descriptor.
pub(super) fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Reopens a regular file. It never opens a FIFO or a device, and never waits for a lease.
pub(super) fn reopen(file: impl AsFd, access: OFlags) -> Result<File> {
    match kind(&file)? {
        FileType::RegularFile => {
            let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
            openat(CWD, path_of(&file), flags, Mode::empty()).map(File::from)
        }
        FileType::Directory => Err(Errno::ISDIR),
        FileType::Symlink => Err(Errno::LOOP),
        _ => Err(Errno::NXIO),
    }
}
