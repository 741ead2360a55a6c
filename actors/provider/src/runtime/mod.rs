//! The interface between the Container actor and a container runtime.

pub mod embedded;
#[cfg(feature = "kubernetes")]
pub mod kubernetes;
mod nftables;
pub mod pod_support;
mod route;

use std::collections::BTreeMap;
use std::future::{pending, ready};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use futures_util::future::LocalBoxFuture;
use purser_wire::Link;
use purser_wire::payload::Failure;
use purser_wire::payload::boot::Boot;
use purser_wire::payload::fuse::Mount;
use purser_wire::payload::run::{Bound, Exit};
use purser_wire::payload::sandbox::{Ceiling, Sandbox, Volume};
use serde::{Deserialize, Serialize};

const DEFAULT_CPUS: f64 = 2.0;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The proxy's capabilities.
const CAPABILITIES: [&str; 9] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "NET_BIND_SERVICE",
    "SETGID",
    "SETPCAP",
    "SETUID",
];

/// Whether nothing may be mounted at this path of a container.
fn is_reserved(path: &Path) -> bool {
    let is_system = ["/dev", "/proc", "/sys"].iter().any(|system| path.starts_with(system));
    is_system && !path.starts_with("/dev/shm")
}

/// The proxy exits with 128 + N if its program was killed by signal N.
fn exit_of_proxy(status: i32) -> Exit {
    match status {
        129..=192 => Exit::Signal(status - 128),
        _ => Exit::Status(status),
    }
}

/// Starts containers whose PID 1 is the proxy.
pub trait Runtime: Send + Sync {
    /// Starts one. Dropping the future, at any point, leaves nothing behind.
    fn start(&self, spec: ContainerSpec) -> LocalBoxFuture<'static, Result<Started, Failure>>;

    /// Whether it gets images from their registries itself, and so takes [`Root::Registry`].
    fn pulls_images(&self) -> bool {
        false
    }

    /// Why its containers can neither lend nor mount live files, if they cannot.
    fn refuses_live_files(&self) -> Option<Failure> {
        None
    }

    /// Resolves when it has cleaned up after every start that was dropped.
    fn settled(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(ready(()))
    }

    /// The bytes of memory in use, for each of these runs that it can measure.
    fn memory(&self, _runs: Vec<String>) -> LocalBoxFuture<'static, BTreeMap<String, u64>> {
        Box::pin(ready(BTreeMap::new()))
    }

    /// The name of each volume that it keeps for an identity, and the bytes that it takes.
    fn volumes(&self, _identity: &str) -> LocalBoxFuture<'static, io::Result<Vec<(String, u64)>>> {
        Box::pin(ready(Ok(Vec::new())))
    }

    /// Deletes a volume that no container has. A container that is started after this call, even
    /// before its future is done, gets a new volume of that name. Both names are safe as file names.
    fn delete_volume(
        &self,
        _identity: &str,
        _name: &str,
    ) -> LocalBoxFuture<'static, io::Result<()>> {
        Box::pin(ready(Err(io::ErrorKind::NotFound.into())))
    }
}

/// One container to start. Its mount paths are already checked not to be the root or to collide.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContainerSpec {
    /// The run's id; safe as a file name.
    pub run: String,
    /// Whose named volumes it gets; safe as a file name.
    pub identity: String,
    pub root: Root,
    /// How the image says that its program is run.
    pub process: ImageProcess,
    /// The ceiling on RAM, in bytes.
    pub memory: u64,
    /// The ceiling on its own writes, in bytes.
    pub disk: u64,
    /// The rest of its confinement.
    pub sandbox: Sandbox,
    /// The FUSE mounts that its proxy may ask for, each once.
    pub fuse_mounts: Vec<Mount>,
}

impl ContainerSpec {
    /// The user that its program runs as: `USER[:GROUP]`, or empty for root.
    fn user(&self) -> &str {
        self.sandbox.user.as_deref().or(self.process.user.as_deref()).unwrap_or_default()
    }

