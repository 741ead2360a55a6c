//! The kernel's requests, as calls of a [`View`].
//!
//! The lender checks permissions, for its own user. Every file is shown as owned by the program's
//! user, so that the program can work on it whichever user it runs as.

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use fuser::*;
use purser_wire::payload::fuse::op::{Attributes, Change, Done, Op, ROOT_ID, Target};

use super::convert::{KERNEL_TTL, access, attributes_ttl, entry, file_type, show, when};
use super::listings::Listings;
use super::locks::{self, Locks};
use super::nodes::Entry;
use super::remote::{self, Result};
use super::view::{Found, View, locked};
use crate::process;

const LARGEST_WRITE: u32 = 1 << 20;

pub(super) struct Kernel {
    view: Arc<View>,
    locks: Arc<Locks>,
    owner: process::Owner,
    main_thread: u32,
    listings: Listings,
}

impl Kernel {
    pub(super) fn new(view: Arc<View>, owner: process::Owner, main_thread: u32) -> Self {
        let locks = Locks::new(view.clone());
        Self { view, locks, owner, main_thread, listings: Listings::default() }
    }

    /// Refuses the proxy's main thread, which would wait for an answer that it must relay itself.
    fn view_for(&self, request: &Request) -> Result<&View> {
        if request.pid() == self.main_thread { Err(Errno::EDEADLK) } else { Ok(&self.view) }
    }

    fn entry(&self, reply: ReplyEntry, found: Result<Found>) {
        match found {
            Ok((it, generation)) => {
                let name_ttl = KERNEL_TTL - attributes_ttl(&it);
                let (shown, generation) = (show(&it, self.owner), Generation(generation));
                reply.entry_with_ttls(&attributes_ttl(&it), &name_ttl, &shown, generation);
            }
            Err(error) => reply.error(error),
        }
    }

    fn attributes(&self, reply: ReplyAttr, attributes: Result<Attributes>) {
        match attributes {
            Ok(it) => reply.attr(&attributes_ttl(&it), &show(&it, self.owner)),
            Err(error) => reply.error(error),
        }
    }

    fn remove(&self, entry: Entry, folder: bool) -> Result<()> {
        self.view.change(Op::Remove { path: self.view.path_of(&entry)?, folder })?;
        locked(&self.view.nodes).removed(&entry);
        Ok(())
    }
}

#[rustfmt::skip]
impl Filesystem for Kernel {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut wanted = InitFlags::FUSE_AUTO_INVAL_DATA | InitFlags::FUSE_PARALLEL_DIROPS;
        // Without these flags the kernel keeps the locks itself, for this container alone.
        if self.view.remote.is_extended() {
            wanted |= InitFlags::FUSE_POSIX_LOCKS | InitFlags::FUSE_FLOCK_LOCKS;
        }
        config.add_capabilities(wanted & config.capabilities()).ok();
        config.set_max_write(LARGEST_WRITE).ok();
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<()> {
        self.locks.interrupt(request);
        Ok(())
    }

    fn lookup(&self, request: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.entry(reply, self.view_for(request).and_then(|view| view.look_up(entry(folder, name))));
    }

    fn forget(&self, _: &Request, id: INodeNo, lookups: u64) {
        locked(&self.view.nodes).forget(id.0, lookups);
    }

    fn getattr(&self, request: &Request, id: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        let stat = |view: &View| view.stat(id.0, handle.map(|handle| handle.0));
        self.attributes(reply, self.view_for(request).and_then(stat));
    }

    /// `chown` succeeds and changes nothing.
    fn setattr(
        &self, _: &Request, id: INodeNo, mode: Option<u32>, _uid: Option<u32>, _gid: Option<u32>,
        size: Option<u64>, atime: Option<TimeOrNow>, mtime: Option<TimeOrNow>,
        _: Option<SystemTime>, handle: Option<FileHandle>, _: Option<SystemTime>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>, _: bool,
        reply: ReplyAttr,
    ) {
        let change = Change { size, mode, atime: atime.map(when), mtime: mtime.map(when) };
        self.attributes(reply, self.view.set(id.0, handle.map(|handle| handle.0), change));
    }

