//! The part that libcontainer does: namespaces, `/proc`, devices, the new root and capabilities.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::rc::Rc;
use std::{fs, io, iter};

use libcontainer::container::Container;
use libcontainer::container::builder::ContainerBuilder;
use libcontainer::oci_spec::runtime::{Spec, get_default_maskedpaths, get_default_readonly_paths};
use libcontainer::syscall::syscall::SyscallType;
use libcontainer::workload::{
    Executor, ExecutorError, ExecutorSetEnvsError, ExecutorValidationError,
};
use purser_wire::payload::boot::{BOOT_VARIABLE, Boot, LINK_FD, MOUNTER_FD, RESET_FDS};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::{
    DumpableBehavior, Pid, Signal, set_dumpable_behavior, set_parent_process_death_signal,
};
use rustix::thread::{
    CapabilitySet, capabilities, remove_capability_from_bounding_set, set_capabilities,
};
use serde_json::{Value, json};

use super::ids::Ids;
use super::init::Child;
use super::root::ROOT;
use super::tree::Owner;
use super::{namespace, set_id, stage, sys};
use crate::runtime::CAPABILITIES;
use crate::runtime::embedded::descriptors;
use crate::runtime::embedded::error::{Doing, Error};

/// Where the container has the proxy's binary, read-only.
const PROXY: &str = "/dev/purser-proxy";

/// The kernel's limit on one environment variable, less room for the name.
const LONGEST_BOOT: usize = (128 << 10) - 64;

/// Masked besides the OCI defaults: each leaks the host's secrets or activity.
const ALSO_MASKED: [&str; 2] = ["/proc/interrupts", "/sys/devices/virtual/powercap"];

/// A socket pair: one end for the launcher, and one for the container's PID 1.
pub(super) fn socket() -> Result<(OwnedFd, OwnedFd), Error> {
    socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .and_then(|(ours, theirs)| Ok((ours, fcntl_dupfd_cloexec(theirs, sys::FIRST_PRIVATE_FD)?)))
        .doing("make a socket for the container")
}

/// Creates the container on the stage. Its PID 1 waits for [`Container::start`]. With `chmods`, PID
/// 1 installs the filter of [`set_id`], and sends one byte on that socket, along with the filter's
/// listener if there is one.
pub(super) fn create(
    boot: &Boot,
    hostname: String,
    link: OwnedFd,
    mounter: Option<OwnedFd>,
    resets: Vec<OwnedFd>,
    chmods: Option<OwnedFd>,
    ids: &Ids,
) -> Result<(Container, Child), Error> {
    let action = "describe the container";
    let proxy = Proxy {
        boot: serde_json::to_string(boot).doing(action)?,
        link: link.as_raw_fd(),
        mounter: mounter.as_ref().map(AsRawFd::as_raw_fd),
        resets: resets.iter().map(AsRawFd::as_raw_fd).collect(),
        chmods: chmods.map(Rc::new),
        users: ids.namespace().map(OwnedFd::try_clone).transpose().doing(action)?.map(Rc::new),
    };
    if proxy.boot.len() > LONGEST_BOOT {
        return Err(Error::BootTooLarge);
    }
    fs::write(
        "/config.json",
        oci_spec(hostname, boot.user_is_mapped_to_root, ids.root()).to_string(),
    )
    .doing(action)?;

    let (container, _) = ContainerBuilder::new("container".into(), SyscallType::default())
        .with_executor(proxy)
        .with_root_path("/")
        .and_then(|builder| builder.as_init("/").with_systemd(false).build())
        .map_err(|error| failed(&error))?;
    let pid = container.pid().and_then(|pid| Pid::from_raw(pid.as_raw()));
    let pid = pid.ok_or_else(|| Error::Container("it has no process".into()))?;
    Ok((container, Child::adopt(pid).doing("watch the container")?))
}

