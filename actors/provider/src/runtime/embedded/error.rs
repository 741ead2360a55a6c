//! Why a container did not start.

use std::path::PathBuf;
use std::{fmt, io};

use purser_wire::payload::account::UnknownAccount;
use purser_wire::payload::sandbox::Ceiling;
use purser_wire::payload::{ContainerPath, Failure};

/// Why the embedded runtime, or one of its containers, did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    #[error(
        "cannot make a user namespace: {0}; allow them for ordinary users (the sysctls \
         user.max_user_namespaces and kernel.unprivileged_userns_clone, or on Ubuntu the AppArmor \
         profile that `purser doctor` prints), or run Purser as root"
    )]
    NoUserNamespace(io::Error),
    #[error(
        "{path:?} is on a file system that cannot be id-mapped ({cause}), so the container's users \
         could not use its files; move it to one such as ext4, XFS or Btrfs, or set \
         `user_namespace = false`, which makes the container's root the host's root"
    )]
    Unmappable { path: PathBuf, cause: io::Error },
    #[error(
        "the container's user namespace lacks the user {0}; set `user` to that, or set \
         `user_namespace = false`"
    )]
    UnmappedUser(String),
    #[error(
        "the `{0}` ceiling cannot be enforced, since Purser has no cgroup of its own with that \
         controller; run it in a systemd unit with `Delegate=yes`, or under `systemd-run --user \
         --scope -p Delegate=yes`, or remove `{0}` from the config"
    )]
    Unenforceable(Ceiling),
    #[error("cannot set the `{ceiling}` ceiling: {cause}; it may be too low to start with")]
    Ceiling { ceiling: Ceiling, cause: io::Error },
    #[error(transparent)]
    UnknownAccount(#[from] UnknownAccount),
    #[error("the layers of {0} are not on this host")]
    NotPulled(String),
    #[error("{0:?} is no volume name; use letters, digits, `_`, `.` and `-`")]
    VolumeName(String),
    #[error("{0:?} does not exist on the host; create it, or correct the path")]
    MissingSource(PathBuf),
    #[error("{path:?} is or lies in {hidden:?}, which no container may see; mount another folder")]
    HiddenSource { path: PathBuf, hidden: PathBuf },
    #[error("{0:?} would expose the host's /proc or /sys; mount only the folders that are needed")]
    KernelSource(PathBuf),
    #[error(
        "{path:?} leads through the symbolic link {link:?}, in a folder that a container could \
         write to; check where it leads, and name that path instead"
    )]
    UntrustedLink { path: PathBuf, link: PathBuf },
    #[error(
        "{path:?} holds {file:?}, which could not be kept hidden once it is replaced; move that \
         file elsewhere, or mount a folder that does not hold it"
    )]
    HoldsHiddenFile { path: PathBuf, file: PathBuf },
    #[error(
        "{0:?} holds Purser's own files, and has too many other entries to protect them; move \
         the config elsewhere, or mount a folder that does not hold it"
    )]
    TooManyToGuard(PathBuf),
    #[error("nothing can be mounted at {path}, which leads to {found:?}; choose another path")]
    ReservedTarget { path: ContainerPath, found: PathBuf },
    #[error(
        "{0} is the root of a volume, so it cannot be backed by memory; put the secret's file in \
         a folder below it"
    )]
    MemoryOverVolume(ContainerPath),
    #[error(
        "a secret goes to {0}, where a volume has a link or something else that is no regular \
         file; remove that, or name another `file`"
    )]
    IrregularSecretFile(ContainerPath),
    #[error(
        "the mount at {0} is covered by another, through a symbolic link of the image; name the \
         paths that the links lead to"
    )]
    Covered(ContainerPath),
    #[error(
        "cannot open /dev/fuse, which mounts need: {0}; load the `fuse` module and let this user \
         read and write the device, or run Purser as root, or use a volume"
    )]
    NoFuse(io::Error),
    #[error(
        "{folder} is in a volume and holds a rotating secret, which needs /dev/fuse: {cause}; load \
         the `fuse` module and let this user read and write the device, or move the secret's \
         `file` out of the volume"
    )]
    NoFuseForSecret { folder: ContainerPath, cause: io::Error },
    #[error(
        "{folder} is in a volume and holds a rotating secret, so it cannot contain or lie in \
         {other}, which is a live mount or another secret's folder; move one of them"
    )]
    NestedWithSecret { folder: ContainerPath, other: ContainerPath },
    #[error("it was stopped twice for filling a volume, and {0}")]
    Overfull(String),
    #[error("the image's command and environment take more than 128 KiB; shorten them")]
    BootTooLarge,
    #[error("cannot create the container: {0}")]
    Container(String),
    #[error("the container's launcher died: {0}")]
    LauncherDied(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Overfull(_) => Self::new("runtime", error).with("overfull", true),
            _ => Self::new("runtime", error),
        }
    }
}

/// Names the step that an operating system error belongs to.
pub(super) trait Doing<T> {
    /// `action` completes "cannot …".
    fn doing(self, action: impl fmt::Display) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: impl fmt::Display) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { action: action.to_string(), cause: cause.into() })
    }
}