    fn readlink(&self, request: &Request, id: INodeNo, reply: ReplyData) {
        let read = |view: &View| remote::data(view.about_known(Op::ReadLink(view.path(id.0)?))?);
        match self.view_for(request).and_then(read) {
            Ok(target) if target.len() < libc::PATH_MAX as usize => reply.data(&target),
            Ok(_) => reply.error(Errno::EIO),
            Err(error) => reply.error(error),
        }
    }

    fn mknod(
        &self, _: &Request, folder: INodeNo, name: &OsStr, mode: u32, _: u32, _: u32, _: Owner,
        reply: ReplyEntry,
    ) {
        self.entry(reply, self.view.make(entry(folder, name), |path| Op::Make { path, mode }));
    }

    fn mkdir(
        &self, _: &Request, folder: INodeNo, name: &OsStr, mode: u32, _: u32, _: Owner,
        reply: ReplyEntry,
    ) {
        let mode = libc::S_IFDIR | mode;
        self.entry(reply, self.view.make(entry(folder, name), |path| Op::Make { path, mode }));
    }

    fn symlink(
        &self, _: &Request, folder: INodeNo, name: &OsStr, target: &Path, _: Owner,
        reply: ReplyEntry,
    ) {
        let target = target.as_os_str().as_bytes().to_vec();
        self.entry(reply, self.view.make(entry(folder, name), |path| Op::Symlink { path, target }));
    }

    fn link(&self, _: &Request, id: INodeNo, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let link = |from| self.view.make(entry(folder, name), |to| Op::Link { from, to });
        self.entry(reply, self.view.path(id.0).and_then(link));
    }

    fn unlink(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        acknowledge(reply, self.remove(entry(folder, name), false));
    }

    fn rmdir(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        acknowledge(reply, self.remove(entry(folder, name), true));
    }

    fn rename(
        &self, _: &Request, folder: INodeNo, name: &OsStr, new_folder: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        let (view, old, new) = (&self.view, entry(folder, name), entry(new_folder, new_name));
        let rename = || {
            let (from, to) = (view.path_of(&old)?, view.path_of(&new)?);
            view.change(Op::Rename { from, to, flags: flags.bits() })?;
            locked(&view.nodes).renamed(old, new, flags.contains(RenameFlags::RENAME_EXCHANGE));
            Ok(())
        };
        acknowledge(reply, rename());
    }

    /// Without `FOPEN_KEEP_CACHE`, the kernel drops the file's cached pages here.
    fn open(&self, request: &Request, id: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.view_for(request).and_then(|view| view.open(id.0, access(flags.0))) {
            Ok(handle) => reply.opened(FileHandle(handle), FopenFlags::empty()),
            Err(error) => reply.error(error),
        }
    }

    fn create(
        &self, _: &Request, folder: INodeNo, name: &OsStr, mode: u32, _: u32, flags: i32, _: bool,
        _: Owner, reply: ReplyCreate,
    ) {
        let (exclusive, truncate) = (flags & libc::O_EXCL != 0, flags & libc::O_TRUNC != 0);
        let op = |path| Op::Create { path, access: access(flags), mode, exclusive, truncate };
        match self.view.create(entry(folder, name), op) {
            Ok(((it, generation), handle)) => reply.created_with_ttls(
                &KERNEL_TTL, &Duration::ZERO, &show(&it, self.owner), Generation(generation),
                FileHandle(handle), FopenFlags::empty(),
            ),
            Err(error) => reply.error(error),
        }
    }

    fn read(
        &self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, length: u32, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyData,
    ) {
        match self.view.read(handle.0, offset, length) {
            Ok(pieces) => reply.data_vectored(&Vec::from_iter(pieces.iter().map(|it| IoSlice::new(it)))),
            Err(error) => reply.error(error),
        }
    }

    fn write(
        &self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, data: &[u8],
        how: WriteFlags, flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        // The kernel's file size may be stale, so the lender appends. A mapped page keeps its offset.
        let appends = flags.0 & libc::O_APPEND != 0 && !how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let (handle, offset) = (handle.0, (!appends).then_some(offset));
        match self.view.change(Op::Write { handle, offset, data: Bytes::copy_from_slice(data) }) {
            Ok(_) => reply.written(data.len() as u32),
            Err(error) => reply.error(error),
        }
    }