/// libcontainer's errors name their cause only through their sources.
pub(super) fn failed(error: &dyn std::error::Error) -> Error {
    let causes = iter::successors(Some(error), |error| error.source());
    Error::Container(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

/// The network namespace is the launcher's, and so is an ordinary user's user namespace.
fn oci_spec(hostname: String, rootless: bool, root: Owner) -> Value {
    // The proxy needs SETFCAP to map root into the nested user namespace of an image's own user.
    let nesting = rootless.then_some("SETFCAP");
    let kept: Vec<_> =
        CAPABILITIES.into_iter().chain(nesting).map(|name| format!("CAP_{name}")).collect();
    let masked = [get_default_maskedpaths(), ALSO_MASKED.map(String::from).into()].concat();
    let namespaces = ["pid", "mount", "ipc", "uts", "cgroup"].map(|kind| json!({ "type": kind }));
    let mount = |kind: &str, source: &str, destination: &str, options: &[&str]| json!({ "type": kind, "source": source, "destination": destination, "options": options });
    let inert = ["nosuid", "nodev", "noexec"];
    let terminals = ["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "max=256"];
    json!({
        "ociVersion": "1.0.2",
        "hostname": hostname,
        "root": { "path": ROOT, "readonly": false },
        "process": {
            "args": [PROXY],
            "cwd": "/",
            // Without a HOME, libcontainer looks one up with the image's libraries.
            "env": ["HOME=/"],
            "user": { "uid": root.uid.as_raw(), "gid": root.gid.as_raw() },
            "noNewPrivileges": true,
            "capabilities": {
                "bounding": kept,
                "effective": kept,
                "permitted": kept,
                "inheritable": [],
                "ambient": [],
            },
        },
        "mounts": [
            mount("proc", "proc", "/proc", &inert),
            mount("devpts", "devpts", "/dev/pts", &terminals),
            mount("mqueue", "mqueue", "/dev/mqueue", &inert),
            mount("bind", stage::PROXY, PROXY, &["bind", "ro", "nosuid", "nodev"]),
        ],
        "linux": {
            // This path is unused: the stage has no cgroups mounted.
            "cgroupsPath": "/purser-unmanaged",
            "namespaces": namespaces,
            "maskedPaths": masked,
            "readonlyPaths": get_default_readonly_paths(),
        },
    })
}

/// The last steps of PID 1, inside the container, before it becomes the proxy.
#[derive(Clone)]
struct Proxy {
    boot: String,
    link: RawFd,
    mounter: Option<RawFd>,
    resets: Vec<RawFd>,
    chmods: Option<Rc<OwnedFd>>,
    users: Option<Rc<OwnedFd>>,
}

impl Proxy {
    fn prepare(&self) -> io::Result<()> {
        self.users.as_deref().map(enter_user_namespace).transpose()?;
        if let Some(launcher) = &self.chmods {
            let listener = set_id::install()?;
            descriptors::send(launcher, &[0], listener.as_ref().map(AsFd::as_fd).as_slice())?;
        }
        // To make FUSE mounts, the launcher must enter this process's mount namespace. Only the
        // host's root may do that to an undumpable process. Being dumpable is safe here: this is
        // the container's only process until it has become the proxy.
        self.mounter.map(|_| set_dumpable_behavior(DumpableBehavior::Dumpable)).transpose()?;
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    }
}

/// PID 1 enters the user namespace last, as that namespace's owner. So the container's other
/// namespaces belong to the host, and no capability in the container applies to them.
fn enter_user_namespace(users: &OwnedFd) -> io::Result<()> {
    let kept = capabilities(None)?;
    namespace::enter(users)?;
    let gained = capabilities(None)?.permitted.difference(kept.permitted);
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    all.filter(|it| gained.contains(*it)).try_for_each(remove_capability_from_bounding_set)?;
    Ok(set_capabilities(None, kept)?)
}

impl Executor for Proxy {
    /// This is the first hook after the change of credentials. An earlier one would not do, because
    /// that change clears the parent-death signal.
    fn validate(&self, _: &Spec) -> Result<(), ExecutorValidationError> {
        self.prepare()
            .map_err(|error| ExecutorValidationError::ArgValidationError(error.to_string()))
    }

    fn setup_envs(&self, _: HashMap<String, String>) -> Result<(), ExecutorSetEnvsError> {
        Ok(())
    }

    fn exec(&self, _: &Spec) -> Result<(), ExecutorError> {
        let mut proxy = Command::new(PROXY);
        proxy.arg0("purser-proxy").env_clear().env(BOOT_VARIABLE, &self.boot);
        let error: io::Error = iter::once((self.link, LINK_FD))
            .chain(self.mounter.zip(Some(MOUNTER_FD)))
            .chain(self.resets.iter().copied().zip(RESET_FDS))
            .try_for_each(|(fd, number)| sys::pass_to_exec(fd, number))
            .err()
            .unwrap_or_else(|| proxy.exec());
        // libcontainer would exit with no message.
        eprintln!("cannot run the proxy: {error}; the state folder must not be mounted noexec");
        std::process::exit(127)
    }
}
