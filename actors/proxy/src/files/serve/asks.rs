//! The protocol's nine asks. They support only files and folders, with names in UTF-8.

use bytes::Bytes;
use purser_wire::payload::fuse::FileKind;
use purser_wire::payload::fuse::ask::{Ask, Refused, Setattr, Stat, encode_entries};
use purser_wire::payload::fuse::op::{Attributes, Change, When};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::{self, Errno};

use super::folder::{Folder, reopen};
use super::ops;

pub(super) fn answer(folder: &Folder, ask: &Ask) -> Result<Bytes, Refused> {
    perform(folder, ask).map_err(|error| match error {
        Errno::NOENT | Errno::NOTDIR | Errno::LOOP if ask.is_query() => Refused::Missing,
        error => Refused::Failed(error.to_string()),
    })
}

fn perform(folder: &Folder, ask: &Ask) -> io::Result<Bytes> {
    let find = |path: &str| folder.find(path.as_bytes());
    match ask {
        Ask::Read { path, offset, length } => {
            return ops::read(&reopen(find(path)?, OFlags::RDONLY)?, *offset, *length);
        }
        Ask::List { path } => return list(folder, path),
        Ask::Stat { path } => return stat(folder, &fs::fstat(find(path)?)?),
        Ask::Write { path, offset, bytes } => {
            let file = match folder.create(path.as_bytes(), OFlags::WRONLY, Mode::from(0o644)) {
                Err(Errno::EXIST) => reopen(find(path)?, OFlags::WRONLY),
                created => created,
            };
            ops::write(&file?, Some(*offset), bytes)
        }
        Ask::Remove { path } => match ops::remove(folder, path.as_bytes(), false) {
            Err(Errno::ISDIR) => ops::remove(folder, path.as_bytes(), true),
            removed => removed,
        },
        Ask::Rename { from, to } => ops::rename(folder, from.as_bytes(), to.as_bytes(), 0),
        Ask::Mkdir { path } => ops::make(folder, path.as_bytes(), libc::S_IFDIR | 0o755),
        Ask::Truncate { path, size } => {
            ops::change(&find(path)?, Change { size: Some(*size), ..Change::default() })
        }
        Ask::Setattr { path, set: Setattr { mode, uid, gid, atime, mtime } } => {
            let file = find(path)?;
            if uid.or(*gid).is_some() {
                let (uid, gid) =
                    (uid.map(Uid::from_raw_unchecked), gid.map(Gid::from_raw_unchecked));
                fs::chownat(&file, "", uid, gid, AtFlags::EMPTY_PATH)?;
            }
            let (atime, mtime) = (atime.map(When::At), mtime.map(When::At));
            ops::change(&file, Change { size: None, mode: *mode, atime, mtime })
        }
    }
    .map(|()| Bytes::new())
}

fn kind(stat: &fs::Stat) -> Option<FileKind> {
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Some(FileKind::File),
        FileType::Directory => Some(FileKind::Directory),
        _ => None,
    }
}

fn list(folder: &Folder, path: &str) -> io::Result<Bytes> {
    let mut entries = Vec::new();
    for entry in folder.list(path.as_bytes(), &[])? {
        let (name, stat) = entry?;
        entries.extend(kind(&stat).zip(String::from_utf8(name).ok()));
    }
    // A larger frame would end the link, and with it this container.
    let fits = |body: &Bytes| body.len() <= purser_wire::MAX_MESSAGE;
    encode_entries(&entries).filter(fits).ok_or(Errno::OVERFLOW)
}

fn stat(folder: &Folder, stat: &fs::Stat) -> io::Result<Bytes> {
    let Attributes { mode, size, atime, mtime, ctime, .. } = folder.attributes(stat);
    let (kind, uid, gid) = (kind(stat).ok_or(Errno::NOENT)?, stat.st_uid, stat.st_gid);
    Ok(Stat { kind, size, mode: mode & 0o7777, uid, gid, atime, mtime, ctime }.encode())
}