    fn fallocate(
        &self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, length: u64, mode: i32,
        reply: ReplyEmpty,
    ) {
        let op = Op::Allocate { handle: handle.0, offset, length, mode: mode.cast_unsigned() };
        acknowledge(reply, self.view.change(op));
    }

    fn flush(&self, _: &Request, id: INodeNo, handle: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        self.locks.closed(id.0, handle.0, owner.0);
        reply.ok();
    }

    fn release(
        &self, _: &Request, id: INodeNo, handle: FileHandle, _: OpenFlags, _: Option<LockOwner>,
        _: bool, reply: ReplyEmpty,
    ) {
        self.view.close(id.0, handle.0);
        reply.ok();
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let target = Target::Handle(handle.0);
        acknowledge(reply, self.view.remote.call(Op::Sync { target, data_only }));
    }

    fn opendir(&self, request: &Request, id: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match self.view_for(request).and_then(|view| self.listings.open(view, id.0)) {
            Ok(handle) => reply.opened(FileHandle(handle), FopenFlags::empty()),
            Err(error) => reply.error(error),
        }
    }

    fn readdir(&self, _: &Request, id: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let listing = match self.listings.read(&self.view, id.0, handle.0, offset) {
            Ok(listing) => listing,
            Err(error) => return reply.error(error),
        };
        let above = locked(&self.view.nodes).entry(id.0).map_or(ROOT_ID, |(folder, _)| *folder);
        let dots = [(&b"."[..], id.0), (b"..", above)].map(|(name, id)| (name, id, FileType::Directory));
        let listed = listing.iter().map(|(name, it)| (&name[..], it.id, file_type(it)));
        for ((name, id, kind), next) in dots.into_iter().chain(listed).zip(1..).skip(offset as usize) {
            if reply.add(INodeNo(id), next, kind, OsStr::from_bytes(name)) {
                break;
            }
        }
        reply.ok();
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.listings.close(handle.0);
        reply.ok();
    }

    fn fsyncdir(&self, _: &Request, id: INodeNo, _: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let sync = |path| self.view.about_known(Op::Sync { target: Target::Path(path), data_only });
        acknowledge(reply, self.view.path(id.0).and_then(sync));
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.view.remote.call(Op::Space) {
            Ok(Done::Space(it)) => reply.statfs(
                it.blocks, it.free_blocks, it.available_blocks, it.files, it.free_files,
                it.block_size, 255, it.block_size,
            ),
            other => reply.error(other.err().unwrap_or(Errno::EIO)),
        }
    }

    fn access(&self, request: &Request, id: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let mask = mask.bits().cast_unsigned();
        let ask = |view: &View| view.about_known(Op::Access { path: view.path(id.0)?, mask });
        acknowledge(reply, self.view_for(request).and_then(ask));
    }

    fn getlk(
        &self, _: &Request, _: INodeNo, handle: FileHandle, owner: LockOwner, start: u64, last: u64,
        kind: i32, _: u32, reply: ReplyLock,
    ) {
        let lock = locks::range(start, last, kind);
        match self.view.remote.call(Op::TestLock { handle: handle.0, owner: owner.0, lock }) {
            Ok(Done::Conflict(conflict)) => {
                let (start, last, kind) = locks::describe(conflict);
                reply.locked(start, last, kind, 0);
            }
            other => reply.error(other.err().unwrap_or(Errno::EIO)),
        }
    }

    fn setlk(
        &self, request: &Request, id: INodeNo, handle: FileHandle, owner: LockOwner, start: u64,
        last: u64, kind: i32, _: u32, sleep: bool, reply: ReplyEmpty,
    ) {
        let op = Op::Lock { handle: handle.0, owner: owner.0, lock: locks::range(start, last, kind) };
        self.locks.take(id.0, op, sleep.then(|| request.request_id()), reply);
    }

    fn flock(
        &self, request: &Request, id: INodeNo, handle: FileHandle, _: LockOwner, kind: i32, _: u32,
        sleep: bool, reply: ReplyEmpty,
    ) {
        let op = Op::Flock { handle: handle.0, kind: locks::kind(kind) };
        self.locks.take(id.0, op, sleep.then(|| request.request_id()), reply);
    }
}

pub(super) fn acknowledge<T>(reply: ReplyEmpty, result: Result<T>) {
    match result {
        Ok(_) => reply.ok(),
        Err(error) => reply.error(error),
    }
}
