//! A command that the operator runs in a container, beside its program.

use std::path::PathBuf;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Failure, json, tagged, tagged_json, untag};

/// Identifies the channels that belong to one exec. The daemon chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExecId(pub u64);

/// The request of [`Channel::Exec`](crate::tags::Channel::Exec).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exec {
    pub id: ExecId,
    pub command: Command,
    /// Without a terminal, the command gets pipes.
    pub terminal: Option<Terminal>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Command {
    /// A program and its arguments. An empty list runs a shell.
    Words(Vec<String>),
    /// The container's end of `purser cp`. The proxy's binary runs it, so the image needs no `tar`.
    Copy(CopyEnd),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CopyEnd {
    /// Writes `path` as a tar archive. With `follow`, a link at `path` stands for its target.
    Pack { path: PathBuf, follow: bool },
    /// Unpacks an archive at `path`. `source` is the path that was packed, unless the user gave the
    /// archive.
    Unpack { path: PathBuf, source: Option<PathBuf> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terminal {
    pub size: Size,
    /// The value of `TERM`.
    pub name: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

/// An answer of the exec channel.
pub enum Output {
    /// Standard output, or all that is written to the terminal.
    Out(Bytes),
    /// The command did not start.
    Failed(Failure),
    Err(Bytes),
    /// The status that a shell would report.
    Exited(u8),
}

impl Output {
    pub fn encode(&self) -> Bytes {
        match self {
            Self::Out(bytes) => tagged(0, bytes),
            Self::Failed(failure) => tagged_json(1, failure),
            Self::Err(bytes) => tagged(2, bytes),
            Self::Exited(status) => tagged(3, &[*status]),
        }
    }

    pub fn decode(answer: &Bytes) -> Option<Self> {
        Some(match untag(answer)? {
            (0, bytes) => Self::Out(bytes),
            (1, failure) => Self::Failed(Failure::decode(&failure)),
            (2, bytes) => Self::Err(bytes),
            (3, status) => Self::Exited(*status.first()?),
            _ => return None,
        })
    }
}

/// The request of [`Channel::ExecInput`](crate::tags::Channel::ExecInput), after the exec's id.
pub enum Input {
    Bytes(Bytes),
    End,
    Resize(Size),
}

impl Input {
    pub fn encode(&self, id: ExecId) -> Bytes {
        let (tag, body) = match self {
            Self::Bytes(bytes) => (0, bytes.clone()),
            Self::End => (1, Bytes::new()),
            Self::Resize(size) => (2, json(size)),
        };
        [&id.0.to_be_bytes()[..], &[tag], &body].concat().into()
    }

    pub fn decode(request: &Bytes) -> Option<(ExecId, Self)> {
        let (id, input) = request.split_first_chunk()?;
        let input = match untag(&request.slice_ref(input))? {
            (0, bytes) => Self::Bytes(bytes),
            (1, _) => Self::End,
            (2, size) => Self::Resize(serde_json::from_slice(&size).ok()?),
            _ => return None,
        };
        Some((ExecId(u64::from_be_bytes(*id)), input))
    }
}