    /// Its proxy's start settings, without the user, which the runtime looks up in the image.
    fn boot(&self, default_path: &str) -> Boot {
        let ImageProcess { entrypoint, cmd, env, workdir, .. } = self.process.clone();
        let has_mounts = !self.fuse_mounts.is_empty();
        let mut boot = Boot { entrypoint, cmd, env, workdir, has_mounts, ..Boot::default() };
        boot.env.extend(self.sandbox.home.iter().map(|home| format!("HOME={home}")));
        if let Some(text) = &self.sandbox.git_config {
            boot.appended.insert("gitconfig".into(), text.clone());
            // A git that was built from source looks in `/usr/local/etc`.
            if self.root.is_host() {
                boot = boot.with_default("GIT_CONFIG_SYSTEM", "/etc/gitconfig");
            }
        }
        let boot = boot.with_default("PATH", default_path);
        self.sandbox.env.iter().fold(boot, |boot, (name, value)| boot.with_default(name, value))
    }
}

/// The read-only part of a container's root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Root {
    /// Unpacked layers in the form that overlayfs reads, the lowest first.
    Layers(Vec<PathBuf>),
    /// `REGISTRY/NAME@DIGEST`, for a runtime that pulls images itself.
    Registry(String),
    /// An operator's folder, used in place.
    Folder(PathBuf),
    /// The host's `/usr`, and the few other files that programs need.
    Host,
    /// Like `Host`, with an interpreter or a package that the provider chose.
    HostWith(Additions),
}

impl Root {
    pub fn is_host(&self) -> bool {
        matches!(self, Self::Host | Self::HostWith(_))
    }

    pub fn additions(&self) -> Option<&Additions> {
        if let Self::HostWith(additions) = self { Some(additions) } else { None }
    }
}

/// What is added to the `host` image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Additions {
    /// Unlike a client's volumes, these may lie in the state folder.
    pub volumes: Vec<Volume>,
    /// Folders that go before the system's on the `PATH`.
    pub path: Vec<PathBuf>,
    /// The folder of an installed package. The container gets a writable layer over it.
    pub package: Option<PathBuf>,
}

/// The part of an image's configuration that concerns its program.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageProcess {
    /// `ENTRYPOINT`.
    pub entrypoint: Vec<String>,
    /// `CMD`.
    pub cmd: Vec<String>,
    /// `ENV`, as `NAME=value`.
    pub env: Vec<String>,
    /// `WORKDIR`.
    pub workdir: Option<String>,
    /// `USER`.
    pub user: Option<String>,
}

pub struct Started {
    pub link: Link,
    /// The host's id of its PID 1, where it has one.
    pub pid: Option<u32>,
    /// Ceilings that were not required and are not in force.
    pub unenforced: Vec<Ceiling>,
    pub handle: Box<dyn Handle>,
}

/// Unbound, non-blocking TCP sockets in a container's network namespace. No process of the container
/// has ever had them.
#[derive(Default)]
pub struct Sockets {
    /// For IPv4.
    pub database: Option<OwnedFd>,
    /// For IPv4 and for IPv6.
    pub redirected: [Option<OwnedFd>; 2],
}

/// A running container. Dropping it kills the container.
pub trait Handle: Send {
    /// Resolves when every process is gone and everything is cleaned up. Called once.
    fn ended(&mut self) -> LocalBoxFuture<'static, Exit>;

    /// Resolves when something else, such as a pod eviction, is about to end it.
    fn given_notice(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(pending())
    }

    /// Resolves when it must be stopped, because it has filled a volume past its bound.
    fn overfull(&mut self) -> LocalBoxFuture<'static, Option<Bound>> {
        Box::pin(pending())
    }

    /// Whether its DNS queries and connections go to its proxy, for the provider to relay.
    fn has_egress(&self) -> bool {
        false
    }

    /// With these the provider can listen in place of the proxy. Called once.
    fn sockets(&mut self) -> Sockets {
        Sockets::default()
    }

    /// Kills every process at once. It changes nothing about a container that has already ended.
    fn kill(&mut self);
}
