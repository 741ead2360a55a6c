//! Holds a home folder to its container's `disk` ceiling. The folder is on the host's own file
//! system, which has no quota for it, so it is measured.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::error::Error;
use super::layout::fingerprint;
use super::message::LaunchRequest;
use crate::disk;

const INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Quota {
    volume: String,
    folder: PathBuf,
    bytes: u64,
    /// Exists once the folder was found too large. Only then does a start wait for a measurement.
    flag: PathBuf,
}

impl Quota {
    pub(super) fn of(LaunchRequest { spec, layout, .. }: &LaunchRequest) -> Option<Self> {
        let volume = spec.sandbox.home_volume.clone()?;
        let folder = layout.volumes().join(&spec.identity).join(&volume);
        let flag = layout.scratch().join(format!("too-large-{}", fingerprint(&folder)));
        Some(Self { volume, folder, bytes: spec.disk, flag })
    }

    /// Refuses a start while the folder is still too large.
    pub(super) fn check(self) -> Result<(), Error> {
        if self.flag.exists() && disk::usage(&self.folder) > self.bytes {
            return Err(Error::HomeTooLarge(self.volume));
        }
        fs::remove_file(self.flag).ok();
        Ok(())
    }

    /// Resolves once the folder is too large.
    pub(super) async fn exceeded(self) -> Error {
        let (mut room, mut most_free) = (0, 0);
        loop {
            sleep(INTERVAL).await;
            let Ok(disk) = rustix::fs::statvfs(&self.folder) else { continue };
            let free = disk.f_bfree.saturating_mul(disk.f_frsize);
            most_free = free.max(most_free);
            // A measurement is slow, and needless until the disk has lost as much as was left.
            if most_free - free < room {
                continue;
            }
            let folder = self.folder.clone();
            let used = spawn_blocking(move || disk::usage(&folder)).await.unwrap_or_default();
            let Some(left) = self.bytes.checked_sub(used) else {
                fs::write(self.flag, "").ok();
                return Error::HomeTooLarge(self.volume);
            };
            (room, most_free) = (left, free);
        }
    }
}
