//! What the daemon and a launcher say to each other, as lines of JSON.
//!
//! The daemon sends one [`LaunchRequest`], then an empty line once it has a pidfd for the
//! container's PID 1. When the daemon closes the socket or dies, the launcher kills the container.

use std::io;
use std::path::PathBuf;

use purser_wire::payload::Failure;
use purser_wire::payload::run::{Bound, Exit};
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::launcher::HostIds;
use super::layout::Layout;
use crate::runtime::ContainerSpec;

/// The `argv[0]` that makes this binary the process that forks launchers.
pub(super) const SPAWNER: &str = "purser-launcher";

/// Everything that a launcher needs to run one container.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct LaunchRequest {
    pub(super) spec: ContainerSpec,
    pub(super) layout: Layout,
    pub(super) guarded: Guarded,
    pub(super) cgroup: Cgroup,
    pub(super) loop_devices: bool,
    pub(super) host_ids: HostIds,
}

/// Purser's own files on the host, as absolute paths with their links unresolved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Guarded {
    pub(super) hidden: Vec<PathBuf>,
    pub(super) read_only: Vec<PathBuf>,
}

/// A launcher sends `Failed`, or else `Started`, at most one `Overfull`, and then `Ended` or `Failed`.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Report {
    Failed(Failure),
    Started {
        pid: u32,
        warnings: Vec<String>,
    },
    /// The container must be stopped.
    Overfull {
        bound: Bound,
        why: String,
    },
    Ended(Exit),
}

pub(super) fn line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
