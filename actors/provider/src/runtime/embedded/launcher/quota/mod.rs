//! Enforces the bounds of the volumes that a container can write to. They are plain folders of the
//! state disk, for which the kernel may have no quota, so they are measured.
//!
//! The launcher sleeps until the kernel reports a write. It then reads the disk's free space at
//! short intervals, which is cheap, and measures the volumes again: soon if the disk is filling,
//! and otherwise after a pause. After a measurement during which nothing was written, it sleeps
//! again. Writes that no measurement finds are limited by the vault's [`reserve`].

mod notify;
mod processes;
mod reserve;
mod volume;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use purser_wire::payload::run::Bound;
use purser_wire::payload::sandbox::{Ceiling, VolumeSource};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use self::notify::Changes;
use self::processes::{Held, Processes};
use self::reserve::Charge;
use self::volume::{Running, Volume};
use super::tree::Tree;
use crate::disk::Usage;
use crate::runtime::embedded::error::{Doing, Error};
use crate::runtime::embedded::message::{LaunchRequest, Report};

pub(super) struct Quotas {
    volumes: Vec<Volume>,
    changes: Option<Changes>,
    charge: Charge,
    /// The daemon has been asked to stop the container.
    is_stopping: bool,
}

impl Quotas {
    /// All volumes are mounted in `tree`. `home` is the path of the home folder, if that is a volume.
    pub(super) fn open(
        launch: &LaunchRequest,
        tree: &Tree,
        home: Option<&Path>,
    ) -> Result<Self, Error> {
        let mut volumes = Vec::new();
        let mounted = mounted(launch, home);
        for Mounted { folder, limit, .. } in mounted.iter().filter(|it| !it.read_only) {
            let action = format_args!("measure {folder:?}");
            let mounts = mounted.iter().filter(|it| it.folder == *folder);
            let mounts = mounts.map(|it| tree.find(&it.place)).collect::<Result<_, _>>();
            let mut volume = mounts
                .and_then(|mounts| Volume::open(&launch.layout, folder, mounts, *limit))
                .doing(action)?;
            let is_barred = volume.growth.is_barred();
            // The first measurement gives up after one batch of entries, so that a large volume does
            // not delay the start. A volume whose writer is barred from starting is measured in full.
            if is_barred || limit.is_some() && !volume.growth.is_measured() {
                volume.measure(None, || !is_barred).doing(action)?;
            }
            if volume.growth.is_barred() {
                return Err(Error::Overfull(volume.complaint()));
            }
            volumes.push(volume);
        }
        Ok(Self { volumes, changes: None, charge: Charge::default(), is_stopping: false })
    }

    /// Watches the container of `init` until one of `awaited` can be read, and returns the index of
    /// the first that can.
    pub(super) fn wait(
        &mut self,
        awaited: &[BorrowedFd],
        init: u32,
        report: &dyn Fn(Report),
    ) -> io::Result<usize> {
        if self.changes.is_none() && !self.volumes.is_empty() {
            self.changes = Some(Changes::listen()?);
            self.volumes.iter_mut().for_each(Volume::forget_measurement);
        }
        let processes = &Processes::of(init);
        'watch: while let Some(changes) = self.changes.as_ref().filter(|_| !self.is_stopping) {
            if changes.take() {
                self.volumes.iter_mut().for_each(|volume| volume.is_changed = true);
            }
            let is_interrupted = || !matches!(first_ready(awaited, Some(Duration::ZERO)), Ok(None));
            for volume in &mut self.volumes {
                if volume.is_due()?
                    && let Some(bound) =
                        volume.measure(Some(Running { processes, changes }), is_interrupted)?
                {
                    report(Report::Overfull { bound, why: volume.complaint() });
                    self.is_stopping = true;
                    break 'watch;
                }
            }
            let holds_unknown =
                |it: &Volume| it.add_deleted(&mut Usage::default(), processes) == Held::Unknown;
            let may_hide_files = || self.volumes.iter().any(holds_unknown);
            // All volumes are on the state disk.
            if self.charge.is_excessive(self.volumes[0].space()?, processes, may_hide_files) {
                let bound = Bound::Reserve;
                let why =
                    format!("it kept writing with the disk down to {bound}; {}", bound.remedy());
                report(Report::Overfull { bound, why });
                self.is_stopping = true;
                break;
            }
            let interval = self.volumes.iter().filter_map(Volume::interval).min();
            // Do not wake for change notifications while every volume is already marked as changed.
            let is_news = self.volumes.iter().any(|volume| !volume.is_changed);
            let all =
                Vec::from_iter(awaited.iter().copied().chain(is_news.then(|| changes.as_fd())));
            if let Some(ready) = first_ready(&all, interval)?.filter(|&it| it < awaited.len()) {
                return Ok(ready);
            }
        }
        first_ready(awaited, None).map(Option::unwrap_or_default)
    }

    /// Takes the last measurements, once the container has ended.
    pub(super) fn settle(self) -> io::Result<()> {
        let is_changed = self.changes.is_some_and(|changes| changes.take());
        for mut volume in self.volumes {
            volume.is_changed |= is_changed;
            let is_bounded = volume.limit.is_some() && volume.is_changed;
            if !volume.growth.is_stopped() && (is_bounded || volume.may_be_overfull()?) {
                volume.measure(None, || false)?;
            }
            if volume.growth.is_stopped() {
                volume.trim();
                volume.measure(None, || false)?;
            }
        }
        Ok(())
    }
}

/// A folder of the state disk, and its `place` in the container.
struct Mounted {
    folder: PathBuf,
    place: PathBuf,
    read_only: bool,
    limit: Option<(Bound, u64)>,
}

fn mounted(
    LaunchRequest { spec, layout, .. }: &LaunchRequest,
    home: Option<&Path>,
) -> Vec<Mounted> {
    let sandbox = &spec.sandbox;
    let named = |name: &String, place, read_only| {
        let disk = sandbox.required.contains(&Ceiling::Disk).then_some((Bound::Disk, spec.disk));
        let size = sandbox.volume_sizes.get(name).map(|size| (Bound::Size, *size));
        let folder = layout.volume(&spec.identity, name);
        Mounted { folder, place, read_only, limit: size.or(disk) }
    };
    let added = spec.root.additions().into_iter().flat_map(|additions| &additions.volumes);
    let volumes = sandbox.volumes.iter().chain(added).filter_map(|volume| {
        let (place, read_only) = (volume.path.to_path_buf(), volume.read_only);
        match &volume.source {
            VolumeSource::Named(name) => Some(named(name, place, read_only)),
            VolumeSource::Host(_) if read_only => None,
            // The folder of an install.
            VolumeSource::Host(path) => {
                let folder =
                    path.canonicalize().ok().filter(|it| it.starts_with(layout.state()))?;
                Some(Mounted { folder, place, read_only, limit: None })
            }
        }
    });
    let home = sandbox.home_volume.as_ref().zip(home);
    volumes.chain(home.map(|(name, place)| named(name, place.to_owned(), false))).collect()
}

/// The index of the first descriptor that is readable. `None` after the `timeout`.
fn first_ready(watched: &[BorrowedFd], timeout: Option<Duration>) -> io::Result<Option<usize>> {
    let mut watched = Vec::from_iter(watched.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
    Ok(watched.iter().position(|fd| !fd.revents().is_empty()))
}
