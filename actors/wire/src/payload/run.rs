//! The run scope, between a daemon and a provider.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::image::Image;
use super::sandbox::{Ceiling, Sandbox};
use super::{ContainerPath, Kind, tagged, untag};

/// The request of `containers::agents::run` and `containers::tools::run`.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunRequest {
    pub image: Image,
    /// The template's id, passed on unread.
    pub template: String,
    /// The limit on RAM, in bytes.
    pub memory: u64,
    /// The limit on what the container writes outside its volumes, in bytes.
    pub disk: u64,
    /// The program's arguments, passed on unread.
    pub arguments: Box<RawValue>,
    /// The protocol's own volumes. Purser does not implement them, and refuses a run that has any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volume_mounts: Vec<VolumeMount>,
    /// Single files that the client serves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fuse_file_mounts: Vec<FuseMount>,
    /// Folders that the client serves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fuse_directory_mounts: Vec<FuseMount>,
    /// Extension: what the provider must enforce.
    #[serde(default)]
    pub sandbox: Sandbox,
}

/// A mount of one of the protocol's own volumes. Only its name is read, for the error message.
#[derive(Debug, Serialize, Deserialize)]
pub struct VolumeMount {
    pub volume_name: String,
}

/// A path whose contents the client serves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FuseMount {
    /// The mount point. It is validated after decoding, so that a bad path is reported as an error
    /// on the run.
    pub container_path: Vec<String>,
    /// The client's name for the mount, quoted in each ask.
    pub id: String,
}

impl FuseMount {
    /// The mount point, if every component is a plain name.
    pub fn path(&self) -> Result<ContainerPath, super::InvalidPath> {
        self.container_path.clone().try_into()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Running {
    pub id: String,
}

/// The request of the registration channel. Its answer is `[0]V` or `[1]E`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Registration {
    pub id: String,
    /// An agent's tool templates, as the proxy sent them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dependencies: Option<Box<RawValue>>,
    /// The [`Declaration`](super::secret::Declaration), as the proxy sent it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrets: Option<Box<RawValue>>,
}

/// An item of a run's main stream, with its body unread.
#[derive(Clone, PartialEq, Eq)]
pub enum RunResponse {
    /// [`Running`]: once, first.
    Running(Bytes),
    /// `E`: a failure before the id, or a failed collect after it. The finish follows.
    Error(Bytes),
    /// An agent's output. For a tool, which has none, this encodes as an empty payload.
    Chunk(Bytes),
    /// The container was idle and now has work.
    Active,
    /// `V`: all work is answered. The body holds the current values of the rotating secrets.
    Inactive(Bytes),
}

impl RunResponse {
    /// The payload on the run scope of this kind of container.
    pub fn encode(&self, kind: Kind) -> Bytes {
        match (self, kind) {
            (Self::Running(body), _) => tagged(0, body),
            (Self::Error(body), _) => tagged(6, body),
            (Self::Chunk(body), Kind::Agent) => tagged(7, body),
            (Self::Chunk(_), Kind::Tool) => Bytes::new(),
            (Self::Active, Kind::Agent) => tagged(8, &[]),
            (Self::Active, Kind::Tool) => tagged(7, &[]),
            (Self::Inactive(body), Kind::Agent) => tagged(9, body),
            (Self::Inactive(body), Kind::Tool) => tagged(8, body),
        }
    }

    /// Reads a payload. Tags 1 to 5, the protocol's five volume errors, become [`Self::Error`].
    pub fn decode(kind: Kind, payload: &Bytes) -> Option<Self> {
        let (tag, body) = untag(payload)?;
        match (tag, kind) {
            (0, _) => Some(Self::Running(body)),
            (1..=6, _) => Some(Self::Error(body)),
            (7, Kind::Agent) => Some(Self::Chunk(body)),
            (8, Kind::Agent) | (7, Kind::Tool) => Some(Self::Active),
            (9, Kind::Agent) | (8, Kind::Tool) => Some(Self::Inactive(body)),
            _ => None,
        }
    }
}

/// A report on the status channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// The container exists.
    Started {
        /// The id that the run has, or will have if it registers.
        run: String,
        /// The id of its PID 1 on the provider's host, where it has one.
        pid: Option<u32>,
        /// Default limits that this host cannot enforce.
        unenforced: Vec<Ceiling>,
        /// The provider sends [`Self::Used`]. A provider that runs Purser 0.1.0 does not.
        #[serde(default)]
        reports_hosts: bool,
    },
    /// The container's first connection to this host, which is written as in a `network` list. A
    /// name has no port if only its SRV or TXT records were read. A secret in it is masked.
    Used(String),
    /// A lookup or a connection failed.
    Warning {
        /// A line for the log.
        text: String,
        /// The host, if `network` does not allow it.
        refused: Option<String>,
    },
    /// The container has filled a volume past this bound. The provider kills the container, unless
    /// the client stops it first.
    Overfull(Bound),
    /// Every process of the container is gone. The scope's finish follows.
    Ended(Exit),
}

/// How a container ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Status(i32),
    /// The program or the proxy was killed by this signal.
    Signal(i32),
    /// The kernel killed the container at its memory limit.
    OutOfMemory,
    /// The container was stopped because a volume that it writes grew past this bound.
    Overfull(Bound),
    /// The cluster evicted the pod: its node was drained or short of resources, or the pod exceeded
    /// its disk limit.
    Evicted,
    Deleted,
}

impl Exit {
    /// Advice for the user, if the container ended at a ceiling or a bound.
    pub fn remedy(self) -> Option<&'static str> {
        match self {
            Self::OutOfMemory => Some("raise its `memory`"),
            Self::Overfull(bound) => Some(bound.remedy()),
            _ => None,
        }
    }
}

/// What limits a volume's growth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    Disk,
    Size,
    Reserve,
}

impl Bound {
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Disk => "see `purser df`, and raise `disk`",
            Self::Size => "see `purser df`, and raise `size` under `[volumes]`",
            Self::Reserve => "see `purser df`, and make room on the disk of `state_dir`",
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disk => "the entry's `disk`",
            Self::Size => "the volume's `size`",
            Self::Reserve => "the vault's reserve",
        })
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
            Self::OutOfMemory => f.write_str("ran out of memory"),
            Self::Overfull(bound) => write!(f, "was stopped for filling a volume past {bound}"),
            Self::Evicted => f.write_str("was evicted"),
            Self::Deleted => f.write_str("had its pod deleted"),
        }
    }
}
