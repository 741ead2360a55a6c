//! What requests and responses carry after their tag.
//!
//! In these docs, `[0]` is a tag byte, `J` is a JSON value, `E` is a [`Failure`] and `V` is a set
//! of secrets' [`Values`](secret::Values). So `[1]E` is the byte 1 followed by an error. A *bare
//! finish* ends a channel with no answer, and means that the request was refused or not understood.

pub mod account;
pub mod adapter;
pub mod agent;
pub mod begin;
pub mod boot;
pub mod bounded;
pub mod broker;
pub mod egress;
mod error;
pub mod exec;
pub mod fields;
pub mod fuse;
pub mod image;
pub mod inventory;
pub mod mcp;
pub mod outcome;
pub mod output;
pub mod package;
mod path;
pub mod pod;
pub mod provider;
pub mod redirect;
pub mod run;
pub mod sandbox;
pub mod secret;
pub mod trust;

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::error::Failure;
pub use self::path::{ContainerPath, InvalidPath};

/// What a container runs. Most tags depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Agent,
    /// A tool serves MCP.
    Tool,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Agent => "agent",
            Self::Tool => "tool",
        })
    }
}

/// `[tag]body`.
pub fn tagged(tag: u8, body: &[u8]) -> Bytes {
    [&[tag], body].concat().into()
}

/// The tag and the body of a payload that is not empty.
pub fn untag(payload: &Bytes) -> Option<(u8, Bytes)> {
    payload.first().map(|tag| (*tag, payload.slice(1..)))
}

pub fn json(value: &impl Serialize) -> Bytes {
    json_after(Vec::with_capacity(128), value)
}

/// `[tag]J`.
pub fn tagged_json(tag: u8, value: &impl Serialize) -> Bytes {
    let mut payload = Vec::with_capacity(128);
    payload.push(tag);
    json_after(payload, value)
}

fn json_after(mut start: Vec<u8>, value: &impl Serialize) -> Bytes {
    // Serializing to memory fails only for maps whose keys are not strings, and no payload has one.
    serde_json::to_writer(&mut start, value).expect("payload types serialize");
    start.into()
}
