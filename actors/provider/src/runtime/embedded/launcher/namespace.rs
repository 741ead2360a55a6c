//! Makes a user namespace without entering it.
//!
//! A namespace can be created only with a process in it, and only a process outside it can give it
//! more than one id.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::process::{Pid, Uid};
use rustix::thread::{
    CapabilitySets, LinkNameSpaceType, capabilities, move_into_link_name_space, set_capabilities,
    set_thread_res_uid,
};

use super::sys::Sleeper;

/// A line of `uid_map` or `gid_map`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) inner: u32,
    pub(super) outer: u32,
    pub(super) count: u32,
}

/// A user namespace that has no ids yet.
pub(super) struct Unmapped(Sleeper);

impl Unmapped {
    pub(super) fn new() -> io::Result<Self> {
        Sleeper::in_new_user_namespace().map(Self)
    }

    /// The kernel counts a namespace's inotify instances, processes and the like against its owner
    /// too. So each container's namespace needs an owner of its own. Only root may call this.
    pub(super) fn owned_by(owner: Uid) -> io::Result<Self> {
        set_thread_res_uid(None, owner, None)?;
        // Some hosts let only a process with CAP_SYS_ADMIN make one.
        let made = regain_capabilities().and_then(|()| Self::new());
        set_thread_res_uid(None, Uid::ROOT, None)?;
        made
    }

    pub(super) fn pid(&self) -> Pid {
        self.0.pid()
    }

    /// Writes the id maps, which needs CAP_SETUID and CAP_SETGID.
    pub(super) fn map(self, users: &[Extent], groups: &[Extent]) -> io::Result<OwnedFd> {
        let line = |it: &Extent| format!("{} {} {}\n", it.inner, it.outer, it.count);
        for (file, extents) in [("uid_map", users), ("gid_map", groups)] {
            fs::write(self.path(file), extents.iter().map(line).collect::<String>())?;
        }
        self.open()
    }

    pub(super) fn open(self) -> io::Result<OwnedFd> {
        Ok(File::open(self.path("ns/user"))?.into())
    }

    fn path(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.pid().as_raw_nonzero())
    }
}

/// The process must have one thread. It gets every capability in the namespace, and none outside.
pub(super) fn enter(namespace: impl AsFd) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?)
}

/// The kernel turns capabilities off when a thread's user stops being root.
pub(super) fn regain_capabilities() -> io::Result<()> {
    let sets = capabilities(None)?;
    Ok(set_capabilities(None, CapabilitySets { effective: sets.permitted, ..sets })?)
}
