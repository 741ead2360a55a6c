//! One volume that a container writes: its size, and when to measure it again.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use purser_wire::payload::run::Bound;
use purser_wire::storage::{Growth, SLACK, Space};
use rustix::fs::{FallocateFlags, FileType, OFlags, fallocate, fstat, fstatvfs};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::super::root::ROOT;
use super::super::tree::Tree;
use super::notify::Changes;
use super::processes::{Held, Processes};
use crate::disk::{self, Entry, Usage};
use crate::runtime::embedded::layout::{Layout, fingerprint};

/// How often the disk's free space is read between a write and the next measurement.
const BUSY_INTERVAL: Duration = Duration::from_millis(50);

/// How often it is read while the volume can grow with no notice from the kernel.
const UNWATCHED_INTERVAL: Duration = Duration::from_secs(1);

/// Unless the disk is filling, a measurement is followed by a pause of 50 times its own length, and
/// of a second at least.
const PAUSE_FACTOR: u32 = 50;
const LEAST_PAUSE: Duration = Duration::from_secs(1);

/// Each watched folder takes a descriptor, and some of the kernel's memory.
const MAX_WATCHES: u64 = 32 << 10;

/// How many entries are read between two chances to interrupt a measurement.
const BATCH: u64 = 64;

/// The record is padded to this length, so that one write replaces it.
const RECORD_LENGTH: usize = 128;

/// What only the launcher of a running container has.
#[derive(Clone, Copy)]
pub(super) struct Running<'a> {
    pub(super) processes: &'a Processes,
    pub(super) changes: &'a Changes,
}

pub(super) struct Volume {
    pub(super) name: String,
    /// The host's folder, and its mounts in the container, read-only ones included.
    folder: File,
    mounts: Vec<OwnedFd>,
    pub(super) limit: Option<(Bound, u64)>,
    pub(super) growth: Growth,
    /// Keeps `growth` for later containers. Each launcher that writes the volume has a shared lock.
    record: File,
    /// It has not been measured since the last notice of a write.
    pub(super) is_changed: bool,
    /// Empty if not every folder could be watched.
    watches: Vec<OwnedFd>,
    last: Measurement,
}

#[derive(Default)]
struct Measurement {
    bytes: u64,
    passed: Option<Bound>,
    /// The volume cannot pass a bound until the disk's free space is this far below `most_free`.
    room: u64,
    most_free: u64,
    /// The program ran while its descriptors were read, so the measurement may have missed one that
    /// it moved.
    is_doubtful: bool,
    /// The volume can grow with no notice, even if every folder is watched. The kernel gives none when
    /// a hole is filled through a mapping, or a file in a deleted folder grows.
    has_silent_writes: bool,
    /// The earliest start of the next measurement: if the disk has lost `room`, and if it has not.
    next: Option<[Instant; 2]>,
}

impl Volume {
    pub(super) fn open(
        layout: &Layout,
        path: &Path,
        mounts: Vec<OwnedFd>,
        limit: Option<(Bound, u64)>,
    ) -> io::Result<Self> {
        let record = layout.scratch().join(format!("volume-{}", fingerprint(path)));
        let record =
            File::options().read(true).write(true).create(true).truncate(false).open(record)?;
        record.lock_shared()?;
        let earlier = serde_json::from_str::<(Option<_>, _)>(&io::read_to_string(&record)?).ok();
        Ok(Self {
            name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            folder: File::open(path)?,
            mounts,
            limit,
            growth: earlier.filter(|it| it.0 == limit).map(|it| it.1).unwrap_or_default(),
            record,
            is_changed: true,
            watches: Vec::new(),
            last: Measurement::default(),
        })
    }

    /// Makes a measurement due at once, since one from before the container's start watches no folder.
    pub(super) fn forget_measurement(&mut self) {
        (self.is_changed, self.last.next) = (true, None);
    }

    /// How long until [`Self::is_due`] should be asked again. `None` if only a notice can change it.
    pub(super) fn interval(&self) -> Option<Duration> {
        let unwatched =
            self.watches.is_empty() || self.last.has_silent_writes || self.last.is_doubtful;
        self.is_changed.then_some(BUSY_INTERVAL).or(unwatched.then_some(UNWATCHED_INTERVAL))
    }

    pub(super) fn is_due(&mut self) -> io::Result<bool> {
        let Some([soonest, usual]) = self.last.next else { return Ok(true) };
        let now = Instant::now();
        let is_outdated = self.is_changed || self.last.is_doubtful;
        Ok(is_outdated && now >= usual || self.may_be_overfull()? && now >= soonest)
    }

    /// Whether the disk has lost as much as the volume had room for.
    pub(super) fn may_be_overfull(&mut self) -> io::Result<bool> {
        if self.interval().is_none() {
            return Ok(false);
        }
        let Space { free, .. } = self.space()?;
        self.last.most_free = self.last.most_free.max(free);
        Ok(self.last.most_free - free >= self.last.room.max(SLACK))
    }

