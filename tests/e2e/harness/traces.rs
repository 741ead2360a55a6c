//! What a daemon could leave on the host: processes, mounts, loop devices and cgroups.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::{Process, wait_until};

/// The source of a mount that a test has made itself.
pub(crate) const SMALL_DISK: &str = "small-disk";

/// As `mount` and `mkfs` take it. The state has a copy of the binary, whose size depends on the build.
pub(crate) fn small_disk_size() -> String {
    let binary = std::fs::metadata(env!("CARGO_BIN_EXE_purser")).unwrap().len();
    format!("{}m", (binary >> 20) + 192)
}

pub(super) struct Traces {
    /// The name of the test's folder, which every container's mounts mention.
    mark: String,
    processes: Vec<Process>,
    /// The start of the path of every cgroup of this state folder, in each hierarchy.
    cgroups: BTreeSet<PathBuf>,
}

impl Traces {
    pub(super) fn of(folder: &Path) -> Self {
        let mark = folder.file_name().unwrap().to_str().unwrap().to_owned();
        Self { mark, processes: Vec::new(), cgroups: BTreeSet::new() }
    }

    /// Records the current descendants of `daemon`, because they cannot be identified once they are
    /// orphans.
    pub(super) fn note(&mut self, daemon: Process) {
        let own = daemon.file("cgroup");
        for process in daemon.descendants() {
            let cgroups = process.file("cgroup");
            let others = cgroups.lines().filter(|line| !own.lines().any(|own| own == *line));
            self.cgroups.extend(others.filter_map(|line| {
                let (hierarchy, path) = line.split_once(':')?.1.split_once(':')?;
                let (parent, name) = path.rsplit_once("/purser-")?;
                let (folder, _run) = name.split_once('-')?;
                Some(format!("/sys/fs/cgroup/{hierarchy}{parent}/purser-{folder}-").into())
            }));
            self.processes.push(process);
        }
    }

    #[track_caller]
    pub(super) fn wait_until_gone(&self) {
        let left = self.left();
        wait_until(&format!("these to go: {left:#?}"), || {
            left.is_empty() || self.left().is_empty()
        });
    }

    fn left(&self) -> Vec<String> {
        let is_our_mount = |line: &str| line.contains(&self.mark) && !line.contains(SMALL_DISK);
        let is_ours = |process: &Process| {
            self.processes.contains(process) || process.file("mountinfo").lines().any(is_our_mount)
        };
        let processes = Process::all().filter(is_ours).filter(|process| process.is_alive());
        let devices = fs::read_dir("/sys/block").unwrap().flatten();
        let backing_files = devices
            .filter_map(|device| fs::read_to_string(device.path().join("loop/backing_file")).ok());
        let cgroups = self.cgroups.iter().flat_map(|start| {
            let siblings = start.parent().unwrap().read_dir().into_iter().flatten().flatten();
            let paths = siblings.map(|entry| entry.path().display().to_string());
            paths.filter(|path| path.starts_with(start.to_str().unwrap()))
        });
        processes
            .map(|process| format!("{process:?} {}", process.file("cmdline")))
            .chain(backing_files.filter(|file| file.contains(&self.mark)))
            .chain(cgroups)
            .collect()
    }
}
