//! Decides when a volume or a database has grown too large. The provider and the daemon both use it.

use std::io;
use std::path::Path;

use rustix::fs::{StatVfs, statvfs};
use serde::{Deserialize, Serialize};

/// The disk space that is kept free for the vault. On a small disk it is a twentieth of the disk.
const RESERVE: u64 = 256 << 20;
const RESERVED_FILES: u64 = 4096;

/// How much a volume or a database may still grow once it is past its bound. Deleting data often
/// takes some room.
pub const SLACK: u64 = 1 << 20;

/// After this many stops, the writer gets no further chance to delete data itself.
const MAX_STOPS: u8 = 2;

/// The space of one file system, in bytes.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Space {
    pub total: u64,
    pub free: u64,
    pub reserve: u64,
}

impl Space {
    pub fn of(place: &Path) -> io::Result<Self> {
        Ok(statvfs(place)?.into())
    }

    /// What may still be written. `None` if the reserve is in use.
    pub fn spare(self) -> Option<u64> {
        // A file system that reports no blocks has no known size.
        if self.total == 0 { Some(u64::MAX) } else { self.free.checked_sub(self.reserve) }
    }
}

impl From<StatVfs> for Space {
    /// A disk with few free inodes counts as full.
    fn from(disk: StatVfs) -> Self {
        let total = disk.f_blocks.saturating_mul(disk.f_frsize);
        let takes_files = disk.f_favail >= RESERVED_FILES.min(disk.f_files / 20);
        let free = if takes_files { disk.f_bavail.saturating_mul(disk.f_frsize) } else { 0 };
        Self { total, free, reserve: RESERVE.min(total / 20) }
    }
}

/// Follows the size of one volume or database. Past its bound it may be used and shrunk, but its
/// writer is stopped if it grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Growth {
    /// Its least size since it was last within its bound, or since the last stop.
    least: Option<u64>,
    /// The stops since it was last within its bound.
    stops: u8,
}

impl Growth {
    /// Takes a new size, and returns whether to stop the writer. After a stop, take the next size
    /// only once the writer has ended.
    pub fn must_stop(&mut self, size: u64, is_past_bound: bool) -> bool {
        let least = self.least.map_or(size, |least| least.min(size));
        *self = match is_past_bound {
            false => Self { least: Some(size), stops: 0 },
            true if size - least <= SLACK => Self { least: Some(least), ..*self },
            true => Self { least: None, stops: self.stops.saturating_add(1) },
        };
        self.least.is_none()
    }

    /// Whether it has a size to compare the next one with.
    pub fn is_measured(self) -> bool {
        self.least.is_some()
    }

    /// Whether its writer was told to stop, and it has not been measured since.
    pub fn is_stopped(self) -> bool {
        self.least.is_none() && self.stops > 0
    }

    /// Whether its writer must not start again, because each start could add data until the next stop.
    pub fn is_barred(self) -> bool {
        self.stops >= MAX_STOPS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes, in MiB, at which a writer with a bound of 10 MiB is stopped.
    fn stops(growth: &mut Growth, sizes: &[u64]) -> Vec<u64> {
        sizes.iter().copied().filter(|&size| growth.must_stop(size << 20, size > 10)).collect()
    }

    #[test]
    fn what_is_already_larger_may_shrink_but_not_grow_back() {
        assert_eq!(stops(&mut Growth::default(), &[50, 50, 51, 30, 31, 32]), [32]);
    }

    #[test]
    fn small_steps_add_up() {
        assert_eq!(stops(&mut Growth::default(), &[0, 10, 11, 12]), [12]);
    }

    #[test]
    fn a_writer_that_is_stopped_twice_is_barred_until_its_data_fits() {
        let mut growth = Growth::default();
        assert_eq!((stops(&mut growth, &[0, 20, 25, 25]), growth.is_barred()), (vec![20], false));
        assert_eq!((stops(&mut growth, &[30, 30, 11]), growth.is_barred()), (vec![30], true));
        assert_eq!((stops(&mut growth, &[10]), growth.is_barred()), (vec![], false));
    }
}
