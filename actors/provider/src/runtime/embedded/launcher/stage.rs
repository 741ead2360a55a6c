//! The launcher's own namespaces, and the small file system on which it builds the container.
//!
//! The stage is the launcher's working folder, and in the end its root. Its paths are short and
//! plain, whatever the state folder is called, so they fit in mount options and socket addresses.

use std::env::set_current_dir;
use std::fs::{self, File};
use std::io;

use rustix::fs::Mode;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive,
    mount_change, unmount,
};
use rustix::process::{Resource, Rlimit, getegid, geteuid, pivot_root, setrlimit, umask};
use rustix::thread::{UnshareFlags, set_thread_groups};

use super::subordinate::Ranges;
use super::{namespace, sys};
use crate::runtime::embedded::error::{Doing, Error};
use crate::runtime::embedded::layout::Layout;

/// The path of the proxy's binary on the stage.
pub(super) const PROXY: &str = "proxy";

/// Resets what the container would otherwise inherit from the daemon.
pub(super) fn reset_process(rootless: bool) -> Result<(), Error> {
    umask(Mode::from_raw_mode(0o022));
    if !rootless {
        set_thread_groups(&[]).doing("drop supplementary groups")?;
    }
    // A core dump would put secrets on disk.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
        .doing("turn off core dumps")
}

/// Gives the launcher private mounts, and the network that the container will share. An ordinary
/// user's launcher first becomes root in a user namespace, which also has any `ranges`.
pub(super) fn unshare(rootless: bool, ranges: Option<Ranges>) -> Result<(), Error> {
    if rootless {
        become_root(ranges).map_err(Error::NoUserNamespace)?;
    }
    unshare_mounts().and_then(|()| sys::unshare(UnshareFlags::NEWNET)).map_err(|cause| {
        match rootless {
            true => Error::NoUserNamespace(cause),
            false => Error::Io { action: "make namespaces without CAP_SYS_ADMIN".into(), cause },
        }
    })?;
    sys::raise_loopback().doing("bring up the container's loopback")?;
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
        .doing("open the container's low ports")
}

pub(super) fn unshare_mounts() -> io::Result<()> {
    sys::unshare(UnshareFlags::NEWNS)?;
    Ok(mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

fn become_root(ranges: Option<Ranges>) -> io::Result<()> {
    if let Some(ranges) = ranges {
        return namespace::enter(ranges.namespace()?);
    }
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    sys::unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {gid} 1"))
}

pub(super) fn enter(layout: &Layout) -> Result<(), Error> {
    let stage = layout.stage();
    mount("stage", &stage, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=700")
        .map_err(io::Error::from)
        .and_then(|()| set_current_dir(&stage))
        .doing(format_args!("mount {stage:?}"))
}

/// Makes the stage the launcher's root. It then keeps none of the host's mounts busy, and
/// libcontainer finds no cgroups to manage.
pub(super) fn leave_host(layout: &Layout) -> Result<(), Error> {
    let leave = || -> io::Result<()> {
        for folder in ["dev", "proc"] {
            fs::create_dir(folder)?;
            mount_bind_recursive(format!("/{folder}"), folder)?;
        }
        fs::create_dir_all("sys/fs/cgroup")?;
        File::create(PROXY)?;
        mount_bind(layout.proxy(), PROXY)?;
        pivot_root(".", ".")?;
        unmount(".", UnmountFlags::DETACH)?;
        set_current_dir("/")
    };
    leave().doing("leave the host's root")
}
