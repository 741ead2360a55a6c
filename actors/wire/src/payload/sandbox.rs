//! The one member that Purser adds to a run request: what the provider must enforce.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::ContainerPath;
use super::image::ImageSource;

/// How a container is confined. A member that is left out gets the provider's safe default, and an
/// unknown one refuses the run, since it might have been a restriction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    /// The agent's or tool's name, for the provider's log and the container's host name.
    pub name: Option<String>,
    /// How many cores' worth of CPU time the container may use.
    pub cpus: Option<f64>,
    /// How many processes and threads the container may have.
    pub pids: Option<u64>,
    /// The limits that the config sets explicitly. If one cannot be enforced, the run is refused. A
    /// default limit that cannot be enforced is reported in
    /// [`Status::Started`](super::run::Status::Started).
    pub required: Vec<Ceiling>,
    pub network: Network,
    /// Certificate authorities, as PEM, that the container's programs must trust. The provider adds
    /// the private ones of its own host.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub authorities: Vec<String>,
    /// Hosts, each with a port, to which the provider does not connect. It hands those connections
    /// to the client, on [`Channel::Broker`](crate::tags::Channel::Broker).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub brokered: Vec<String>,
    /// `NAME`, `UID`, or either with `:GROUP`, in place of the image's user.
    pub user: Option<String>,
    /// `user` is mapped to the container's root, without capabilities, so it owns root's files in
    /// volumes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub user_owns_roots_files: bool,
    /// The container gets no user or group ids of its own, so its root is the user that runs the
    /// provider.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shares_host_ids: bool,
    /// The home folder, in place of the image's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub home: Option<ContainerPath>,
    /// The named volume that keeps the home folder, on a runtime that can look into the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub home_volume: Option<String>,
    /// Variables that the program gets unless its image or its entry sets them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// Text to add to `/etc/gitconfig`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub git_config: Option<String>,
    /// Folders that are backed by memory, each starting as a copy of what was there.
    pub memory_folders: Vec<ContainerPath>,
    /// Folders in writable volumes that hold a rotating secret's file. The proxy keeps the secrets
    /// in memory and saves all other files to the volume. A runtime that cannot mount FUSE refuses
    /// the run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub split_folders: Vec<ContainerPath>,
    /// Files that must never be stored in a volume, even by way of a symbolic link. A runtime that
    /// can keep a single file in memory does that for each, and then ignores the file's folder in
    /// `memory_folders`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secret_files: Vec<ContainerPath>,
    /// The image's source, for `host`, `rootfs:` and packages, which cannot be found by digest.
    pub image: Option<ImageSource>,
    /// Storage that outlives the container.
    pub volumes: Vec<Volume>,
    /// The most bytes that each of these named volumes may hold. A `required` disk ceiling bounds
    /// each of the others.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub volume_sizes: BTreeMap<String, u64>,
}

impl Sandbox {
    /// The sources of its volumes and of its home folder.
    pub fn volume_sources(&self) -> impl Iterator<Item = VolumeSource> {
        let home = self.home_volume.clone().map(VolumeSource::Named);
        self.volumes.iter().map(|volume| volume.source.clone()).chain(home)
    }

    /// The `memory_folders` that a runtime still needs if it backs each of `secret_files` by memory.
    pub fn whole_memory_folders(&self) -> impl Iterator<Item = &ContainerPath> {
        let by_file: Vec<_> =
            self.secret_files.iter().filter_map(|it| Some(it.split()?.0)).collect();
        self.memory_folders.iter().filter(move |folder| !by_file.contains(folder))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ceiling {
    Memory,
    /// What the container writes outside its volumes.
    Disk,
    Cpus,
    Pids,
}

impl fmt::Display for Ceiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Cpus => "cpus",
            Self::Pids => "pids",
        })
    }
}

/// The most that a container may reach beyond its own loopback.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    /// Nothing.
    None,
    /// Public addresses.
    #[default]
    Public,
    /// These hosts: `NAME`, `*.NAME` or an address, each with an optional `:PORT`.
    Hosts(Vec<String>),
    /// Public addresses, and these hosts as well.
    PublicAnd(Vec<String>),
}

impl Network {
    pub fn has_public(&self) -> bool {
        matches!(self, Self::Public | Self::PublicAnd(_))
    }

    /// The listed hosts, each of which should parse as a [`Host`](super::egress::Host).
    pub fn hosts(&self) -> &[String] {
        match self {
            Self::None | Self::Public => &[],
            Self::Hosts(hosts) | Self::PublicAnd(hosts) => hosts,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub source: VolumeSource,
    pub path: ContainerPath,
    pub read_only: bool,
}

/// What to tell the user about a writable mount of one file.
pub fn single_file_advice(path: &ContainerPath) -> String {
    format!(
        "{path} is mounted by itself, so the program can rewrite it, but replacing or removing it \
         fails with EBUSY; to allow that, move the file to a folder of its own and mount that folder"
    )
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VolumeSource {
    /// A folder that the provider keeps for this client, created at its first use. The name matches
    /// `[A-Za-z0-9][A-Za-z0-9_.@-]*`. Only names that Purser generates contain an `@`.
    Named(String),
    /// A file or folder of the provider's host. Only an embedded provider opens one.
    Host(PathBuf),
}
