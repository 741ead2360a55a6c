//! What a runtime hands the proxy that it starts as PID 1.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use serde::{Deserialize, Serialize};

use super::ContainerPath;
use super::account::Account;

/// The descriptor on which the proxy inherits its link.
pub const LINK_FD: RawFd = 3;

/// The socket on which a proxy with [`Boot::has_mounts`] asks the runtime to make FUSE mounts.
///
/// Each request is one packet that holds a [`Mount`](super::fuse::Mount) as JSON. Each answer holds
/// a [`Mounted`] as JSON.
pub const MOUNTER_FD: RawFd = 4;

/// Raw sockets for IPv4 and IPv6. Each receives the TCP resets with which the container's loopback
/// refuses a connection, and nothing else.
pub const RESET_FDS: [RawFd; 2] = [5, 6];

/// Where the TCP header starts in a packet of each of [`RESET_FDS`].
pub const TCP_OFFSETS: [usize; 2] = [20, 0];

/// The runtime's answer on [`MOUNTER_FD`], or why the mount failed.
///
/// The number is the thread id that the proxy's main thread has in the mount's FUSE requests. The
/// packet also carries the FUSE device's descriptor and, for one of [`Boot::split_folders`], that
/// of an empty tmpfs.
pub type Mounted = Result<u32, String>;

/// The environment variable that holds [`Boot`] as JSON.
pub const BOOT_VARIABLE: &str = "PURSER_BOOT";

/// The image's settings for running its program, and what the runtime has set up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Boot {
    /// The image's `ENTRYPOINT`.
    pub entrypoint: Vec<String>,
    /// The image's `CMD`.
    pub cmd: Vec<String>,
    /// The image's environment as `NAME=value`, with `PATH` and `HOME` filled in.
    pub env: Vec<String>,
    /// The image's `WORKDIR`.
    pub workdir: Option<String>,
    pub user: User,
    /// The program runs as the proxy's own user. If `user` is not root, a nested user namespace
    /// makes the program see itself as `user`.
    pub user_is_mapped_to_root: bool,
    /// The container is to get FUSE mounts, so the proxy inherits [`MOUNTER_FD`].
    pub has_mounts: bool,
    /// The program's uid and gid in FUSE requests. With a root daemon, these are the ids that the
    /// program has outside its container.
    pub owner_in_mounts: Option<(u32, u32)>,
    /// How many of [`RESET_FDS`] the proxy inherits.
    pub reset_sockets: usize,
    /// The folders of rotating secrets that lie in writable volumes. The proxy mounts over each.
    pub split_folders: Vec<ContainerPath>,
    /// Text for the proxy to add to files in `/etc`, by file name.
    pub appended: BTreeMap<String, String>,
}

impl Boot {
    /// Sets the program's user, and `HOME` unless the image sets it.
    pub fn run_as(mut self, account: Account) -> Self {
        self.appended.extend(account.missing);
        Self { user: account.user, ..self }.with_default("HOME", &account.home)
    }

    /// Adds a variable, unless the image sets it.
    pub fn with_default(mut self, name: &str, value: &str) -> Self {
        if self.variable(name).is_none() {
            self.env.push(format!("{name}={value}"));
        }
        self
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
}
