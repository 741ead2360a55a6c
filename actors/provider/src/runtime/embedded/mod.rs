//! The runtime that needs nothing installed.
//!
//! ```text
//! daemon ──LaunchRequest, Report──► launcher ──parent of──► proxy (PID 1)
//!    └───────────────────────── link ─────────────────────────┘
//! ```
//!
//! libcontainer forks, which is sound only with one thread. So each container has a launcher,
//! which the *spawner* forks: this same binary, run again. The launcher builds the container in its
//! own namespaces, so every mount and the disk are released when it exits. It kills the container
//! when the daemon closes their socket.

mod cgroup;
mod descriptors;
mod error;
mod launcher;
mod layout;
mod message;
mod sockets;
mod spawner;
mod volumes;
mod watch;

use std::collections::BTreeMap;
use std::io;
use std::path::{self, PathBuf};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use purser_wire::payload::Failure;
use purser_wire::payload::sandbox::Ceiling;
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use tokio::task::spawn_blocking;

use self::cgroup::Cgroups;
pub use self::cgroup::ensure_delegated_cgroup;
use self::error::Doing;
pub use self::error::Error;
use self::launcher::HostIds;
pub use self::launcher::{join_subordinate_ids, run_launcher_if_asked};
use self::layout::Layout;
use self::message::{Guarded, LaunchRequest};
use self::spawner::Spawner;
use super::{ContainerSpec, Runtime, Started};

/// Each container costs the daemon eight descriptors, and the usual soft limit is 1,024.
const OPEN_FILES: u64 = 1 << 19;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Where it keeps its files and the named volumes. No container sees it.
    pub state_dir: PathBuf,
    /// The static proxy binary.
    pub proxy: &'static [u8],
    /// Host paths that no container may read.
    pub hidden: Vec<PathBuf>,
    /// Host files that no container may change.
    pub read_only: Vec<PathBuf>,
}

#[derive(Debug)]
pub struct Embedded {
    layout: Layout,
    guarded: Guarded,
    cgroups: Cgroups,
    loop_devices: bool,
    host_ids: HostIds,
    spawner: Arc<Spawner>,
}

impl Embedded {
    /// Prepares the state folder and ends whatever a killed daemon left there. It blocks, and only
    /// the one daemon of that folder may call it.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        let Settings { state_dir, proxy, mut hidden, read_only } = settings;
        let layout = Layout::at(&state_dir)?;
        hidden.push(state_dir);
        let guarded = Guarded { hidden: absolute(hidden)?, read_only: absolute(read_only)? };

        if let Some(earlier) = layout.recorded_cgroups() {
            earlier.sweep();
        }
        let cgroups = Cgroups::probe(layout.state());
        layout.renew(proxy, &cgroups)?;
        raise_open_files().doing("raise the limit on open files")?;

        let loop_devices = geteuid().is_root() && launcher::has_loop_devices();
        let host_ids = HostIds::probe(&layout);
        Ok(Self { layout, guarded, cgroups, loop_devices, host_ids, spawner: Arc::default() })
    }

    /// Why containers do not get a full range of ids on this host, if they do not.
    pub fn lack_of_ids(&self) -> Option<String> {
        self.host_ids.shortfall()
    }

    /// The ceilings that cannot be enforced on this host.
    pub fn unenforced(&self) -> Vec<Ceiling> {
        self.cgroups.unenforced()
    }
}

impl Runtime for Embedded {
    fn memory(&self, runs: Vec<String>) -> LocalBoxFuture<'static, BTreeMap<String, u64>> {
        let cgroups: Vec<_> =
            runs.into_iter().map(|run| (self.cgroups.of_run(&run), run)).collect();
        let measure =
            || cgroups.into_iter().filter_map(|(it, run)| Some((run, it.memory()?))).collect();
        spawn_blocking(measure).map(Result::unwrap_or_default).boxed_local()
    }

    fn volumes(&self, identity: &str) -> LocalBoxFuture<'static, io::Result<Vec<(String, u64)>>> {
        let (layout, identity) = (self.layout.clone(), identity.to_owned());
        async { spawn_blocking(move || volumes::list(&layout, &identity)).await? }.boxed_local()
    }

    fn delete_volume(&self, identity: &str, name: &str) -> LocalBoxFuture<'static, io::Result<()>> {
        let erasing = volumes::detach(&self.layout, identity, name).map(spawn_blocking);
        async { erasing?.await? }.boxed_local()
    }

    fn start(&self, spec: ContainerSpec) -> LocalBoxFuture<'static, Result<Started, Failure>> {
        let (unenforced, spawner) = (self.unenforced(), self.spawner.clone());
        let request = LaunchRequest {
            cgroup: self.cgroups.of_run(&spec.run),
            layout: self.layout.clone(),
            guarded: self.guarded.clone(),
            loop_devices: self.loop_devices,
            host_ids: self.host_ids.clone(),
            spec,
        };
        async move {
            let required = &request.spec.sandbox.required;
            if let Some(&ceiling) = unenforced.iter().find(|ceiling| required.contains(ceiling)) {
                return Err(Error::Unenforceable(ceiling).into());
            }
            watch::launch(&spawner, request, unenforced).await
        }
        .boxed_local()
    }
}

fn absolute(paths: Vec<PathBuf>) -> Result<Vec<PathBuf>, Error> {
    paths.iter().map(|path| path::absolute(path).doing(format_args!("find {path:?}"))).collect()
}

fn raise_open_files() -> rustix::io::Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(OPEN_FILES, |maximum| maximum.min(OPEN_FILES));
    let current = current.map(|current| current.max(wanted));
    setrlimit(Resource::Nofile, Rlimit { current, maximum })
}
