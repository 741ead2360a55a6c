//! The memory, pids and cpus ceilings, on cgroup v1 and v2.
//!
//! libcontainer's own cgroup managers are not used. They want one path for all v1 hierarchies, so
//! they cannot nest under the cgroups that Purser was started in, and on v2 they reconfigure every
//! cgroup from the root down.

mod member;
mod probe;
mod systemd;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use purser_wire::payload::sandbox::Ceiling;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tracing::warn;

pub(super) use self::member::OpenCgroup;
pub use self::systemd::ensure_delegated_cgroup;
use super::layout::{fingerprint, unless};

/// The controller behind each ceiling.
const CONTROLLERS: [(Ceiling, &str); 3] =
    [(Ceiling::Memory, "memory"), (Ceiling::Cpus, "cpu"), (Ceiling::Pids, "pids")];

/// The longest wait for the kernel to act.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Version {
    V1,
    V2,
}

/// A cgroup of ours in which containers' cgroups can be made.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Parent {
    version: Version,
    path: PathBuf,
    /// The cgroup that the daemon and its launchers are in.
    home: PathBuf,
    ceilings: Vec<Ceiling>,
}

/// Where the containers of one state folder have their cgroups.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Cgroups {
    parents: Vec<Parent>,
    prefix: String,
}

impl Cgroups {
    pub(super) fn probe(state: &Path) -> Self {
        Self { parents: probe::parents(), prefix: format!("purser-{}-", fingerprint(state)) }
    }

    pub(super) fn unenforced(&self) -> Vec<Ceiling> {
        let is_enforced = |ceiling: &_| self.parents.iter().any(|p| p.ceilings.contains(ceiling));
        CONTROLLERS.into_iter().map(|(ceiling, _)| ceiling).filter(|c| !is_enforced(c)).collect()
    }

    pub(super) fn of_run(&self, run: &str) -> Cgroup {
        Cgroup { parents: self.parents.clone(), name: format!("{}{run}", self.prefix) }
    }

    /// Destroys every container's cgroup.
    pub(super) fn sweep(&self) {
        let entries = self.parents.iter().flat_map(|parent| parent.path.read_dir()).flatten();
        for entry in entries.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(self.prefix.as_bytes()) {
                destroy(&entry.path());
            }
        }
    }
}

/// One container's cgroup, in each hierarchy.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Cgroup {
    parents: Vec<Parent>,
    name: String,
}

impl Cgroup {
    /// Its folder, if it is on v2.
    pub(super) fn unified(&self) -> Option<PathBuf> {
        let parent = self.parents.iter().find(|parent| parent.version == Version::V2)?;
        Some(parent.path.join(&self.name))
    }

    /// The bytes that it is charged for, less the file cache that the kernel would drop first.
    pub(super) fn memory(&self) -> Option<u64> {
        let parent = self.parents.iter().find(|it| it.ceilings.contains(&Ceiling::Memory))?;
        let (charged, inactive) = match parent.version {
            Version::V1 => ("memory.usage_in_bytes", "total_inactive_file "),
            Version::V2 => ("memory.current", "inactive_file "),
        };
        let folder = parent.path.join(&self.name);
        let charged: u64 = read(&folder, charged).trim().parse().ok()?;
        let stat = read(&folder, "memory.stat");
        let inactive = stat.lines().find_map(|line| line.strip_prefix(inactive)?.parse().ok());
        Some(charged.saturating_sub(inactive.unwrap_or(0)))
    }

    /// Kills its processes and removes it. Blocks until they are gone.
    pub(super) fn destroy(&self) {
        for parent in &self.parents {
            destroy(&parent.path.join(&self.name));
        }
    }
}

fn destroy(cgroup: &Path) {
    let is_gone = eventually(|| {
        for pid in processes(cgroup) {
            let _ = kill_process(pid, Signal::KILL);
        }
        unless(ErrorKind::NotFound, fs::remove_dir(cgroup)).is_ok()
    });
    if !is_gone {
        warn!(actor = "container", ?cgroup, "a process in this cgroup cannot be killed");
    }
}

fn processes(cgroup: &Path) -> Vec<Pid> {
    let list = read(cgroup, "cgroup.procs");
    list.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

/// The text of a control file, or an empty string if the cgroup has no such file.
fn read(cgroup: &Path, file: &str) -> String {
    fs::read_to_string(cgroup.join(file)).unwrap_or_default()
}

fn write(cgroup: &Path, file: &str, text: &str) -> io::Result<()> {
    fs::write(cgroup.join(file), text)
}

/// Tries until `attempt` succeeds, for at most [`KERNEL_TIMEOUT`].
fn eventually(attempt: impl FnMut() -> bool) -> bool {
    within(KERNEL_TIMEOUT, attempt)
}

fn within(patience: Duration, mut attempt: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !attempt() {
        if start.elapsed() > patience {
            return false;
        }
        sleep(Duration::from_millis(2));
    }
    true
}
