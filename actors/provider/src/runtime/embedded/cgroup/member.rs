//! The launcher's open handle on a container's cgroup.

use std::io::{self, ErrorKind, Write};

use cap_std::ambient_authority;
use cap_std::fs::{Dir, OpenOptions};
use purser_wire::payload::sandbox::Ceiling;

use super::{Cgroup, Parent, Version};
use crate::runtime::embedded::error::{Doing, Error};
use crate::runtime::embedded::layout::unless;
use crate::runtime::{ContainerSpec, DEFAULT_CPUS};

const DEFAULT_PIDS: u64 = 512;

/// The kernel's `PID_MAX_LIMIT`, above which `pids.max` is refused.
const MAX_PIDS: u64 = 1 << 22;

/// The kernel's default period for processor quotas, and its least quota, in microseconds.
const CPU_PERIOD: f64 = 100_000.0;
const MIN_CPU_QUOTA: f64 = 1_000.0;

/// Holds the cgroup by descriptors, which still work once the launcher has left the host's root.
/// Dropping it removes the cgroup, which must by then hold no process but the launcher.
pub(in super::super) struct OpenCgroup<'a>(Vec<Folder<'a>>);

/// Its folder in one hierarchy.
struct Folder<'a> {
    hierarchy: &'a Parent,
    name: &'a str,
    parent: Dir,
    home: Dir,
    own: Dir,
}

impl<'a> OpenCgroup<'a> {
    pub(in super::super) fn create(cgroup: &'a Cgroup) -> Result<Self, Error> {
        let create = |parent: &'a Parent| {
            Folder::create(parent, &cgroup.name)
                .doing(format_args!("make a cgroup in {:?}", parent.path))
        };
        cgroup.parents.iter().map(create).collect::<Result<_, _>>().map(Self)
    }

    /// Moves the launcher in, so that what it allocates and forks counts as the container's.
    pub(in super::super) fn enter(&self) -> Result<(), Error> {
        self.0.iter().try_for_each(|folder| folder.join(&folder.own)).doing("enter the cgroup")
    }

    /// Moves the launcher out again, and sets the ceilings.
    pub(in super::super) fn leave_and_limit(&self, spec: &ContainerSpec) -> Result<(), Error> {
        for folder in &self.0 {
            folder.join(&folder.home).doing("leave the cgroup")?;
            for &ceiling in &folder.hierarchy.ceilings {
                folder.limit(ceiling, spec).map_err(|cause| Error::Ceiling { ceiling, cause })?;
            }
        }
        Ok(())
    }

    /// Whether the kernel has killed any of its processes for lack of memory.
    pub(in super::super) fn ran_out_of_memory(&self) -> bool {
        self.0.iter().any(|folder| {
            let events = folder.own.read_to_string(match folder.hierarchy.version {
                Version::V1 => "memory.oom_control",
                Version::V2 => "memory.events",
            });
            let events = events.unwrap_or_default();
            events.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|n| n != "0")
        })
    }
}

impl<'a> Folder<'a> {
    fn create(hierarchy: &'a Parent, name: &'a str) -> io::Result<Self> {
        let parent = Dir::open_ambient_dir(&hierarchy.path, ambient_authority())?;
        let home = Dir::open_ambient_dir(&hierarchy.home, ambient_authority())?;
        parent.create_dir(name)?;
        Ok(Self { own: parent.open_dir(name)?, hierarchy, name, parent, home })
    }

    fn join(&self, cgroup: &Dir) -> io::Result<()> {
        // Moving only the calling thread, the launcher's only one, avoids v1's wait for a
        // machine-wide lock.
        match self.hierarchy.version {
            Version::V1 => set(cgroup, "tasks", 0),
            Version::V2 => set(cgroup, "cgroup.procs", 0),
        }
    }

    fn limit(&self, ceiling: Ceiling, spec: &ContainerSpec) -> io::Result<()> {
        let set = |file, value| set(&self.own, file, value);
        // A kernel that does not count swap has no file for it.
        let set_swap = |file, value| unless(ErrorKind::NotFound, set(file, value));
        let cpus = spec.sandbox.cpus.unwrap_or(DEFAULT_CPUS);
        let quota = (cpus * CPU_PERIOD).max(MIN_CPU_QUOTA) as u64;
        match (ceiling, self.hierarchy.version) {
            (Ceiling::Memory, Version::V1) => {
                set("memory.swappiness", 0)?;
                set("memory.limit_in_bytes", spec.memory)?;
                set_swap("memory.memsw.limit_in_bytes", spec.memory)
            }
            (Ceiling::Memory, Version::V2) => {
                set_swap("memory.swap.max", 0)?;
                set("memory.max", spec.memory)
            }
            // v1 refuses a quota above that of a parent, so the parent's stricter quota applies.
            (Ceiling::Cpus, Version::V1) => {
                unless(ErrorKind::InvalidInput, set("cpu.cfs_quota_us", quota))
            }
            (Ceiling::Cpus, Version::V2) => set("cpu.max", quota),
            (Ceiling::Pids, _) => {
                set("pids.max", spec.sandbox.pids.unwrap_or(DEFAULT_PIDS).min(MAX_PIDS))
            }
            (Ceiling::Disk, _) => Ok(()),
        }
    }
}

impl Drop for Folder<'_> {
    fn drop(&mut self) {
        if self.parent.remove_dir(self.name).is_err() {
            // After a failed start the launcher is still inside. The next daemon removes any
            // leftover.
            let _ = self.join(&self.home).and_then(|()| self.parent.remove_dir(self.name));
        }
    }
}

fn set(cgroup: &Dir, file: &str, value: u64) -> io::Result<()> {
    cgroup.open_with(file, OpenOptions::new().write(true))?.write_all(value.to_string().as_bytes())
}
