//! A split folder: the folder of a rotating secret, when it lies in a writable volume.
//!
//! The proxy mounts over it, and sends each operation either to the volume or to a tmpfs. The tmpfs
//! gets the secrets, and the files that [`login`] takes for copies of them. All other writes go
//! straight to the volume, so a killed container loses none.
//!
//! A file in memory is at `/ID/NAME`, where `ID` is the id of its folder on the volume. It hides the
//! volume's file of that name. A temporary file that gets an ordinary name moves to the volume.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::{io, thread};

use anyhow::Context;
use bytes::Bytes;
use purser_wire::payload::ContainerPath;
use purser_wire::payload::boot::Boot;
use purser_wire::payload::fuse::op::{Access, Attributes, Done, Handle, Op, Path, ROOT_ID, Target};
use purser_wire::payload::fuse::{FileKind, Mount};
use rustix::fs::{self, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::folder::{Folder, identity, parent_and_name, reopen};
use super::ops::{self, Lender};
use super::{act_as_user, login};
use crate::file::MAX_FILE;
use crate::files::mount::{Job, Mounter, serve_locally};
use crate::process::Owner;

/// A secret's file that lies directly in a split folder.
pub(crate) struct SecretName {
    pub(crate) name: String,
    pub(crate) rotates: bool,
}

/// Returns the volume's folder, which the mount now hides, and the secrets' folder in memory.
pub(in crate::files) fn mount(
    path: &ContainerPath,
    secrets: Vec<SecretName>,
    mounter: &Mounter,
    boot: &Boot,
) -> anyhow::Result<(OwnedFd, File)> {
    let volume = fs::open(path.to_path_buf(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let mut made = mounter.mount(&Mount { path: path.clone(), kind: FileKind::Directory })?;
    let memory = made.memory.take().context("the runtime sent no tmpfs")?;
    let (owner, top) = (Owner::of(boot), ROOT_ID.to_string());
    fs::mkdirat(&memory, &top, Mode::RWXU)?;
    let top = fs::openat(&memory, top, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    owner.give(&top)?;

    let (folder, boot) = (Folder::new(volume.try_clone()?, Some(memory))?, boot.clone());
    let (jobs, queue) = mpsc::channel::<Job>();
    let work = move || {
        act_as_user(&boot)?;
        let (values, unwritten) = Default::default();
        let mut split = Split { lender: Lender::new(folder), secrets, values, unwritten };
        queue.into_iter().for_each(|(op, reply)| drop(reply.send(split.perform(op))));
        io::Result::Ok(())
    };
    let worker = thread::Builder::new().name("split".into()).spawn(work);
    worker
        .and_then(|_| serve_locally(made, jobs, owner))
        .context("no thread starts; raise `pids`")?;
    Ok((volume, top.into()))
}

struct Split {
    lender: Lender,
    secrets: Vec<SecretName>,
    /// The last value seen in each rotating secret's file, which may since have been deleted.
    values: HashMap<String, Bytes>,
    /// The volume's files that are open for writing and have not been written yet.
    unwritten: HashMap<Handle, Path>,
}

impl Split {
    fn perform(&mut self, mut op: Op) -> Result<Done> {
        let is_temporary = is_mkstemp(&op);
        match &mut op {
            Op::List { path, after } => return self.list(path, after),
            Op::Open { path, access: Access::Write | Access::ReadWrite }
            | Op::Create { path, .. } => {
                *path = self.locate_for_writing(path, is_temporary)?;
                let path = path.clone();
                let done = self.lender.perform(op)?;
                if let (Done::Opened(handle, _), false) = (&done, is_in_memory(&path)) {
                    self.unwritten.insert(*handle, path);
                }
                return Ok(done);
            }
            Op::Write { handle, offset, data } => {
                if let (Some(path), Some(0)) = (self.unwritten.remove(handle), offset)
                    && self.resembles_login(data)
                {
                    self.divert(*handle, &path)?;
                }
            }
            Op::Close(handle) => drop(self.unwritten.remove(handle)),
            Op::Remove { path, folder } => return self.remove(path, *folder),
            Op::Rename { from, to, flags } => return self.rename(from, to, *flags),
            Op::Link { from, to } => (*from, *to) = self.bring_together(from, to)?,
            Op::Stat(Target::Path(path))
            | Op::Change(Target::Path(path), _)
            | Op::Sync { target: Target::Path(path), .. }
            | Op::Open { path, .. }
            | Op::Make { path, .. }
            | Op::Symlink { path, .. }
            | Op::ReadLink(path)
            | Op::Access { path, .. } => *path = self.locate(path),
            _ => {}
        }
        self.lender.perform(op)
    }

    fn folder(&self) -> &Folder {
        self.lender.folder()
    }

    fn is_secret(&self, path: &[u8]) -> bool {
        self.secrets.iter().any(|secret| secret.name.as_bytes() == path)
    }

    fn logins(&self) -> impl Iterator<Item = &String> {
        self.secrets.iter().filter(|secret| secret.rotates).map(|secret| &secret.name)
    }

    fn is_named_after_secret(&self, path: &[u8]) -> bool {
        let is_copy = |name| self.logins().any(|login| login::is_named_after(name, login));
        self.is_secret(path) || top_level_name(path).is_some_and(is_copy)
    }

    /// Whether a file is kept in memory because of its name.
    fn is_reserved(&self, path: &[u8]) -> bool {
        self.is_named_after_secret(path) || top_level_name(path).is_some_and(login::is_temporary)
    }

    fn resembles_login(&self, contents: &[u8]) -> bool {
        self.values.values().any(|value| login::resembles(contents, value))
    }

    /// Call before any operation that may remove or empty a secret's file.
    fn remember_values(&mut self) {
        let read = |name: &String| {
            let value = self.memory_path(name.as_bytes()).and_then(|path| self.read(&path)).ok()?;
            (!value.trim_ascii().is_empty()).then(|| (name.clone(), value))
        };
        let values = Vec::from_iter(self.logins().filter_map(read));
        self.values.extend(values);
    }

    fn open(&self, path: &[u8]) -> Result<File> {
        reopen(self.folder().find(path)?, OFlags::RDONLY)
    }

    fn read(&self, path: &[u8]) -> Result<Bytes> {
        let file = self.open(path)?;
        ops::read(&file, 0, fs::fstat(&file)?.st_size.min(MAX_FILE as _) as u32)
    }

    fn stat(&self, path: &[u8]) -> Result<Attributes> {
        Ok(self.folder().attributes(&fs::fstat(self.folder().find(path)?)?))
    }

    /// The folder in memory that goes with a folder of the volume. It may not exist yet.
    fn memory_folder(&self, path: &[u8]) -> Result<Path> {
        let id = if path.is_empty() { ROOT_ID } else { self.stat(path)?.id };
        Ok(format!("/{id}").into())
    }

    fn memory_path(&self, path: &[u8]) -> Result<Path> {
        let (parent, name) = parent_and_name(path);
        Ok([&self.memory_folder(parent)?, name].join(&b'/'))
    }

    /// The same, and makes its folder.
    fn new_memory_path(&self, path: &[u8]) -> Result<Path> {
        let path = self.memory_path(path)?;
        match ops::make(self.folder(), parent_and_name(&path).0, libc::S_IFDIR | 0o700) {
            Ok(()) | Err(Errno::EXIST) => Ok(path),
            Err(error) => Err(error),
        }
    }

    /// Where the file that the program sees at `path` is.
    fn locate(&self, path: &[u8]) -> Path {
        let is_there = |it: &Path| self.is_secret(path) || self.folder().find(it).is_ok();
        self.memory_path(path).ok().filter(is_there).unwrap_or_else(|| path.into())
    }

    /// A volume's file with a reserved name is copied to memory first, unless it is too large for a
    /// secret.
    fn locate_for_writing(&mut self, path: &[u8], is_temporary: bool) -> Result<Path> {
        self.remember_values();
        let located = self.locate(path);
        if is_in_memory(&located) || !(is_temporary || self.is_reserved(path)) {
            return Ok(located);
        }
        let in_memory = self.memory_path(path)?;
        match self.stat(path) {
            Ok(found) if found.size > MAX_FILE as u64 => return Ok(located),
            Ok(_) => self.copy(&self.open(path)?, &in_memory)?,
            Err(_) => {}
        }
        Ok(in_memory)
    }

    /// Moves an open file to memory before a login is written to it, if it is still at `path`.
    fn divert(&mut self, handle: Handle, path: &[u8]) -> Result<()> {
        let open = identity(self.lender.file(handle)?);
        let Some(file) = self.open(path).ok().filter(|file| identity(file) == open) else {
            return Ok(());
        };
        self.copy(&file, &self.new_memory_path(path)?)?;
        if fs::fstat(&file)?.st_size == 0 {
            ops::remove(self.folder(), path, false).ok();
        }
        Ok(())
    }

    /// Copies a file between the volume and memory. Its open handles then refer to the copy.
    fn copy(&mut self, mut original: &File, to: &[u8]) -> Result<()> {
        let mode = Mode::from_raw_mode(fs::fstat(original)?.st_mode & 0o777);
        ops::remove(self.folder(), to, false).ok();
        let mut copy = self.folder().create(to, OFlags::RDWR, mode)?;
        // If the program synced the file, it did so while the file was in memory.
        let copied = io::copy(&mut original, &mut copy)
            .and_then(|_| copy.set_modified(original.metadata()?.modified()?))
            .and_then(|()| copy.sync_data());
        if let Err(error) = copied {
            ops::remove(self.folder(), to, false).ok();
            return Err(Errno::from_io_error(&error).unwrap_or(Errno::IO));
        }
        self.lender.redirect(original, &copy)
    }

    /// Puts the file `from` on the side where it belongs once it is called `to`, and returns both
    /// paths on that side.
    fn bring_together(&mut self, from: &[u8], to: &[u8]) -> Result<(Path, Path)> {
        self.remember_values();
        let source = self.locate(from);
        let may_hold_secret = || {
            self.is_reserved(to)
                || self.is_named_after_secret(from)
                || self.read(&source).is_ok_and(|contents| self.resembles_login(&contents))
        };
        match (is_in_memory(&source), self.is_secret(to)) {
            (false, false) => return Ok((source, to.into())),
            (false, true) => self.copy(&self.open(from)?, &self.new_memory_path(from)?)?,
            (true, _) if may_hold_secret() => {}
            (true, _) => {
                self.copy(&self.open(&source)?, from)?;
                ops::remove(self.folder(), &source, false)?;
                return Ok((from.into(), to.into()));
            }
        }
        Ok((self.memory_path(from)?, self.new_memory_path(to)?))
    }

    fn rename(&mut self, from: &[u8], to: &[u8], flags: u32) -> Result<Done> {
        // Programs fall back to a plain rename, as on any file system that lacks this flag.
        let is_exchange = flags & RenameFlags::EXCHANGE.bits() != 0;
        if is_exchange && [from, to].iter().any(|path| is_in_memory(&self.locate(path))) {
            return Err(Errno::INVAL);
        }
        let (old, new) = self.bring_together(from, to)?;
        ops::rename(self.folder(), &old, &new, flags)?;
        if is_in_memory(&new) {
            self.remove_hidden(from);
        } else if let Ok(replaced) = self.memory_path(to) {
            ops::remove(self.folder(), &replaced, false).ok();
        }
        Ok(Done::Nothing)
    }

    fn remove(&mut self, path: &[u8], is_folder: bool) -> Result<Done> {
        self.remember_values();
        let located = self.locate(path);
        if is_folder {
            match ops::remove(self.folder(), &self.memory_folder(&located)?, true) {
                Err(Errno::NOENT) => {}
                removed => removed?,
            }
        }
        ops::remove(self.folder(), &located, is_folder)?;
        if is_in_memory(&located) {
            self.remove_hidden(path);
        }
        Ok(Done::Nothing)
    }

    /// Removes the volume's file that one in memory hid. A volume keeps its own file at a secret's path.
    fn remove_hidden(&self, path: &[u8]) {
        if !self.is_secret(path) {
            ops::remove(self.folder(), path, false).ok();
        }
    }

    /// Lists the whole folder at once, since no frame limits the answer's size.
    fn list(&self, path: &[u8], after: &[u8]) -> Result<Done> {
        let folder = self.folder();
        let mut entries: BTreeMap<_, _> = folder.list(path, after)?.collect::<Result<_>>()?;
        entries.retain(|name, _| !path.is_empty() || !self.is_secret(name));
        let in_memory = folder.list(&self.memory_folder(path)?, after);
        entries.extend(in_memory.into_iter().flatten().flatten());
        let entries = entries.into_iter().map(|(name, stat)| (name, folder.attributes(&stat)));
        Ok(Done::Entries { entries: entries.collect(), more: false })
    }
}

/// `mkstemp` and its equivalents create a file in this way, whatever prefix the program chooses.
fn is_mkstemp(op: &Op) -> bool {
    let Op::Create { path, access: Access::ReadWrite, mode, exclusive: true, .. } = op else {
        return false;
    };
    mode & 0o777 == 0o600 && top_level_name(path).is_some_and(login::ends_in_random)
}

fn is_in_memory(located: &[u8]) -> bool {
    located.starts_with(b"/")
}

fn top_level_name(path: &[u8]) -> Option<&str> {
    str::from_utf8(path).ok().filter(|path| !path.contains('/'))
}
