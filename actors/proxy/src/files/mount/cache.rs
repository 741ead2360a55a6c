//! Caches attributes by name, so that a walk over a tree costs a round trip for each folder, not
//! each file.
//!
//! The cache is here because the kernel's cache cannot be dropped in one step. It never says that a
//! name is missing, and opening and listing never use it. A file's entry is used only once, so a
//! program that polls for a file to change or disappear sees that at once.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use purser_wire::payload::fuse::op::Attributes;

use super::nodes::is_folder;

/// How long a `stat` may miss a change that the lender makes while this container works.
const LIFETIME: Duration = Duration::from_secs(1);

/// A folder is listed after this many cache misses in it, plus one for each 4 KiB of its size.
pub(super) const MISSES_BEFORE_LISTING: u64 = 2;

/// A listing counts as used once this many of its files, and at least half of them, were looked up.
const MIN_USED: usize = 4;

static EPOCH: AtomicU64 = AtomicU64::new(0);

/// Invalidates every cache. Call it after each change through a mount, and when new work arrives,
/// since its sender may just have changed a file.
pub(crate) fn forget_all() {
    EPOCH.fetch_add(1, Ordering::SeqCst);
}

/// When a request was sent.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    epoch: u64,
    at: Instant,
}

impl Stamp {
    pub(super) fn now() -> Self {
        Self { epoch: EPOCH.load(Ordering::SeqCst), at: Instant::now() }
    }

    pub(super) fn is_fresh(self, now: Self) -> bool {
        self.is_fresh_for(LIFETIME, now)
    }

    pub(super) fn is_fresh_for(self, lifetime: Duration, now: Self) -> bool {
        self.epoch == now.epoch && now.at.saturating_duration_since(self.at) < lifetime
    }
}

#[derive(Default)]
struct Folder {
    entries: HashMap<Vec<u8>, Attributes>,
    misses: u64,
    /// How many files' entries were taken since the last listing.
    used: usize,
}

#[derive(Default)]
pub(super) struct Cache {
    since: Option<Stamp>,
    folders: HashMap<u64, Folder>,
    /// The program has used one listing, and so will probably use the next folder's.
    is_walking: bool,
    /// The folders whose listings were used, and when that last happened. These hold no attributes,
    /// so they are kept when a change invalidates the cache.
    used: HashSet<u64>,
    last_used: Option<Instant>,
}

impl Cache {
    fn folder(&mut self, id: u64, now: Stamp) -> &mut Folder {
        if !self.since.is_some_and(|since| since.is_fresh(now)) {
            (self.since, self.folders, self.is_walking) = (Some(now), HashMap::new(), false);
            if self.last_used.is_some_and(|at| now.at >= at + LIFETIME) {
                self.used = HashSet::new();
            }
        }
        let misses = if self.is_walking { MISSES_BEFORE_LISTING } else { 0 };
        self.folders.entry(id).or_insert_with(|| Folder { misses, ..Folder::default() })
    }

    /// The entry's attributes, or else how many names of that folder were missed so far.
    pub(super) fn get(&mut self, id: u64, name: &[u8], now: Stamp) -> Result<Attributes, u64> {
        let folder = self.folder(id, now);
        if let Some(kept) = folder.entries.get(name).copied().filter(is_folder) {
            return Ok(kept);
        }
        if let Some(taken) = folder.entries.remove(name) {
            folder.used += 1;
            if folder.used >= MIN_USED.max(folder.entries.len()) {
                // A second pass over the folder is worth another listing.
                (folder.misses, self.is_walking) = (0, true);
                self.used.insert(id);
                self.last_used = Some(now.at);
            }
            return Ok(taken);
        }
        folder.misses += 1;
        Err(folder.misses)
    }

    /// Whether the program has just read the attributes of most of the folder's files. The call
    /// clears that mark.
    pub(super) fn take_used(&mut self, id: u64, now: Stamp) -> bool {
        self.folder(id, now);
        self.used.remove(&id)
    }

    /// Caches the answer to a request sent at `asked`, unless something may have changed since.
    pub(super) fn put(
        &mut self,
        folder: u64,
        entries: impl IntoIterator<Item = (Vec<u8>, Attributes)>,
        asked: Stamp,
        now: Stamp,
    ) {
        if asked.is_fresh(now) {
            self.folder(folder, now).entries.extend(entries);
        }
    }

    /// Drops a folder's entries, before a listing that may lack some of them.
    pub(super) fn empty(&mut self, folder: u64) {
        if let Some(folder) = self.folders.get_mut(&folder) {
            (folder.entries, folder.used) = Default::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache_with_a_file(asked: Stamp, answered: Stamp) -> Cache {
        let mut cache = Cache::default();
        cache.put(1, [("f".into(), Attributes::default())], asked, answered);
        cache
    }

    #[test]
    fn an_entry_lasts_until_its_lifetime_or_its_epoch_ends() {
        let start = Stamp::now();
        let get = |now| cache_with_a_file(start, start).get(1, b"f", now);
        assert!(get(Stamp { at: start.at + LIFETIME / 2, ..start }).is_ok());
        assert_eq!(get(Stamp { at: start.at + LIFETIME, ..start }), Err(1));
        assert_eq!(get(Stamp { epoch: start.epoch + 1, ..start }), Err(1));
    }

    #[test]
    fn a_files_entry_answers_once() {
        let now = Stamp::now();
        let mut cache = cache_with_a_file(now, now);
        assert!(cache.get(1, b"f", now).is_ok());
        assert_eq!(cache.get(1, b"f", now), Err(1));
    }

    #[test]
    fn once_a_listing_is_used_the_next_folder_is_listed_at_its_first_miss() {
        let (now, mut cache) = (Stamp::now(), Cache::default());
        cache.put(1, (0..10).map(|name| (vec![name], Attributes::default())), now, now);
        (0..4).for_each(|name| assert!(cache.get(1, &[name], now).is_ok()));
        assert!(!cache.take_used(1, now) && cache.get(2, b"f", now) == Err(1));
        assert!(cache.get(1, &[4], now).is_ok());
        assert_eq!(cache.get(3, b"f", now), Err(MISSES_BEFORE_LISTING + 1));

        let changed = Stamp { epoch: now.epoch + 1, ..now };
        assert!(cache.take_used(1, changed) && cache.get(1, &[5], changed) == Err(1));
    }

    #[test]
    fn an_answer_that_a_change_overtook_is_not_kept() {
        let asked = Stamp::now();
        let answered = Stamp { epoch: asked.epoch + 1, ..asked };
        assert_eq!(cache_with_a_file(asked, answered).get(1, b"f", answered), Err(1));
    }
}
