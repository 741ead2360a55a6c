//! A split folder: the folder of a rotating secret, when it lies in a writable volume.
//!
//! The proxy mounts over it, and sends each operation either to the volume or to a tmpfs. The tmpfs
//! gets the secrets, and the files that [`login`] judges to be copies of them. All other writes go
//! straight to the volume, so a killed container loses none. A wrong guess only delays a write:
//! [`Split::save`] moves each file that has no token to the volume.
//!
//! A file in memory is at `/ID/NAME`, where `ID` is the id of its folder on the volume. It hides the
//! volume's file of that name. A temporary file that gets an ordinary name moves to the volume.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc;
use std::{io, mem, thread};

use anyhow::Context;
use bytes::Bytes;
use purser_wire::payload::ContainerPath;
use purser_wire::payload::boot::Boot;
use purser_wire::payload::fuse::op::{Access, Attributes, Done, Handle, Op, Path, ROOT_ID, Target};
use purser_wire::payload::fuse::{FileKind, Mount};
use rustix::fs::{self, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::folder::{Folder, identity, parent_and_name, path_of, reopen};
use super::ops::{self, Lender};
use super::{act_as_user, login};
use crate::file::MAX_FILE;
use crate::files::Ending;
use crate::files::mount::{Job, Mounter, forget_all, serve_locally};
use crate::process::Owner;

/// A secret's file that lies directly in a split folder.
pub(crate) struct SecretName {
    pub(crate) name: String,
    pub(crate) rotates: bool,
}

/// Returns the volume's folder, which the mount now hides, the secrets' folder in memory, and the
/// queue of the thread that serves both.
pub(in crate::files) fn mount(
    path: &ContainerPath,
    secrets: Vec<SecretName>,
    mounter: &Mounter,
    boot: &Boot,
) -> anyhow::Result<(OwnedFd, File, mpsc::Sender<Job>)> {
    let volume = fs::open(path.to_path_buf(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let mut made = mounter.mount(&Mount { path: path.clone(), kind: FileKind::Directory })?;
    let memory = made.memory.take().context("the runtime sent no tmpfs")?;
    let shown_owner = Owner::in_mounts(boot);
    let (owner, top) = (Owner::of(boot), ROOT_ID.to_string());
    fs::mkdirat(&memory, &top, Mode::RWXU)?;
    let top = fs::openat(&memory, top, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    owner.give(&top)?;

    let (folder, boot) = (Folder::new(volume.try_clone()?, Some(memory))?, boot.clone());
    let (jobs, queue) = mpsc::channel::<Job>();
    let path = path.clone();
    let work = move || {
        act_as_user(&boot)?;
        let (known, unwritten, folders, judged, hasher) = Default::default();
        let lender = Lender::new(folder);
        let mut split = Split { path, lender, secrets, known, unwritten, folders, judged, hasher };
        for job in queue {
            match job {
                Job::Perform(op, reply) => drop(reply.send(split.perform(op))),
                Job::Save(ending, reply) => drop(reply.send(split.save(ending))),
            }
        }
        io::Result::Ok(())
    };
    let worker = thread::Builder::new().name("split".into()).spawn(work);
    worker
        .and_then(|_| serve_locally(made, jobs.clone(), shown_owner))
        .context("no thread starts; raise `pids`")?;
    Ok((volume, top.into(), jobs))
}

/// For each file that the last save left in memory: a hash of it, and whether it is kept from the
/// volume. An unchanged file is not copied or reported again.
type Judged = HashMap<Path, (u64, bool)>;

struct Split {
    path: ContainerPath,
    lender: Lender,
    secrets: Vec<SecretName>,
    known: login::Known,
    /// The volume's files that are open for writing and have not been written yet, and whether the
    /// open created them.
    unwritten: HashMap<Handle, (Path, bool)>,
    /// The volume's folder for each folder in memory. A descriptor stays valid if it is renamed.
    folders: HashMap<Path, OwnedFd>,
    judged: Judged,
    hasher: RandomState,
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
                let is_new = self.folder().find(&path).is_err();
                let done = self.lender.perform(op)?;
                if let (Done::Opened(handle, _), false) = (&done, is_in_memory(&path)) {
                    self.unwritten.insert(*handle, (path, is_new));
                }
                return Ok(done);
            }
            Op::Write { handle, offset, data } => {
                if let (Some((path, is_new)), Some(0)) = (self.unwritten.remove(handle), offset)
                    && self.known.resembles(data)
                {
                    self.divert(*handle, &path, is_new)?;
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

    /// Writes the files that were kept in memory on a wrong guess to the volume. Returns a line for
    /// each file that stays.
    fn save(&mut self, ending: Ending) -> Vec<String> {
        self.remember_values();
        let (judged, mut lines) = (mem::take(&mut self.judged), Vec::new());
        for (in_memory, folder) in mem::take(&mut self.folders) {
            let entries = self.folder().list(&in_memory, b"").into_iter().flatten().flatten();
            let names = Vec::from_iter(entries.map(|(name, _)| name));
            let parent = self.path_on_volume(&folder);
            for name in &names {
                let path = parent.as_ref().map(|parent| join(parent, name));
                let shown = String::from_utf8_lossy(path.as_ref().unwrap_or(name)).into_owned();
                let saved = path
                    .ok_or(Errno::NOENT)
                    .and_then(|path| self.save_file(&path, ending, &judged));
                let why = saved.unwrap_or_else(|error| Some(format!("writing it failed: {error}")));
                lines.extend(why.map(|why| {
                    format!("purser: {shown:?} in {} is not saved to the volume: {why}", self.path)
                }));
            }
            if !names.is_empty() {
                self.folders.insert(in_memory, folder);
            }
        }
        forget_all();
        lines
    }

    /// Returns why the file stays in memory, unless that has been reported.
    fn save_file(
        &mut self,
        path: &[u8],
        ending: Ending,
        judged: &Judged,
    ) -> Result<Option<String>> {
        if self.is_secret(path) {
            return Ok(None);
        }
        let source = self.memory_path(path)?;
        let (file, contents, found) =
            (self.open(&source)?, self.read(&source)?, self.stat(&source)?);
        let state = (&contents, found.size, found.mode, found.mtime.secs, found.mtime.nanos);
        let state = self.hasher.hash_one(state);
        let (is_kept, why) = match judged.get(&source) {
            Some(&(before, is_kept)) if before == state => (is_kept, None),
            _ => match self.reason_to_keep(path, &contents, ending) {
                None => self.write_copy(&file, path).map(|_| (false, None))?,
                Some(why) => (true, Some(why.into())),
            },
        };
        // The program may yet write a token to a file that it has open.
        if is_kept || self.lender.is_open(&file) {
            self.judged.insert(source, (state, is_kept));
        } else {
            ops::remove(self.folder(), &source, false)?;
        }
        Ok(why)
    }

    fn reason_to_keep(&self, path: &[u8], contents: &[u8], ending: Ending) -> Option<&'static str> {
        let text = String::from_utf8_lossy(path);
        let extension = |path| std::path::Path::new(path).extension();
        let has_other_extension =
            self.logins().all(|login| extension(&**login) != extension(&*text));
        let is_temporary = self.is_named_after_secret(path)
            || text.split('/').any(login::is_temporary)
            || top_level_name(path).is_some_and(login::ends_in_random)
            || (ending == Ending::CutOff && has_other_extension);
        if self.known.has_token_in(contents) {
            Some("it holds a token of the login")
        } else if self.is_named_after_secret(path) && login::is_compressed(&text) {
            Some("it is a compressed copy of the login")
        } else if is_temporary && self.known.may_be_next(contents) && !self.resembles_login(path) {
            // If the volume has such a file too, this is another account's file, and not temporary.
            Some("it looks like a temporary file with the login's next token")
        } else {
            None
        }
    }

    /// `None` if the folder has been moved out of the split folder.
    fn path_on_volume(&self, folder: &OwnedFd) -> Option<Path> {
        let place = |it: &OwnedFd| std::fs::read_link(path_of(it)).ok();
        let (place, root) = (place(folder)?, place(self.folder().root())?);
        Some(place.strip_prefix(root).ok()?.as_os_str().as_bytes().into())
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

    fn resembles_login(&self, located: &[u8]) -> bool {
        self.read(located).is_ok_and(|contents| self.known.resembles(&contents))
    }

    /// Call before any operation that may remove or empty a secret's file.
    fn remember_values(&mut self) {
        for SecretName { name, .. } in self.secrets.iter().filter(|secret| secret.rotates) {
            if let Ok(value) = self.memory_path(name.as_bytes()).and_then(|path| self.read(&path)) {
                self.known.remember(name, &value);
            }
        }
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
        Ok(join(&self.memory_folder(parent)?, name))
    }

    /// Like `memory_path`, and also creates the folder in memory.
    fn new_memory_path(&mut self, path: &[u8]) -> Result<Path> {
        let (parent, name) = parent_and_name(path);
        let in_memory = self.memory_folder(parent)?;
        match ops::make(self.folder(), &in_memory, libc::S_IFDIR | 0o700) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error),
        }
        self.folders.insert(in_memory.clone(), self.folder().find(parent)?);
        Ok(join(&in_memory, name))
    }

    /// The real path, in memory or on the volume, of the file that the program sees at `path`.
    fn locate(&self, path: &[u8]) -> Path {
        let is_there = |it: &Path| self.is_secret(path) || self.folder().find(it).is_ok();
        self.memory_path(path).ok().filter(is_there).unwrap_or_else(|| path.into())
    }

    /// A volume's file with a reserved name or the login's form is copied to memory first, unless it
    /// is too large for a secret. So the volume's file stays whole until the new one replaces it.
    fn locate_for_writing(&mut self, path: &[u8], is_temporary: bool) -> Result<Path> {
        self.remember_values();
        let located = self.locate(path);
        let size = self.stat(&located).map(|found| found.size);
        if is_in_memory(&located)
            || size.is_ok_and(|size| size > MAX_FILE as u64)
            || !(is_temporary || self.is_reserved(path) || self.resembles_login(path))
        {
            return Ok(located);
        }
        let in_memory = self.new_memory_path(path)?;
        if size.is_ok() {
            self.copy(&self.open(path)?, &in_memory)?;
        }
        Ok(in_memory)
    }

    /// Moves an open file to memory before a login is written to it, if it is still at `path`.
    fn divert(&mut self, handle: Handle, path: &[u8], is_new: bool) -> Result<()> {
        let open = identity(self.lender.file(handle)?);
        let Some(file) = self.open(path).ok().filter(|file| identity(file) == open) else {
            return Ok(());
        };
        let in_memory = self.new_memory_path(path)?;
        self.copy(&file, &in_memory)?;
        if is_new && fs::fstat(&file)?.st_size == 0 {
            ops::remove(self.folder(), path, false).ok();
        }
        Ok(())
    }

    /// Copies a file between the volume and memory. Its open handles then refer to the copy.
    fn copy(&mut self, original: &File, to: &[u8]) -> Result<()> {
        let copy = self.write_copy(original, to)?;
        self.lender.redirect(original, &copy)
    }

    /// Replaces the file at `to` in one step, or leaves it as it was.
    fn write_copy(&self, mut original: &File, to: &[u8]) -> Result<File> {
        let mode = Mode::from_raw_mode(fs::fstat(original)?.st_mode & 0o777);
        let name = format!(".purser-{:x}.tmp", self.hasher.hash_one(to));
        let temporary = join(parent_and_name(to).0, name.as_bytes());
        let mut copy = self.folder().create(&temporary, OFlags::RDWR, mode)?;
        // Sync the copy, since any sync by the program reached only the file in memory.
        let copied = io::copy(&mut original, &mut copy)
            .and_then(|_| copy.set_modified(original.metadata()?.modified()?))
            .and_then(|()| copy.sync_data())
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
            .and_then(|()| ops::rename(self.folder(), &temporary, to, 0));
        if copied.is_err() {
            ops::remove(self.folder(), &temporary, false).ok();
        }
        copied.map(|()| copy)
    }

    /// Before a rename or a link: moves the file `from` to memory or to the volume, wherever it
    /// belongs under the name `to`. Returns the real paths of both names there.
    fn bring_together(&mut self, from: &[u8], to: &[u8]) -> Result<(Path, Path)> {
        self.remember_values();
        let source = self.locate(from);
        let may_hold_secret = || {
            self.is_reserved(to)
                || self.is_named_after_secret(from)
                || self.resembles_login(&source)
                || self.read(&source).is_ok_and(|contents| self.known.has_token_in(&contents))
        };
        match (is_in_memory(&source), self.is_secret(to)) {
            (false, false) => return Ok((source, to.into())),
            (false, true) => {
                let in_memory = self.new_memory_path(from)?;
                self.copy(&self.open(from)?, &in_memory)?;
            }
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
            // Rename the volume's version too, in case the one in memory is never saved.
            if !self.is_secret(from) && !self.is_secret(to) {
                ops::rename(self.folder(), from, to, RenameFlags::NOREPLACE.bits()).ok();
            }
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

    /// Removes the volume's file that a file in memory was hiding, unless `path` is a secret's.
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

fn join(parent: &[u8], name: &[u8]) -> Path {
    if parent.is_empty() { name.into() } else { [parent, name].join(&b'/') }
}

fn is_in_memory(located: &[u8]) -> bool {
    located.starts_with(b"/")
}

fn top_level_name(path: &[u8]) -> Option<&str> {
    str::from_utf8(path).ok().filter(|path| !path.contains('/'))
}
