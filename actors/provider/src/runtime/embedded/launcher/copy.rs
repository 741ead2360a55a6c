//! Copies a folder that a container may be changing meanwhile.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{
    FileType, Mode, OFlags, ResolveFlags, chmod, fstat, mkdirat, openat, readlinkat, symlinkat,
};

use super::tree::{Owner, path_of, resolve};

/// Deeper folders are refused, since each level takes stack and descriptors.
pub(super) const MAX_DEPTH: usize = 128;

/// Fills the empty folder `to` with the files, folders and links of `from`, all given to `owner`.
pub(super) fn copy_folder(from: impl AsFd, to: impl AsFd, owner: Owner) -> io::Result<()> {
    copy_level(from.as_fd(), to.as_fd(), owner, MAX_DEPTH)?;
    owner.give(&to, "".as_ref())?;
    Ok(chmod(path_of(&to), Mode::from_raw_mode(fstat(from)?.st_mode & 0o1777) | Mode::RWXU)?)
}

fn copy_level(from: BorrowedFd, to: BorrowedFd, owner: Owner, depth: usize) -> io::Result<()> {
    let depth =
        depth.checked_sub(1).ok_or_else(|| io::Error::other("its folders nest too deep"))?;
    for entry in fs::read_dir(path_of(from))? {
        let name = entry?.file_name();
        // Opened once, without following, so that it cannot be swapped after it is examined.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let original = match openat(from, &name, flags, Mode::empty()) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            original => original?,
        };
        let mode = fstat(&original)?.st_mode;
        let permissions = Mode::from_raw_mode(mode & 0o1777);
        match FileType::from_raw_mode(mode) {
            FileType::Symlink => symlinkat(readlinkat(&original, "", Vec::new())?, to, &name)?,
            FileType::RegularFile => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut copy = File::from(openat(to, &name, flags, Mode::empty())?);
                io::copy(&mut File::open(path_of(&original))?, &mut copy)?;
                chmod(path_of(copy.as_fd()), permissions)?;
            }
            FileType::Directory => {
                mkdirat(to, &name, Mode::RWXU)?;
                let copy = resolve(to, name.as_ref(), ResolveFlags::NO_SYMLINKS)?;
                copy_level(original.as_fd(), copy.as_fd(), owner, depth)?;
                chmod(path_of(copy.as_fd()), permissions)?;
            }
            _ => continue,
        }
        owner.give(to, &name)?;
    }
    Ok(())
}
