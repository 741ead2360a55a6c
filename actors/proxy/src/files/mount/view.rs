//! The lender's files by the ids that the kernel has for them.
//!
//! A request names a path, and its answer has the id of the file that was there. If that is not the
//! file that the kernel meant, the kernel gets `ESTALE`. It then looks the path up again and
//! repeats the call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use bytes::Bytes;
use fuser::{Errno, INodeNo, Notifier};
use purser_wire::payload::fuse::FileKind;
use purser_wire::payload::fuse::op::{
    Access, Attributes, Change, Done, Handle, Op, Path, ROOT_ID, Target,
};

use super::cache::{Cache, MISSES_BEFORE_LISTING, Stamp, forget_all};
use super::nodes::{Entry, Nodes, Source, is_folder};
use super::read_ahead::ReadAhead;
use super::remote::{self, Remote, Result};

/// The most entries that are accepted in a lender's listing of one folder.
const MAX_LISTING: usize = 1 << 21;

pub(super) type Listing = Vec<(Vec<u8>, Attributes)>;

/// A file, and its generation.
pub(super) type Found = (Attributes, u64);

pub(super) struct View {
    pub(super) remote: Remote,
    pub(super) nodes: Mutex<Nodes>,
    root_type: u32,
    cache: Mutex<Cache>,
    read_ahead: Mutex<HashMap<Handle, Arc<Mutex<ReadAhead>>>>,
    notifier: OnceLock<Notifier>,
}

impl View {
    pub(super) fn new(remote: Remote, kind: FileKind) -> Self {
        Self {
            remote,
            nodes: Mutex::default(),
            root_type: if kind == FileKind::File { libc::S_IFREG } else { libc::S_IFDIR },
            cache: Mutex::default(),
            read_ahead: Mutex::default(),
            notifier: OnceLock::new(),
        }
    }

    pub(super) fn notify_through(&self, notifier: Notifier) {
        self.notifier.get_or_init(|| notifier);
    }

    /// Has the kernel ask for the file's attributes before its next read, and drop its pages if they
    /// have changed. Dropping the pages from here could wait for a read that is never answered.
    pub(super) fn refresh(&self, id: u64) {
        forget_all();
        self.notifier.get().map(|notifier| notifier.inval_inode(INodeNo(id), -1, 0));
    }

    pub(super) fn path(&self, id: u64) -> Result<Path> {
        locked(&self.nodes).path(id).ok_or(Errno::ESTALE)
    }

    pub(super) fn path_of(&self, (folder, name): &Entry) -> Result<Path> {
        let path = self.path(*folder)?;
        Ok(if path.is_empty() { name.clone() } else { [&path[..], name].join(&b'/') })
    }

    /// Sends an op that changes something, and invalidates the caches.
    pub(super) fn change(&self, op: Op) -> Result<Done> {
        let done = self.remote.call(op).map_err(stale_if_link);
        forget_all();
        done
    }

    /// Sends an op about a file that the kernel believes to be at the op's path.
    pub(super) fn about_known(&self, op: Op) -> Result<Done> {
        self.remote.call(op).map_err(stale_if_gone)
    }

    fn expect(&self, id: u64, found: Attributes) -> Result<Attributes> {
        let kind = found.mode & libc::S_IFMT;
        match id {
            // If the root changed its type, the kernel would disable the mount permanently.
            ROOT_ID if kind != self.root_type => Err(Errno::EIO),
            ROOT_ID => Ok(Attributes { id, ..found }),
            _ if found.id == id => Ok(found),
            // A folder is identified by its path alone, because overlayfs may change its inode number.
            _ if kind == libc::S_IFDIR
                && locked(&self.nodes)
                    .reported(id)
                    .is_some_and(|it| it.mode & libc::S_IFMT == kind) =>
            {
                Ok(Attributes { id, ..found })
            }
            _ => Err(stale()),
        }
    }