    /// Returns the bound for which the container must be stopped, if any. It gives up, and returns
    /// `None`, once `is_interrupted` returns `true`.
    pub(super) fn measure(
        &mut self,
        running: Option<Running>,
        is_interrupted: impl Fn() -> bool,
    ) -> io::Result<Option<Bound>> {
        let (began, before) = (Instant::now(), self.space()?);
        let changes = running.map(|it| it.changes);
        let (mut usage, watches) = match self.survey(changes, is_interrupted) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(None),
            survey => survey?,
        };
        let (mut held, mut is_doubtful) = (Held::Nothing, false);
        if let Some(Running { processes, .. }) = running {
            let rest = processes.rest();
            held = self.add_deleted(&mut usage, processes);
            is_doubtful = rest.is_none() || processes.rest() != rest;
        }
        let spare = self.space()?.spare();
        let left = self.limit.map_or(Some(u64::MAX), |(_, limit)| limit.checked_sub(usage.bytes));
        let passed = self.limit.filter(|_| left.is_none()).map(|(bound, _)| bound);
        let passed = passed.or(spare.is_none().then_some(Bound::Reserve));
        let room = left.min(before.spare()).unwrap_or(0);
        let has_silent_writes = usage.holes > room.max(SLACK) || held != Held::Nothing;

        let (now, took) = (Instant::now(), began.elapsed());
        let next = Some([now + took, now + LEAST_PAUSE.max(took * PAUSE_FACTOR)]);
        let (bytes, most_free) = (usage.bytes, before.free);
        self.last =
            Measurement { bytes, passed, room, most_free, is_doubtful, has_silent_writes, next };
        (self.watches, self.is_changed) = (watches, false);
        let must_stop = self.growth.must_stop(usage.bytes, passed.is_some());
        let record = serde_json::to_string(&(self.limit, self.growth))?;
        // On a full disk this can fail. The next container then starts from an older record.
        self.record.write_all_at(format!("{record:RECORD_LENGTH$}").as_bytes(), 0).ok();
        Ok(passed.filter(|_| must_stop))
    }

    /// Each folder is watched before it is read, so that every write is either seen or notified.
    fn survey(
        &self,
        mut changes: Option<&Changes>,
        is_interrupted: impl Fn() -> bool,
    ) -> io::Result<(Usage, Vec<OwnedFd>)> {
        let most_watches = MAX_WATCHES.min(getrlimit(Resource::Nofile).current.unwrap_or(0) / 16);
        let (mut usage, mut watches, mut entries) = (Usage::default(), Vec::new(), 0u64);
        disk::walk(&self.folder, ".".as_ref(), |entry| {
            usage.add_entry(entry);
            match entry.folder {
                Some(Ok(folder)) => {
                    let has_room = (watches.len() as u64) < most_watches;
                    let watch = changes.filter(|_| has_room).and_then(|it| it.watch(folder));
                    changes = changes.filter(|_| watch.is_some());
                    watches.extend(watch);
                }
                Some(Err(Errno::MFILE)) => return Err(io::Error::other("it is nested too deeply")),
                _ => {}
            }
            entries += 1;
            let is_over = entries.is_multiple_of(BATCH) && is_interrupted();
            if is_over { Err(ErrorKind::Interrupted.into()) } else { Ok(()) }
        })?;
        Ok((usage, if changes.is_some() { watches } else { Vec::new() }))
    }

    pub(super) fn add_deleted(&self, usage: &mut Usage, processes: &Processes) -> Held {
        let (Ok(tree), Ok(folder)) = (Tree::open(ROOT), fstat(&self.folder)) else {
            return Held::Unknown;
        };
        // A mount has no path once the host has removed the folder that it was on.
        let places = Vec::from_iter(self.mounts.iter().flat_map(|mount| tree.locate(mount)));
        processes.add_deleted(usage, &places, folder.st_dev)
    }

    /// Frees the space that files have reserved and not written, unless another container has the
    /// volume. One `fallocate` can take a whole disk. No file's contents change.
    pub(super) fn trim(&self) {
        if self.record.try_lock().is_ok() {
            disk::walk(&self.folder, ".".as_ref(), |entry| trim(entry).or(Ok(()))).ok();
        }
    }

    /// Says which bound the volume exceeded at the last measurement, and the remedy.
    pub(super) fn complaint(&self) -> String {
        let (name, size) = (&self.name, ByteSize(self.last.bytes));
        let (cause, remedy) = match self.limit.filter(|it| Some(it.0) == self.last.passed) {
            Some((bound, limit)) => {
                (format!("which is more than {bound} of {}", ByteSize(limit)), bound.remedy())
            }
            None => ("and the disk is down to the vault's reserve".into(), Bound::Reserve.remedy()),
        };
        format!(
            "the volume {name} holds {size}, {cause}; {remedy}, delete files in the volume, or \
             empty it with `purser volume rm {name}`"
        )
    }

    pub(super) fn space(&self) -> io::Result<Space> {
        Ok(fstatvfs(&self.folder)?.into())
    }
}

fn trim(entry: &Entry) -> io::Result<()> {
    let (length, taken) = (entry.state.st_size as u64, entry.state.st_blocks as u64 * disk::BLOCK);
    let block = entry.state.st_blksize as u64;
    if entry.kind() != FileType::RegularFile || taken <= block {
        return Ok(());
    }
    let file = File::from(entry.open(OFlags::RDWR)?);
    let written = disk::written_ranges(&file, length)?;
    if taken <= written.iter().map(|range| range.end - range.start).sum::<u64>() + 2 * block {
        return Ok(());
    }
    let modified = file.metadata()?.modified()?;
    let starts = [0].into_iter().chain(written.iter().map(|range| range.end));
    let ends = written.iter().map(|range| range.start).chain([length]);
    for (start, end) in starts.zip(ends).filter(|(start, end)| start < end) {
        fallocate(
            &file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            start,
            end - start,
        )?;
    }
    // This frees what is reserved beyond the end.
    file.set_len(length)?;
    file.set_modified(modified)
}
