//! Performs ops with system calls.

use std::collections::HashMap;
use std::fs::File;
use std::io::IoSlice;
use std::os::fd::{AsFd, OwnedFd};

use bytes::Bytes;
use purser_wire::payload::fuse::MAX_DATA;
use purser_wire::payload::fuse::op::{Access, Change, Done, Handle, Op, Space, Target, When};
use rustix::buffer::spare_capacity;
use rustix::fs::{
    self, AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps,
};
use rustix::io::{self, Errno, ReadWriteFlags, Result};

use super::folder::{Folder, identity, kind, path_of, reopen};
use super::locks::{self, Locks};

/// How many files one borrower may have open.
const MAX_OPEN: usize = 4096;

/// Entries per page of a listing. This many of the longest names fit in one answer.
const PAGE: usize = 6000;

pub(super) struct Lender {
    folder: Folder,
    open: HashMap<Handle, File>,
    last_handle: Handle,
    locks: Locks,
}

impl Lender {
    pub(super) fn new(folder: Folder) -> Self {
        Self { folder, open: HashMap::new(), last_handle: 0, locks: Locks::default() }
    }

    pub(super) fn folder(&self) -> &Folder {
        &self.folder
    }

    pub(super) fn perform(&mut self, op: Op) -> Result<Done> {
        let folder = &self.folder;
        let file = |handle| self.open.get(&handle).ok_or(Errno::BADF);
        let find = |target| match target {
            Target::Path(path) => folder.find(&path),
            Target::Handle(handle) => io::fcntl_dupfd_cloexec(file(handle)?, 0),
        };
        let stat = |file: OwnedFd| Ok(Done::Attributes(folder.attributes(&fs::fstat(file)?)));
        match op {
            Op::Stat(target) => return stat(find(target)?),
            Op::List { path, after } => {
                let mut rest = folder.list(&path, &after)?;
                let page = rest.by_ref().take(PAGE);
                let page = page.map(|entry| entry.map(|(name, it)| (name, folder.attributes(&it))));
                let entries = page.collect::<Result<_>>()?;
                return Ok(Done::Entries { entries, more: rest.next().is_some() });
            }
            Op::Names(path) => {
                let mut entries = folder.names(&path)?;
                let more = entries.len() > PAGE;
                entries.truncate(PAGE);
                return Ok(Done::Entries { entries, more });
            }
            Op::Open { .. } | Op::Create { .. } if self.open.len() >= MAX_OPEN => Err(Errno::MFILE),
            Op::Open { path, access } => {
                return self.keep(reopen(folder.find(&path)?, flags(access))?);
            }
            Op::Create { path, access, mode, exclusive, truncate } => {
                let mode = permissions(mode, FileType::RegularFile);
                let file = match folder.create(&path, flags(access), mode) {
                    Err(Errno::EXIST) if !exclusive => {
                        let truncate = if truncate { OFlags::TRUNC } else { OFlags::empty() };
                        reopen(folder.find(&path)?, flags(access) | truncate)
                    }
                    created => created,
                };
                return self.keep(file?);
            }
            Op::Close(handle) => {
                self.locks.close(handle);
                self.open.remove(&handle).map(drop).ok_or(Errno::BADF)
            }
            Op::Read { handle, offset, length } => {
                return read(file(handle)?, offset, length).map(|data| Done::Data { data });
            }
            Op::Write { handle, offset, data } => write(file(handle)?, offset, &data),
            Op::Change(target, wanted) => {
                let file = find(target)?;
                change(&file, wanted)?;
                return stat(file);
            }
            Op::Make { path, mode } => {
                make(folder, &path, mode)?;
                return stat(folder.find(&path)?);
            }
            Op::Symlink { path, target } => {
                let (parent, name) = folder.entry(&path)?;
                fs::symlinkat(target, parent, name)?;
                return stat(folder.find(&path)?);
            }
            Op::ReadLink(path) => {
                let target = fs::readlinkat(folder.find(&path)?, "", Vec::new())?;
                return Ok(Done::Data { data: target.into_bytes().into() });
            }
            Op::Link { from, to } => {
                let (old, new) = (folder.entry(&from)?, folder.entry(&to)?);
                fs::linkat(old.0, old.1, new.0, new.1, AtFlags::empty())?;
                return stat(folder.find(&to)?);
            }
            Op::Remove { path, folder: is_folder } => remove(folder, &path, is_folder),
            Op::Rename { from, to, flags } => rename(folder, &from, &to, flags),
            Op::Sync { target, data_only } => sync(find(target)?, data_only),
            Op::Space => return space(folder),
            Op::Access { path, mask } => {
                let mask = fs::Access::from_bits_truncate(mask);
                fs::accessat(CWD, path_of(&folder.find(&path)?), mask, AtFlags::EACCESS)
            }
            Op::Lock { handle, owner, lock } => self.locks.set(handle, file(handle)?, owner, lock),
            Op::TestLock { handle, owner, lock } => {
                return self.locks.test(file(handle)?, owner, lock).map(Done::Conflict);
            }
            Op::Flock { handle, kind } => locks::flock(file(handle)?, kind),
            Op::Allocate { handle, offset, length, mode } => {
                fs::fallocate(file(handle)?, FallocateFlags::from_bits_retain(mode), offset, length)
            }
        }
        .map(|()| Done::Nothing)
    }

