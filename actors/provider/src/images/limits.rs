//! How large an image may be.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytesize::ByteSize;
use purser_wire::storage::Space;

/// The longest that a registry or a client may send nothing.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// The size limit of an index, a manifest or a configuration.
pub(super) const MAX_DOCUMENT: u64 = 4 << 20;
pub(super) const MAX_LAYERS: usize = 128;
/// The size limit of one image, both packed and unpacked.
pub(super) const MAX_BYTES: u64 = 32 << 30;
const MAX_ENTRIES: u64 = 2_000_000;

/// Fails unless `bytes` more fit on the disk of `place`.
pub(super) fn ensure_room(place: &Path, bytes: u64) -> io::Result<()> {
    let space = Space::of(place)?;
    if space.spare() >= Some(bytes) {
        return Ok(());
    }
    let reserve = ByteSize(space.reserve);
    let why = format!("it would leave less than {reserve} free; make room on that disk");
    Err(io::Error::new(io::ErrorKind::StorageFull, why))
}

/// How many more bytes and entries one image may unpack.
pub(super) struct Budget {
    bytes: Allowance,
    entries: Allowance,
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(MAX_BYTES, MAX_ENTRIES)
    }
}

impl Budget {
    pub(super) fn new(bytes: u64, entries: u64) -> Self {
        let allowance = |limit: u64| Allowance { limit, left: limit.into() };
        Self { bytes: allowance(bytes), entries: allowance(entries) }
    }

    /// Accounts for one entry, before any of it is written.
    pub(super) fn spend(&self, size: u64) -> io::Result<()> {
        let limit = match (self.bytes.take(size), self.entries.take(1)) {
            (true, true) => return Ok(()),
            (false, _) => ByteSize(self.bytes.limit).to_string(),
            (_, false) => format!("{} entries", self.entries.limit),
        };
        Err(io::Error::other(format!("it unpacks to more than {limit}, which is the limit")))
    }
}

struct Allowance {
    limit: u64,
    left: AtomicU64,
}

impl Allowance {
    fn take(&self, amount: u64) -> bool {
        let less = |left: u64| left.checked_sub(amount);
        self.left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less).is_ok()
    }
}
