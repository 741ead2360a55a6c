//! Translates ops into the protocol's nine asks, for a peer that takes only those.
//!
//! Such a peer identifies files only by their paths. There are no links, and a removed file cannot
//! stay open.

use std::collections::HashMap;
use std::sync::Mutex;

use bytes::Bytes;
use fuser::Errno;
use purser_wire::payload::fuse::ask::{Ask, Refused, Setattr, Stat, decode_entries};
use purser_wire::payload::fuse::op::{
    Attributes, Change, Done, Handle, Op, ROOT_ID, Space, Target, When,
};
use purser_wire::payload::fuse::{FileKind, Time};

use super::convert::time_of;
use super::remote::{Channels, Result};
use super::view::locked;

pub(super) struct Plain {
    channels: Channels,
    ids: Mutex<Ids>,
}

/// A file's id is also its handle.
#[derive(Default)]
struct Ids {
    of_path: HashMap<String, u64>,
    paths: HashMap<u64, String>,
    last: u64,
}

impl Ids {
    fn of(&mut self, path: &str) -> u64 {
        if let Some(id) = self.of_path.get(path) {
            return *id;
        }
        self.last += 1;
        let id = if path.is_empty() { ROOT_ID } else { ROOT_ID + self.last };
        self.set(id, path.to_owned());
        id
    }

    fn set(&mut self, id: u64, path: String) {
        self.paths.insert(id, path.clone());
        self.of_path.insert(path, id);
    }

    fn remove(&mut self, path: &str) {
        self.of_path.remove(path).map(|id| self.paths.remove(&id));
    }

    fn rename(&mut self, from: &str, to: &str) {
        self.remove(to);
        let is_moved = |path: &String, _: &mut u64| {
            path.strip_prefix(from).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        for (path, id) in self.of_path.extract_if(is_moved).collect::<Vec<_>>() {
            self.set(id, format!("{to}{}", &path[from.len()..]));
        }
    }
}

impl Plain {
    pub(super) fn new(channels: Channels) -> Self {
        Self { channels, ids: Mutex::default() }
    }

    pub(super) fn perform(&self, op: Op) -> Result<Done> {
        let opened = |attributes: Attributes| Done::Opened(attributes.id, attributes);
        let of_mode = |mode: u32| Change { mode: Some(mode), ..Change::default() };
        match op {
            Op::Stat(target) => self.stat(&self.path(target)?).map(Done::Attributes),
            Op::List { path, .. } => self.list(&text(path)?),
            Op::Open { path, .. } => self.stat(&text(path)?).map(opened),
            Op::Create { path, mode, exclusive, truncate, .. } => {
                let path = text(path)?;
                let change = match self.stat(&path) {
                    Ok(_) if exclusive => return Err(Errno::EEXIST),
                    Ok(_) => Change { size: truncate.then_some(0), ..Change::default() },
                    Err(Errno::ENOENT) => {
                        self.ask(Ask::Write {
                            path: path.clone(),
                            offset: 0,
                            bytes: Bytes::new(),
                        })?;
                        of_mode(mode)
                    }
                    Err(error) => return Err(error),
                };
                self.change(path, change).map(opened)
            }
            Op::Read { handle, offset, length } => {
                let data = self.ask(Ask::Read { path: self.open(handle)?, offset, length })?;
                Ok(Done::Data { data })
            }
            Op::Write { handle, offset, data } => {
                let path = self.open(handle)?;
                let offset = offset.map_or_else(|| self.stat(&path).map(|it| it.size), Ok)?;
                self.ask(Ask::Write { path, offset, bytes: data }).map(|_| Done::Nothing)
            }
            Op::Change(target, change) => {
                self.change(self.path(target)?, change).map(Done::Attributes)
            }
            Op::Make { path, mode } if mode & libc::S_IFMT == libc::S_IFDIR => {
                let path = text(path)?;
                self.ask(Ask::Mkdir { path: path.clone() })?;
                self.change(path, of_mode(mode)).map(Done::Attributes)
            }
            Op::Remove { path, folder } => {
                let path = text(path)?;
                if folder && !self.entries(&path)?.is_empty() {
                    return Err(Errno::ENOTEMPTY);
                }
                self.ask(Ask::Remove { path: path.clone() })?;
                locked(&self.ids).remove(&path);
                Ok(Done::Nothing)
            }
            Op::Rename { from, to, flags: 0 } => {
                let (from, to) = (text(from)?, text(to)?);
                self.ask(Ask::Rename { from: from.clone(), to: to.clone() })?;
                locked(&self.ids).rename(&from, &to);
                Ok(Done::Nothing)
            }
            Op::Space => Ok(Done::Space(Space { block_size: 4096, ..Space::default() })),
            Op::Close(_) | Op::Sync { .. } | Op::Access { .. } => Ok(Done::Nothing),
            Op::Rename { .. } | Op::ReadLink(_) => Err(Errno::EINVAL),
            Op::Make { .. } | Op::Symlink { .. } | Op::Link { .. } => Err(Errno::EPERM),
            Op::Lock { .. } | Op::TestLock { .. } | Op::Flock { .. } => Err(Errno::ENOLCK),
            Op::Allocate { .. } | Op::Names(_) => Err(Errno::EOPNOTSUPP),
        }
    }

