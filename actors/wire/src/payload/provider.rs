//! The answers of `info` and `capacity`. Neither starts with a tag byte.

use serde::{Deserialize, Serialize};

/// The revision of the provider protocol that Purser follows.
pub const PROTOCOL_VERSION: &str = "2.3.0";

/// Where a provider listens unless it is told otherwise.
pub const DEFAULT_PORT: u16 = 14979;

/// The answer of `info`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Info {
    /// The protocol's revision.
    pub version: String,
    /// What the provider can do. This does not change while it runs.
    #[serde(default)]
    pub capabilities: Capabilities,
}

/// The capabilities that Purser reads. Others are ignored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    /// Extension: the provider enforces the run request's `sandbox` member.
    pub sandbox: bool,
}

/// The answer of `capacity`, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// Free space for the protocol's own volumes.
    pub volumes_disk: u64,
    /// Free space in the protocol's image store.
    pub images_disk: u64,
    /// RAM, less what running containers reserved.
    pub container_memory: u64,
    /// Disk, less what running containers reserved.
    pub container_disk: u64,
}
