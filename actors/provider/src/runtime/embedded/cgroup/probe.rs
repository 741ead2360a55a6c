//! Finds the cgroups that this process may make children in.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use rustix::process::{geteuid, getpid};

use super::{CONTROLLERS, Parent, Version, eventually, processes, read, systemd, write};
use crate::runtime::embedded::layout::unless;

const MOUNT: &str = "/sys/fs/cgroup";

/// On v2 a cgroup with processes cannot limit its children, so Purser's processes move to a child
/// of this name.
const HOME: &str = "purser.daemon";

pub(super) fn parents() -> Vec<Parent> {
    match Unified::current() {
        Some(current) => {
            current.is_ours().then(|| current.adopt().ok()).flatten().into_iter().collect()
        }
        None => memberships().lines().filter_map(v1_parent).collect(),
    }
}

fn memberships() -> String {
    fs::read_to_string("/proc/self/cgroup").unwrap_or_default()
}

fn is_writable(path: &Path) -> bool {
    access(path, Access::WRITE_OK).is_ok()
}

/// Our own cgroup in the hierarchy that a line of `/proc/self/cgroup` describes.
fn v1_parent(membership: &str) -> Option<Parent> {
    let (controllers, own) = membership.split_once(':')?.1.split_once(":/")?;
    let ceilings = ceilings_of(controllers.split(','));
    let mount = Path::new(MOUNT).join(controllers);
    // Inside a container without a cgroup namespace, our own cgroup is what is mounted.
    let path = Some(mount.join(own)).filter(|path| path.is_dir()).unwrap_or(mount);
    (!ceilings.is_empty() && is_writable(&path.join("tasks"))).then(|| Parent {
        version: Version::V1,
        home: path.clone(),
        path,
        ceilings,
    })
}

fn ceilings_of<'a>(names: impl Iterator<Item = &'a str>) -> Vec<super::Ceiling> {
    let ceiling = |name| CONTROLLERS.iter().find(|known| known.1 == name).map(|known| known.0);
    names.filter_map(ceiling).collect()
}

/// The v2 cgroup that this process was started in.
#[derive(PartialEq, Eq)]
pub(super) struct Unified {
    pub(super) path: PathBuf,
}

impl Unified {
    /// `None` unless the host is on v2 alone.
    pub(super) fn current() -> Option<Self> {
        Path::new(MOUNT).join("cgroup.controllers").exists().then_some(())?;
        let memberships = memberships();
        let own = memberships.lines().find_map(|line| line.strip_prefix("0::/"))?;
        let mut path = Path::new(MOUNT).join(own);
        if path.ends_with(HOME) {
            path.pop();
        }
        Some(Self { path })
    }

    pub(super) fn holds_only_us(&self) -> bool {
        processes(&self.path) == [getpid()]
    }

    /// Whether it was delegated to us. Write access does not show that: root can write to any
    /// cgroup, and a user to every unit of their own systemd.
    pub(super) fn is_ours(&self) -> bool {
        if !is_writable(&self.path.join("cgroup.subtree_control")) {
            false
        } else if systemd::is_running() {
            systemd::has_delegated(&self.path)
        } else {
            !geteuid().is_root()
                || self.path == Path::new(MOUNT)
                || self.path.join(HOME).is_dir()
                || self.holds_only_us()
        }
    }

    /// Enables the controllers for its children.
    fn adopt(&self) -> io::Result<Parent> {
        let path = &self.path;
        // The machine's root cgroup, the only one without a type, may keep its processes.
        let has_to_empty = path.join("cgroup.type").exists();
        let home = if has_to_empty { path.join(HOME) } else { path.clone() };
        if has_to_empty {
            unless(ErrorKind::AlreadyExists, fs::create_dir(&home))?;
            eventually(|| {
                let left = processes(path);
                for pid in &left {
                    // It may have ended meanwhile.
                    let _ = write(&home, "cgroup.procs", &pid.as_raw_nonzero().to_string());
                }
                left.is_empty()
            });
        }
        for (_, controller) in CONTROLLERS {
            // A controller that was not delegated is refused, and its ceiling is reported as
            // unenforced.
            let _ = write(path, "cgroup.subtree_control", &format!("+{controller}"));
        }
        let ceilings = ceilings_of(read(path, "cgroup.subtree_control").split_whitespace());
        Ok(Parent { version: Version::V2, path: path.clone(), home, ceilings })
    }
}
