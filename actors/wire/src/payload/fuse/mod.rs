//! Live files: the scopes that serve and mount them, and the *asks*, or file requests, sent on them.
//!
//! ```text
//! tool's proxy ──mount──► provider ──run──► daemon ──fuse_serve──► provider ──serve──► agent's proxy
//! ```
//!
//! On a mount or serve scope, a channel's tag is the ask's tag. On a run scope the channel is
//! [`Channel::Fuse`](crate::tags::Channel::Fuse) of that tag, and its body starts with the mount's
//! id.

pub mod ask;
pub mod op;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::ContainerPath;

/// The channel that ends a serve scope. The scope's finish answers it.
pub const STOP: u8 = 9;

/// Extension: the channel that carries an [`op::Op`].
pub const EXTENDED: u8 = 133;

/// The most content that one ask reads or writes.
pub const MAX_DATA: usize = 2 << 20;

/// The largest ask or answer that is relayed: its content, and room for two paths.
pub const MAX_ASK: usize = MAX_DATA + (132 << 10);

/// The most mounts that one container may have.
pub const MAX_MOUNTS: usize = 16;

/// Whether a channel with this tag, on a mount or serve scope, is an ask.
pub fn is_ask(tag: u8) -> bool {
    tag < STOP || tag == EXTENDED
}

/// The type of a mount or of a folder's entry. The nine asks know only these two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    File,
    #[default]
    Directory,
}

/// The request of a proxy's `fuse::mount`. Its answer is `[0]`, or `[1]` and UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub path: ContainerPath,
    pub kind: FileKind,
}

/// The request of a proxy's `filesystem::fuse_serve`. Its answer is `[0]` or `[1]E`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Serve {
    pub path: ContainerPath,
    /// Extension: restricts the scope to the file of this name in the folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<String>,
}

/// The request of `containers::fuse_serve`. Its answer is `[0]` or `[1]E`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ServeRun {
    pub id: String,
    #[serde(flatten)]
    pub serve: Serve,
}

/// Encodes an ask for a run scope: `[tag][id_len u16][mount id][ask]`.
pub fn on_run(tag: u8, mount: &str, ask: &[u8]) -> Option<Bytes> {
    let mut request = Vec::with_capacity(3 + mount.len() + ask.len());
    request.put_u8(tag);
    put_text(&mut request, mount)?;
    request.put_slice(ask);
    Some(request.into())
}

/// Splits what follows the tag on a run scope into the mount's id and the ask.
pub fn off_run(mut body: Bytes) -> Option<(String, Bytes)> {
    Some((take_text(&mut body)?, body))
}

fn put_text(out: &mut Vec<u8>, text: &str) -> Option<()> {
    out.put_u16(text.len().try_into().ok()?);
    out.put_slice(text.as_bytes());
    Some(())
}

fn take_text(body: &mut Bytes) -> Option<String> {
    let length = body.try_get_u16().ok()?.into();
    (length <= body.len()).then(|| text(body.split_to(length)))?
}

fn text(bytes: Bytes) -> Option<String> {
    String::from_utf8(bytes.into()).ok()
}

/// A time, measured from the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time {
    /// Whole seconds.
    pub secs: i64,
    /// Nanoseconds after them.
    pub nanos: u32,
}
