//! Converts between the kernel's types and the wire's.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, FileType, INodeNo, TimeOrNow};
use purser_wire::payload::fuse::Time;
use purser_wire::payload::fuse::op::{Access, Attributes, ROOT_ID, When};

use super::nodes::{Entry, is_folder};
use crate::process::Owner;

/// How long the kernel trusts a folder's name or a file's attributes: about one system call's worth.
/// The last name of a path is always looked up again, which fetches fresh attributes.
pub(super) const KERNEL_TTL: Duration = Duration::from_millis(10);

pub(super) fn show(it: &Attributes, owner: Owner) -> FileAttr {
    FileAttr {
        ino: INodeNo(it.id),
        size: it.size,
        blocks: it.blocks,
        atime: system_time(it.atime),
        mtime: system_time(it.mtime),
        ctime: system_time(it.ctime),
        crtime: SystemTime::UNIX_EPOCH,
        kind: file_type(it),
        perm: (it.mode & 0o7777) as u16,
        nlink: it.links,
        uid: owner.uid.as_raw(),
        gid: owner.gid.as_raw(),
        rdev: 0,
        blksize: 128 << 10,
        flags: 0,
    }
}

pub(super) fn entry(folder: INodeNo, name: &OsStr) -> Entry {
    (folder.0, name.as_bytes().to_vec())
}

/// Zero for folders and the root, which the kernel may reach without a lookup.
pub(super) fn attributes_ttl(it: &Attributes) -> Duration {
    if is_folder(it) || it.id == ROOT_ID { Duration::ZERO } else { KERNEL_TTL }
}

pub(super) fn file_type(it: &Attributes) -> FileType {
    match it.mode & libc::S_IFMT {
        libc::S_IFDIR => FileType::Directory,
        libc::S_IFLNK => FileType::Symlink,
        libc::S_IFIFO => FileType::NamedPipe,
        libc::S_IFSOCK => FileType::Socket,
        libc::S_IFCHR => FileType::CharDevice,
        libc::S_IFBLK => FileType::BlockDevice,
        _ => FileType::RegularFile,
    }
}

pub(super) fn access(flags: i32) -> Access {
    match flags & libc::O_ACCMODE {
        libc::O_RDONLY => Access::Read,
        libc::O_WRONLY => Access::Write,
        _ => Access::ReadWrite,
    }
}

pub(super) fn when(time: TimeOrNow) -> When {
    match time {
        TimeOrNow::Now => When::Now,
        TimeOrNow::SpecificTime(time) => When::At(time_of(time)),
    }
}

pub(super) fn time_of(time: SystemTime) -> Time {
    let nanos = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos().cast_signed(),
        Err(before) => -before.duration().as_nanos().cast_signed(),
    };
    const SECOND: i128 = 1_000_000_000;
    Time { secs: nanos.div_euclid(SECOND) as i64, nanos: nanos.rem_euclid(SECOND) as u32 }
}

fn system_time(Time { secs, nanos }: Time) -> SystemTime {
    let whole = Duration::from_secs(secs.unsigned_abs());
    let time = if secs < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    time.and_then(|time| time.checked_add(Duration::from_nanos(nanos.into()))).unwrap_or(UNIX_EPOCH)
}