    fn ask(&self, ask: Ask) -> Result<Bytes> {
        ask.decode_answer(&self.channels.ask(&ask)?).map_err(|refused| match refused {
            Refused::Missing => Errno::ENOENT,
            Refused::ReadOnly => Errno::EROFS,
            Refused::Failed(_) => Errno::EIO,
        })
    }

    fn open(&self, handle: Handle) -> Result<String> {
        locked(&self.ids).paths.get(&handle).cloned().ok_or(Errno::ESTALE)
    }

    fn path(&self, target: Target) -> Result<String> {
        match target {
            Target::Path(path) => text(path),
            Target::Handle(handle) => self.open(handle),
        }
    }

    fn stat(&self, path: &str) -> Result<Attributes> {
        let stat = Stat::decode(self.ask(Ask::Stat { path: path.to_owned() })?);
        let Stat { kind, size, mode, atime, mtime, ctime, .. } = stat.ok_or(Errno::EIO)?;
        let kind = if kind == FileKind::File { libc::S_IFREG } else { libc::S_IFDIR };
        let (id, mode, blocks) =
            (locked(&self.ids).of(path), kind | mode & 0o7777, size.div_ceil(512));
        Ok(Attributes { id, mode, links: 1, size, blocks, atime, mtime, ctime })
    }

    fn entries(&self, path: &str) -> Result<Vec<(FileKind, String)>> {
        decode_entries(self.ask(Ask::List { path: path.to_owned() })?).ok_or(Errno::EIO)
    }

    fn list(&self, path: &str) -> Result<Done> {
        let mut entries = Vec::new();
        for (_, name) in self.entries(path)? {
            match self.stat(format!("{path}/{name}").trim_start_matches('/')) {
                Err(Errno::ENOENT) => {}
                found => entries.push((name.into_bytes(), found?)),
            }
        }
        Ok(Done::Entries { entries, more: false })
    }

    fn change(&self, path: String, change: Change) -> Result<Attributes> {
        if let Some(size) = change.size {
            self.ask(Ask::Truncate { path: path.clone(), size })?;
        }
        let time = |when| -> Time {
            match when {
                When::Now => time_of(std::time::SystemTime::now()),
                When::At(time) => time,
            }
        };
        let set = Setattr {
            mode: change.mode.map(|mode| mode & 0o7777),
            atime: change.atime.map(time),
            mtime: change.mtime.map(time),
            ..Setattr::default()
        };
        if set != Setattr::default() {
            self.ask(Ask::Setattr { path: path.clone(), set })?;
        }
        self.stat(&path)
    }
}

fn text(path: Vec<u8>) -> Result<String> {
    String::from_utf8(path).map_err(|_| Errno::EILSEQ)
}
