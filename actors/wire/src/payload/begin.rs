//! The begin scope, between a provider and a proxy.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::trust::Trust;
use super::{Kind, tagged, untag};

#[derive(Debug, Serialize, Deserialize)]
pub struct BeginRequest {
    /// The program's arguments, in whatever form the image defines.
    pub arguments: Box<RawValue>,
    /// The id of the template that the container is made from.
    pub template: String,
    /// Extension: extra certificate authorities to trust. Absent if the container needs none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trust: Option<Trust>,
}

/// What the program declared. Both members stay raw, because the provider relays them verbatim.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Begun {
    /// An agent's tool templates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dependencies: Option<Box<RawValue>>,
    /// A [`Declaration`](super::secret::Declaration).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrets: Option<Box<RawValue>>,
}

/// An item of a begin's main stream, with its body unread.
#[derive(Clone, PartialEq, Eq)]
pub enum BeginResponse {
    /// [`Begun`]: once, first.
    Begun(Bytes),
    /// `E`: a refusal or a failed collect. The finish follows.
    Error(Bytes),
    /// An agent's output. For a tool, which has none, this encodes as an empty payload.
    Chunk(Bytes),
    /// The container was idle and now has work.
    Active,
    /// `V`: all work is answered. The body holds the current values of the rotating secrets.
    Inactive(Bytes),
}

impl BeginResponse {
    /// The payload on the begin scope of this kind of container.
    pub fn encode(&self, kind: Kind) -> Bytes {
        match (self, kind) {
            (Self::Begun(body), _) => tagged(0, body),
            (Self::Error(body), _) => tagged(1, body),
            (Self::Chunk(body), Kind::Agent) => tagged(2, body),
            (Self::Chunk(_), Kind::Tool) => Bytes::new(),
            (Self::Active, Kind::Agent) => tagged(3, &[]),
            (Self::Active, Kind::Tool) => tagged(2, &[]),
            (Self::Inactive(body), Kind::Agent) => tagged(4, body),
            (Self::Inactive(body), Kind::Tool) => tagged(3, body),
        }
    }

    /// Reads a payload. `None` if its tag is not defined for this kind of container.
    pub fn decode(kind: Kind, payload: &Bytes) -> Option<Self> {
        let (tag, body) = untag(payload)?;
        match (tag, kind) {
            (0, _) => Some(Self::Begun(body)),
            (1, _) => Some(Self::Error(body)),
            (2, Kind::Agent) => Some(Self::Chunk(body)),
            (3, Kind::Agent) | (2, Kind::Tool) => Some(Self::Active),
            (4, Kind::Agent) | (3, Kind::Tool) => Some(Self::Inactive(body)),
            _ => None,
        }
    }
}

/// The `[0]` answer of the info channel: an image's `/DIVERGE.md`. The answer is `[1]` if the image
/// has no such file, and `[2]E` on an error.
#[derive(Debug, Serialize, Deserialize)]
pub struct Description {
    /// The JSON Schema of `arguments`.
    pub schema: Box<RawValue>,
    /// The markdown after the front matter, untouched.
    pub body: String,
}