    fn stat_entry(&self, entry: &Entry) -> Result<(Attributes, Source)> {
        let (folder, name) = entry;
        let asked = Stamp::now();
        let misses = match locked(&self.cache).get(*folder, name, asked) {
            Ok(attributes) => return Ok((attributes, Source::Cache)),
            Err(misses) => misses,
        };
        let blocks =
            locked(&self.nodes).reported(*folder).map_or(1, |reported| reported.size / 4096);
        if misses == MISSES_BEFORE_LISTING + blocks.max(1) && self.remote.is_extended() {
            self.list(*folder).ok();
            if let Ok(attributes) = locked(&self.cache).get(*folder, name, Stamp::now()) {
                return Ok((attributes, Source::Lender));
            }
        }
        let stat = Op::Stat(Target::Path(self.path_of(entry)?));
        let attributes = self.remote.attributes(stat).map_err(stale_if_link)?;
        if is_folder(&attributes) {
            locked(&self.cache).put(*folder, [(name.clone(), attributes)], asked, Stamp::now());
        }
        Ok((attributes, Source::Lender))
    }

    fn found(&self, entry: Entry, attributes: Attributes, source: Source) -> Result<Found> {
        if attributes.id <= ROOT_ID {
            return Err(Errno::EIO);
        }
        Ok((attributes, locked(&self.nodes).found(entry, attributes, source)))
    }

    pub(super) fn look_up(&self, entry: Entry) -> Result<Found> {
        let (attributes, source) = self.stat_entry(&entry)?;
        self.found(entry, attributes, source)
    }

    /// `op` is given the new entry's path.
    pub(super) fn make(&self, entry: Entry, op: impl FnOnce(Path) -> Op) -> Result<Found> {
        match self.change(op(self.path_of(&entry)?))? {
            Done::Attributes(attributes) => self.found(entry, attributes, Source::Lender),
            _ => Err(Errno::EIO),
        }
    }

    pub(super) fn create(
        &self,
        entry: Entry,
        op: impl FnOnce(Path) -> Op,
    ) -> Result<(Found, Handle)> {
        let Done::Opened(handle, attributes) = self.change(op(self.path_of(&entry)?))? else {
            return Err(Errno::EIO);
        };
        let found = self.found(entry, attributes, Source::Lender)?;
        locked(&self.nodes).opened(attributes.id, handle);
        Ok((found, handle))
    }

    /// Asks through an open handle if there is one, since the file may have lost its name.
    fn through_handle(
        &self,
        id: u64,
        handle: Option<Handle>,
        op: impl Fn(Target) -> Op,
    ) -> Option<Result<Attributes>> {
        let any = || locked(&self.nodes).handle(id);
        match self.remote.attributes(op(Target::Handle(handle.or_else(any)?))) {
            // The handle was closed meanwhile.
            Err(Errno::EBADF) if handle.is_none() => None,
            found => Some(found.and_then(|found| self.expect(id, Attributes { id, ..found }))),
        }
    }

    pub(super) fn stat(&self, id: u64, handle: Option<Handle>) -> Result<Attributes> {
        let by_name = || {
            let entry = locked(&self.nodes).entry(id).cloned();
            let found = match entry {
                Some(entry) => self.stat_entry(&entry).map(|(it, _)| it).map_err(stale_if_gone),
                None => self.remote.attributes(Op::Stat(Target::Path(self.path(id)?))),
            };
            self.expect(id, found?)
        };
        let attributes = self.through_handle(id, handle, Op::Stat).unwrap_or_else(by_name)?;
        locked(&self.nodes).report(id, attributes);
        Ok(attributes)
    }

    pub(super) fn set(
        &self,
        id: u64,
        handle: Option<Handle>,
        change: Change,
    ) -> Result<Attributes> {
        let op = |target| Op::Change(target, change);
        let changed = self.through_handle(id, handle, op).unwrap_or_else(|| {
            let changed = self.remote.attributes(op(Target::Path(self.path(id)?)));
            self.expect(id, changed.map_err(stale_if_gone)?)
        });
        forget_all();
        changed.inspect(|attributes| locked(&self.nodes).report(id, *attributes))
    }

