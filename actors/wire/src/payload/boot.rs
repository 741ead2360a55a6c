//! What a runtime hands the proxy that it starts as PID 1.

use std::os::fd::RawFd;

use serde::{Deserialize, Serialize};

use super::ContainerPath;
use super::account::Account;

/// The descriptor on which the proxy inherits its link.
pub const LINK_FD: RawFd = 3;

/// The descriptor on which a proxy with [`Boot::has_mounts`] has its mounts made.
///
/// Each packet that it sends is a [`Mount`](super::fuse::Mount) as JSON, and is answered with a
/// [`Mounted`] as JSON.
pub const MOUNTER_FD: RawFd = 4;

/// The id that the proxy's own thread has in the mount's requests, in a packet that carries the
/// FUSE device, and after it an empty tmpfs for one of [`Boot::split_folders`]. Or why there is no
/// mount.
pub type Mounted = Result<u32, String>;

/// The environment variable that holds [`Boot`] as JSON.
pub const BOOT_VARIABLE: &str = "PURSER_BOOT";

/// How the image says that its program is run.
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
    /// Whom the program runs as.
    pub user: User,
    /// The container's user namespace maps only root. Another user then needs a nested one.
    pub only_root_is_mapped: bool,
    /// The container is to get FUSE mounts, so the proxy inherits [`MOUNTER_FD`].
    pub has_mounts: bool,
    /// The folders of rotating secrets that lie in writable volumes. The proxy mounts over each.
    pub split_folders: Vec<ContainerPath>,
}

impl Boot {
    /// Has the program run as `account`.
    pub fn run_as(self, account: Account) -> Self {
        Self { user: account.user, ..self }.with_default("HOME", &account.home)
    }

    /// Adds a variable, unless the image sets it.
    pub fn with_default(mut self, name: &str, value: &str) -> Self {
        let start = format!("{name}=");
        if !self.env.iter().any(|entry| entry.starts_with(&start)) {
            self.env.push(start + value);
        }
        self
    }
}

/// A user of the container, by numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct User {
    /// The user id.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
}
