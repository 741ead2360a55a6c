//! Reads a tree of files that a container may be changing. No link is followed.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, SeekFrom, Stat, openat, seek, statat};
use rustix::io::Errno;

/// The unit of `st_blocks`.
pub(crate) const BLOCK: u64 = 512;

/// An empty file takes an inode and a name, so no entry counts as less than this.
const LEAST_ENTRY: u64 = 4096;

/// A file, a folder or a link that [`walk`] has found.
pub struct Entry<'a> {
    pub parent: BorrowedFd<'a>,
    /// Its name in `parent`.
    pub name: &'a Path,
    /// Its path, which starts with that of the walk's top.
    pub path: &'a Path,
    pub state: Stat,
    /// Set for a folder. Its entries are visited next, unless it could not be opened.
    pub folder: Option<Result<BorrowedFd<'a>, Errno>>,
}

impl Entry<'_> {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.state.st_mode)
    }

    /// Opens the entry without blocking or following a link. It may have been replaced, such as by
    /// a pipe.
    pub fn open(&self, access: OFlags) -> Result<OwnedFd, Errno> {
        let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        openat(self.parent, self.name, flags, Mode::empty())
    }
}

/// Whether the error means only that an entry was removed or replaced since it was listed.
pub fn has_vanished(error: Errno) -> bool {
    matches!(error, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

/// Visits `top` in `parent`, and then all that is in it, at any depth.
pub fn walk(
    parent: impl AsFd,
    top: &Path,
    mut visit: impl FnMut(&Entry) -> io::Result<()>,
) -> io::Result<()> {
    let mut enter = |parent: BorrowedFd, name: &Path, path: &Path| -> io::Result<Option<Dir>> {
        let state = match statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(error) if has_vanished(error) => return Ok(None),
            state => state?,
        };
        let entry = Entry { parent, name, path, state, folder: None };
        let opened = entry.kind().is_dir().then(|| entry.open(OFlags::DIRECTORY));
        let folder = opened.as_ref().map(|it| it.as_ref().map(AsFd::as_fd).map_err(|it| *it));
        visit(&Entry { folder, ..entry })?;
        Ok(opened.and_then(Result::ok).map(Dir::new).transpose()?)
    };
    let mut path = PathBuf::from(top);
    let mut open = Vec::from_iter(enter(parent.as_fd(), top, top)?);
    while let Some(folder) = open.last_mut() {
        let Some(entry) = folder.read().transpose()? else {
            open.pop();
            path.pop();
            continue;
        };
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            let name = Path::new(OsStr::from_bytes(name));
            path.push(name);
            match enter(folder.fd()?, name, &path)? {
                Some(inner) => open.push(inner),
                None => _ = path.pop(),
            }
        }
    }
    Ok(())
}

/// Adds up the space that files take. A file with several names counts once.
#[derive(Default)]
pub(crate) struct Usage {
    pub(crate) bytes: u64,
    /// The unwritten parts of sparse files.
    pub(crate) holes: u64,
    seen: HashSet<u64>,
}

impl Usage {
    /// Returns `false` if the file has been counted already.
    pub(crate) fn add(&mut self, inode: u64, length: u64, blocks: u64) -> bool {
        let is_new = self.seen.insert(inode);
        if is_new {
            let bytes = blocks.saturating_mul(BLOCK).max(LEAST_ENTRY);
            self.bytes = self.bytes.saturating_add(bytes);
            self.holes = self.holes.saturating_add(length.saturating_sub(bytes));
        }
        is_new
    }

    pub(crate) fn add_entry(&mut self, Entry { state, .. }: &Entry) {
        self.add(state.st_ino, state.st_size as u64, state.st_blocks as u64);
    }
}

/// The bytes that a file or a folder takes on disk, as far as it can be read.
pub fn usage(path: &Path) -> u64 {
    let mut usage = Usage::default();
    let add = |entry: &Entry| {
        usage.add_entry(entry);
        Ok(())
    };
    walk(CWD, path, add).ok();
    usage.bytes
}

/// The parts of a file's first `length` bytes that have been written. The rest reads as zeros.
pub fn written_ranges(file: impl AsFd, length: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut ranges, mut end) = (Vec::new(), 0);
    loop {
        let next = seek(&file, SeekFrom::Data(end))
            .and_then(|start| Ok(start..seek(&file, SeekFrom::Hole(start))?.min(length)));
        match next {
            Ok(range) if !range.is_empty() => {
                end = range.end;
                ranges.push(range);
            }
            Ok(_) | Err(Errno::NXIO) => return Ok(ranges),
            Err(error) => return Err(error.into()),
        }
    }
}
