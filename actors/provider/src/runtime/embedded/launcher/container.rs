//! The part that libcontainer does: namespaces, `/proc`, devices, the new root and capabilities.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io, iter};

use libcontainer::container::Container;
use libcontainer::container::builder::ContainerBuilder;
use libcontainer::oci_spec::runtime::{Spec, get_default_maskedpaths, get_default_readonly_paths};
use libcontainer::syscall::syscall::SyscallType;
use libcontainer::workload::{
    Executor, ExecutorError, ExecutorSetEnvsError, ExecutorValidationError,
};
use purser_wire::payload::boot::{BOOT_VARIABLE, Boot, LINK_FD, MOUNTER_FD, RESET_FDS};
use rustix::process::{
    DumpableBehavior, Pid, Signal, set_dumpable_behavior, set_parent_process_death_signal,
};
use serde_json::{Value, json};

use super::init::Init;
use super::root::ROOT;
use super::{stage, sys};
use crate::runtime::CAPABILITIES;
use crate::runtime::embedded::error::{Doing, Error};

/// Where the container has the proxy's binary, read-only.
const PROXY: &str = "/dev/purser-proxy";

/// The kernel's limit on one environment variable, less room for the name.
const LONGEST_BOOT: usize = (128 << 10) - 64;

/// Masked besides the OCI defaults: each leaks the host's secrets or activity.
const ALSO_MASKED: [&str; 2] = ["/proc/interrupts", "/sys/devices/virtual/powercap"];

/// Creates the container on the stage. Its PID 1 waits for [`Container::start`].
pub(super) fn create(
    boot: &Boot,
    hostname: String,
    link: OwnedFd,
    mounter: Option<OwnedFd>,
    resets: Vec<OwnedFd>,
) -> Result<(Container, Init), Error> {
    let action = "describe the container";
    let proxy = Proxy {
        boot: serde_json::to_string(boot).doing(action)?,
        link: link.as_raw_fd(),
        mounter: mounter.as_ref().map(AsRawFd::as_raw_fd),
        resets: resets.iter().map(AsRawFd::as_raw_fd).collect(),
    };
    if proxy.boot.len() > LONGEST_BOOT {
        return Err(Error::BootTooLarge);
    }
    fs::write("/config.json", oci_spec(hostname, boot.only_root_is_mapped).to_string())
        .doing(action)?;

    let (container, _) = ContainerBuilder::new("container".into(), SyscallType::default())
        .with_executor(proxy)
        .with_root_path("/")
        .and_then(|builder| builder.as_init("/").with_systemd(false).build())
        .map_err(|error| failed(&error))?;
    let pid = container.pid().and_then(|pid| Pid::from_raw(pid.as_raw()));
    let pid = pid.ok_or_else(|| Error::Container("it has no process".into()))?;
    Ok((container, Init::adopt(pid).doing("watch the container")?))
}

/// libcontainer's errors name their cause only through their sources.
pub(super) fn failed(error: &dyn std::error::Error) -> Error {
    let causes = iter::successors(Some(error), |error| error.source());
    Error::Container(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

/// The network namespace, and the user namespace if there is one, are the launcher's.
fn oci_spec(hostname: String, rootless: bool) -> Value {
    // The proxy needs it to map root into the nested user namespace of an image's own user.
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
            "user": { "uid": 0, "gid": 0 },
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
}

impl Executor for Proxy {
    /// The first hook after the change of credentials, which would clear the death signal.
    fn validate(&self, _: &Spec) -> Result<(), ExecutorValidationError> {
        // To make its mounts the launcher must enter it, which only the host's root may do to an
        // undumpable process. It is alone in its container until it has become the proxy.
        self.mounter
            .map_or(Ok(()), |_| set_dumpable_behavior(DumpableBehavior::Dumpable))
            .and_then(|()| set_parent_process_death_signal(Some(Signal::KILL)))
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
