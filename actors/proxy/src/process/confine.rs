//! Drops a new process's privileges between `fork` and `exec`.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use purser_wire::payload::boot::Boot;
use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet, UnshareFlags};
use seccompiler::BpfProgram;

use super::seccomp;

/// What ordinary images need in order to set up their files and change to a user of their own.
const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::NET_BIND_SERVICE);

/// The ids of the program's user in the proxy's user namespace.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub(crate) uid: Uid,
    pub(crate) gid: Gid,
}

impl Owner {
    pub(crate) fn of(boot: &Boot) -> Self {
        if boot.user_is_mapped_to_root {
            return Self { uid: Uid::ROOT, gid: Gid::ROOT };
        }
        Self { uid: Uid::from_raw(boot.user.uid), gid: Gid::from_raw(boot.user.gid) }
    }

    /// The same user, for the attributes of a FUSE mount's files.
    pub(crate) fn in_mounts(boot: &Boot) -> Self {
        let outer = |(uid, gid)| Self { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid) };
        boot.owner_in_mounts.map_or(Self::of(boot), outer)
    }

    pub(crate) fn give(self, file: impl AsFd) -> io::Result<()> {
        Ok(rustix::fs::fchown(file, Some(self.uid), Some(self.gid))?)
    }
}

enum Identity {
    /// The program stays root, and keeps the groups of the daemon's user.
    Unchanged,
    Switched(Owner, Vec<Gid>),
    /// The program is root, but a nested user namespace shows it other ids.
    Nested {
        uid_map: String,
        gid_map: String,
    },
}

/// Built before the fork, because a forked child must not allocate.
pub(super) struct Confinement {
    identity: Identity,
    filters: [BpfProgram; 3],
}

impl Confinement {
    pub(super) fn new(boot: &Boot) -> Result<Arc<Self>, seccompiler::BackendError> {
        let user = &boot.user;
        let identity = match (boot.user_is_mapped_to_root, user.uid, user.gid) {
            (true, 0, 0) => Identity::Unchanged,
            (true, uid, gid) => {
                Identity::Nested { uid_map: format!("{uid} 0 1"), gid_map: format!("{gid} 0 1") }
            }
            (false, ..) => Identity::Switched(
                Owner::of(boot),
                user.groups.iter().copied().map(Gid::from_raw).collect(),
            ),
        };
        Ok(Arc::new(Self { identity, filters: seccomp::filters()? }))
    }

    #[expect(unsafe_code)]
    pub(super) fn apply_to(self: Arc<Self>, command: &mut Command) {
        // SAFETY: `enter` only makes system calls, so it needs no lock that another thread held.
        unsafe { command.pre_exec(move || self.enter()) };
    }

    fn enter(&self) -> io::Result<()> {
        rustix::process::setsid()?;
        // When memory runs out, the kernel should kill the program, so that the proxy can still
        // return its secrets.
        write(c"/proc/self/oom_score_adj", "1000")?;
        if let Identity::Nested { uid_map, gid_map } = &self.identity {
            enter_nested_namespace(uid_map, gid_map)?;
        }
        limit_capabilities()?;
        if let Identity::Switched(Owner { uid, gid }, groups) = &self.identity {
            thread::set_thread_groups(groups)?;
            thread::set_thread_res_gid(*gid, *gid, *gid)?;
            thread::set_thread_res_uid(*uid, *uid, *uid)?;
        }
        // This also sets no-new-privileges.
        self.filters.iter().try_for_each(|filter| {
            seccompiler::apply_filter(filter).map_err(|_| io::Error::last_os_error())
        })
    }
}

/// Enters a nested user namespace. Mapping the outer root needs CAP_SETFCAP at the time of the
/// `unshare`.
///
/// The child holds a copy of the proxy's memory, so it must stay undumpable. The map files of an
/// undumpable process belong to the outer root. The child is that user, so it can write them.
#[expect(unsafe_code)]
fn enter_nested_namespace(uid_map: &str, gid_map: &str) -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsound, and this does not.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWUSER) }?;
    write(c"/proc/self/setgroups", "deny")?;
    write(c"/proc/self/gid_map", gid_map)?;
    write(c"/proc/self/uid_map", uid_map)
}

/// After `exec`, root has the bounding and inheritable sets, and another user the ambient set,
/// which cannot exceed the inheritable one.
fn limit_capabilities() -> io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !CAPABILITIES.contains(*capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // This kernel has no further capabilities.
            Err(Errno::INVAL) => break,
            result => result?,
        }
    }
    let mut sets = thread::capabilities(None)?;
    sets.inheritable = CapabilitySet::empty();
    Ok(thread::set_capabilities(None, sets)?)
}

fn write(path: &CStr, text: &str) -> io::Result<()> {
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, text.as_bytes())?;
    Ok(())
}
