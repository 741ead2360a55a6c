//! Access to files that the image or the program may have replaced, such as with a link or a FIFO.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;

/// The most that a secret's file or the image's description may hold.
pub(crate) const MAX_FILE: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("is missing")]
    Missing,
    #[error("is not a regular file")]
    Irregular,
    #[error("is larger than {} MiB", MAX_FILE >> 20)]
    TooLarge,
    #[error("is not UTF-8")]
    NotText,
    #[error("cannot be read: {0}")]
    Other(#[from] io::Error),
}

/// Never waits for a FIFO, a device or a lease.
pub(crate) fn read_text(folder: impl AsFd, name: &str, flags: OFlags) -> Result<String, ReadError> {
    let flags = flags | OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = match rustix::fs::openat(folder, name, flags, Mode::empty()) {
        Ok(file) => File::from(file),
        Err(Errno::NOENT) => return Err(ReadError::Missing),
        Err(Errno::LOOP | Errno::NXIO) => return Err(ReadError::Irregular),
        Err(error) => return Err(ReadError::Other(error.into())),
    };
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(ReadError::Irregular);
    }
    let limit = MAX_FILE as u64 + 1;
    let mut contents = Vec::with_capacity(metadata.len().min(limit) as usize + 1);
    if file.take(limit).read_to_end(&mut contents)? > MAX_FILE {
        return Err(ReadError::TooLarge);
    }
    String::from_utf8(contents).map_err(|_| ReadError::NotText)
}

/// Adds to a file in `/etc`, unless that is a link or belongs to a volume.
pub(crate) fn append_in_etc(name: &str, text: &str) -> io::Result<()> {
    let etc = File::open("/etc")?;
    if etc.metadata()?.dev() != fs::metadata("/")?.dev() || is_mounted(&etc, name) {
        return Ok(());
    }
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC;
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = rustix::fs::openat(etc, name, flags, Mode::from_raw_mode(0o644))?;
    File::from(file).write_all(text.as_bytes())
}

/// Whether `name` is a mount point. A symbolic link is not followed.
pub(crate) fn is_mounted(folder: impl AsFd, name: impl rustix::path::Arg) -> bool {
    let found = rustix::fs::statx(folder, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    found.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
