//! The program of a tool that has a `url`. It runs in a container whose network is that one host,
//! and adds only TLS and headers, so the proxy treats a remote server as it does any stock one.

mod challenge;
mod relay;
mod sse;
mod streamable;
mod upstream;

use std::collections::BTreeMap;
use std::env;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub(crate) use self::challenge::challenge;
use self::upstream::Upstream;

/// The environment variable that holds [`Remote`] as JSON. It is not an argument, because a URL may
/// hold a key and any user of the host can read a command line.
pub(crate) const VARIABLE: &str = "PURSER_REMOTE";

/// Where the bridge serves Streamable HTTP on the container's loopback, above the proxy's ports.
pub(crate) const PORT: u16 = purser_wire::payload::pod::LINK_PORT + 1;

/// The prefix of the variables that each hold one certificate of `ca_file`, in hex. A whole bundle
/// could be too large for one variable.
pub(crate) const AUTHORITY: &str = "PURSER_AUTHORITY_";

#[derive(Serialize, Deserialize)]
pub(crate) struct Remote {
    pub(crate) url: String,
    /// `None` tries Streamable HTTP, and then HTTP+SSE.
    pub(crate) transport: Option<Transport>,
    pub(crate) headers: BTreeMap<String, String>,
    /// Where each secret goes in a request, by the secret's name.
    pub(crate) secrets: BTreeMap<String, SecretPlace>,
    /// A 401 means that the tool needs `purser login`.
    #[serde(default)]
    pub(crate) signs_in: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Transport {
    Streamable,
    /// The HTTP+SSE of MCP 2024-11-05.
    Sse,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum SecretPlace {
    Header {
        header: String,
        prefix: String,
    },
    /// The value replaces `pattern`, which is in the URL's path or query.
    Url {
        pattern: String,
    },
}

/// The environment variable in which the bridge finds a secret.
pub(crate) fn secret_variable(name: &str) -> String {
    format!("PURSER_SECRET_{name}")
}

pub(crate) async fn run() -> Result<()> {
    let remote: Remote = serde_json::from_str(&env::var(VARIABLE).context(VARIABLE)?)?;
    relay::serve(Upstream::new(&remote)?, remote.transport).await
}