    pub(super) fn open(&self, id: u64, access: Access) -> Result<Handle> {
        let opened = self.about_known(Op::Open { path: self.path(id)?, access });
        let opened = opened.map_err(|error| if error == Errno::EISDIR { stale() } else { error });
        let Done::Opened(handle, found) = opened? else { return Err(Errno::EIO) };
        // `sendfile` and `splice` use the size from the lookup, so a stale one forces a new lookup.
        let has_stale_size =
            locked(&self.nodes).take_cached_size(id).is_some_and(|it| it != found.size);
        let found = if has_stale_size { Err(stale()) } else { self.expect(id, found) };
        let found = found.inspect_err(|_| self.close(id, handle))?;
        let state = |it: Attributes| (it.size, it.mtime, it.ctime);
        if locked(&self.nodes).reported(id).map(state) != Some(state(found)) {
            self.refresh(id);
        }
        locked(&self.nodes).opened(id, handle);
        Ok(handle)
    }

    pub(super) fn close(&self, id: u64, handle: Handle) {
        locked(&self.nodes).closed(id, handle);
        locked(&self.read_ahead).remove(&handle);
        self.remote.call(Op::Close(handle)).ok();
    }

    pub(super) fn read(&self, handle: Handle, offset: u64, length: u32) -> Result<Vec<Bytes>> {
        if let Some(peer) = self.remote.extended_peer() {
            let ahead = locked(&self.read_ahead).entry(handle).or_default().clone();
            if let Some(pieces) = locked(&ahead).read(peer, handle, offset, length.into()) {
                return Ok(pieces);
            }
        }
        let data = remote::data(self.remote.call(Op::Read { handle, offset, length })?)?;
        (data.len() <= length as usize).then(|| vec![data]).ok_or(Errno::EIO)
    }

    /// Lists a folder for a caller that needs only names, ids and types. It also fetches attributes
    /// for the cache, unless the program has just read them, as `git status` has when it looks for
    /// new files.
    pub(super) fn names(&self, id: u64) -> Result<Listing> {
        let is_used = locked(&self.cache).take_used(id, Stamp::now());
        if is_used
            && self.remote.extended_peer().is_some()
            && let Ok(Done::Entries { entries, more: false }) =
                self.remote.call(Op::Names(self.path(id)?))
        {
            locked(&self.cache).empty(id);
            return Ok(entries);
        }
        self.list(id)
    }

    fn list(&self, id: u64) -> Result<Listing> {
        let (path, asked, mut listing) = (self.path(id)?, Stamp::now(), Listing::new());
        loop {
            let after = listing.last().map(|(name, _)| name.clone()).unwrap_or_default();
            let page = self.about_known(Op::List { path: path.clone(), after })?;
            let Done::Entries { entries, more } = page else { return Err(Errno::EIO) };
            if (more && entries.is_empty()) || listing.len() > MAX_LISTING {
                return Err(Errno::EOVERFLOW);
            }
            listing.extend(entries);
            if !more {
                let mut cache = locked(&self.cache);
                cache.empty(id);
                cache.put(id, listing.iter().cloned(), asked, Stamp::now());
                return Ok(listing);
            }
        }
    }
}

fn stale() -> Errno {
    forget_all();
    Errno::ESTALE
}

/// `ELOOP` means that a folder in the path has become a link since the kernel looked it up.
fn stale_if_link(error: Errno) -> Errno {
    if error == Errno::ELOOP { stale() } else { error }
}

fn stale_if_gone(error: Errno) -> Errno {
    if [Errno::ENOENT, Errno::ENOTDIR].contains(&error) { stale() } else { stale_if_link(error) }
}

/// Ignores poisoning: this state is only a cache of the lender's files.
pub(super) fn locked<T>(state: &Mutex<T>) -> MutexGuard<'_, T> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
