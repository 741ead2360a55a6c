//! The config entry that the daemon sends to the proxy, inside a run's `arguments`.
//!
//! A *native* program implements Purser's HTTP contract (`/register`, `/secrets` and so on). A
//! *stock* program is an unmodified MCP server or command, for which the proxy's *adapter*
//! implements that contract.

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
    pub name: String,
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
    /// The texts of files to write into the container, by their paths.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
    /// Replaces the image's `WORKDIR`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workdir: Option<ContainerPath>,
    /// The URI of a stock tool's only root. Without it, the roots are those of its clients.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<String>,
    /// The secrets that the entry may take. The adapter declares them all for a stock program.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, SecretSpec>,
    /// The tool templates that the adapter declares for a stock agent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dependencies: Vec<Value>,
    /// How long a native program may take to answer `/register`. After that the begin is refused,
    /// and the error holds the program's last output. `None` is no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_timeout_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Program {
    /// A stock tool: MCP on standard input and output.
    Stdio,
    /// A stock tool: MCP over Streamable HTTP on the container's loopback.
    Http {
        port: u16,
        /// The endpoint's path, starting with `/`.
        path: String,
    },
    /// A stock agent: run once for each message, which it reads on standard input.
    Command,
    /// A program that implements the HTTP contract itself.
    Native {
        /// The arguments that the proxy posts to `/register`.
        arguments: Value,
    },
}

/// Whether a secret rotates and, for a stock program, where the proxy puts its value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretSpec {
    pub mode: Mode,
    /// The environment variable that gets the value. A rotating secret never has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env: Option<String>,
    /// The file that gets the value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<ContainerPath>,
    /// The value is the copy of a login, with placeholders for its tokens. So its file may lie on a
    /// volume, and the program may replace it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_copy: bool,
}