    /// Makes every handle that is open on `old` refer to `new`.
    pub(super) fn redirect(&mut self, old: &File, new: &File) -> Result<()> {
        let old = identity(old)?;
        for file in self.open.values_mut().filter(|file| identity(file) == Ok(old)) {
            *file = io::fcntl_dupfd_cloexec(new, 0)?.into();
        }
        Ok(())
    }

    pub(super) fn is_open(&self, file: &File) -> bool {
        let file = identity(file);
        self.open.values().any(|open| identity(open) == file)
    }

    pub(super) fn file(&self, handle: Handle) -> Result<&File> {
        self.open.get(&handle).ok_or(Errno::BADF)
    }

    fn keep(&mut self, file: File) -> Result<Done> {
        let attributes = self.folder.attributes(&fs::fstat(&file)?);
        self.last_handle += 1;
        self.open.insert(self.last_handle, file);
        Ok(Done::Opened(self.last_handle, attributes))
    }
}

fn flags(access: Access) -> OFlags {
    match access {
        Access::Read => OFlags::RDONLY,
        Access::Write => OFlags::WRONLY,
        Access::ReadWrite => OFlags::RDWR,
    }
}

/// Drops the set-user-id bit, and a file's set-group-id bit, so that a borrower cannot create a
/// program that runs as the lender's user.
fn permissions(mode: u32, kind: FileType) -> Mode {
    Mode::from_raw_mode(mode & if kind == FileType::Directory { 0o3777 } else { 0o1777 })
}

pub(super) fn read(file: &File, offset: u64, length: u32) -> Result<Bytes> {
    let length = length as usize;
    if length > MAX_DATA {
        return Err(Errno::MSGSIZE);
    }
    let mut data = Vec::with_capacity(length);
    while data.len() < length {
        let at = offset.saturating_add(data.len() as u64);
        if io::pread(file, spare_capacity(&mut data), at)? == 0 {
            break;
        }
    }
    data.truncate(length);
    Ok(data.into())
}

/// Without an offset it appends.
pub(super) fn write(file: &File, offset: Option<u64>, data: &[u8]) -> Result<()> {
    let mut written = 0;
    while written < data.len() {
        let rest = &data[written..];
        written += match offset {
            Some(offset) => io::pwrite(file, rest, offset.saturating_add(written as u64)),
            None => io::pwritev2(file, &[IoSlice::new(rest)], 0, ReadWriteFlags::APPEND),
        }?;
    }
    Ok(())
}

pub(super) fn change(file: &OwnedFd, Change { size, mode, atime, mtime }: Change) -> Result<()> {
    if let Some(size) = size {
        // Try the descriptor first: one that is open for writing works even if the mode has changed.
        fs::ftruncate(file, size)
            .or_else(|_| fs::ftruncate(reopen(file, OFlags::WRONLY)?, size))?;
    }
    if let Some(mode) = mode {
        match kind(file)? {
            FileType::Symlink => return Err(Errno::OPNOTSUPP),
            kind => fs::chmod(path_of(file), permissions(mode, kind))?,
        }
    }
    if atime.or(mtime).is_some() {
        let timespec = |when| match when {
            None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            Some(When::Now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
            Some(When::At(time)) => Timespec { tv_sec: time.secs, tv_nsec: time.nanos.into() },
        };
        let times = Timestamps { last_access: timespec(atime), last_modification: timespec(mtime) };
        fs::utimensat(file, "", &times, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}

pub(super) fn make(folder: &Folder, path: &[u8], mode: u32) -> Result<()> {
    let (parent, name) = folder.entry(path)?;
    match FileType::from_raw_mode(mode) {
        kind @ FileType::Directory => fs::mkdirat(parent, name, permissions(mode, kind)),
        kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) => {
            fs::mknodat(parent, name, kind, permissions(mode, kind), 0)
        }
        _ => Err(Errno::PERM),
    }
}

pub(super) fn remove(folder: &Folder, path: &[u8], is_folder: bool) -> Result<()> {
    let (parent, name) = folder.entry(path)?;
    fs::unlinkat(parent, name, if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() })
}

pub(super) fn rename(folder: &Folder, from: &[u8], to: &[u8], flags: u32) -> Result<()> {
    let flags = RenameFlags::from_bits_retain(flags);
    if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
        return Err(Errno::INVAL);
    }
    let (old, new) = (folder.entry(from)?, folder.entry(to)?);
    fs::renameat_with(old.0, old.1, new.0, new.1, flags)
}

fn sync(mut file: OwnedFd, data_only: bool) -> Result<()> {
    if kind(&file)? == FileType::Directory {
        file = fs::openat(&file, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    }
    if data_only { fs::fdatasync(file.as_fd()) } else { fs::fsync(file.as_fd()) }
}

fn space(folder: &Folder) -> Result<Done> {
    let space = fs::fstatvfs(folder.root())?;
    Ok(Done::Space(Space {
        block_size: space.f_frsize as u32,
        blocks: space.f_blocks,
        free_blocks: space.f_bfree,
        available_blocks: space.f_bavail,
        files: space.f_files,
        free_files: space.f_ffree,
    }))
}
