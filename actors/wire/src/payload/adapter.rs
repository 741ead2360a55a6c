//! The reserved member of `arguments`, through which a config entry reaches the proxy.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ContainerPath;
use super::secret::Mode;

/// The member of `arguments` that holds an [`Entry`].
pub const RESERVED_MEMBER: &str = "purser";

/// How to run the program of a config entry. Without one, the proxy runs the image's own command as
/// a native program and hands it `arguments` as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// The entry's name in the config.
    pub name: String,
    /// What the program speaks.
    pub program: Program,
    /// Replaces the image's `ENTRYPOINT` and `CMD`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// Replaces the image's `CMD`, or follows `command`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// Added to the image's environment.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// Replaces the image's `WORKDIR`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workdir: Option<ContainerPath>,
    /// The secrets that the entry may take. The adapter declares them all for a stock program.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, SecretSlot>,
    /// The tool templates that the adapter declares for a stock agent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dependencies: Vec<Value>,
    /// How long a native program may take to answer `/register`, before the begin is refused with
    /// its last output. Without it there is no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_timeout_ms: Option<u64>,
}

/// What a program speaks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Program {
    /// A stock tool: MCP on standard input and output.
    Stdio,
    /// A stock tool: MCP over Streamable HTTP on the container's loopback.
    Http {
        /// Where it listens.
        port: u16,
        /// The endpoint's path, starting with `/`.
        path: String,
    },
    /// A stock agent: run once for each message, which it reads on standard input.
    Command,
    /// It answers the program's HTTP contract itself.
    Native {
        /// What `/register` hands it.
        arguments: Value,
    },
}

/// How one secret is taken and, for a stock program, where it goes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretSlot {
    /// Fixed or rotating.
    pub mode: Mode,
    /// The environment variable that gets the value. Never for a rotating one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env: Option<String>,
    /// The file that gets the value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<ContainerPath>,
}
