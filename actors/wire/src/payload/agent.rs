//! Messages to an agent, and the chunks that it answers with.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Failure, tagged, tagged_json, untag};

/// The member of a first block's `_meta` that asks for a new conversation.
const NEW_CONVERSATION: &str = "purser/new";

/// The request of the enqueue channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// The sender's name for the message. It need not be unique.
    pub key: String,
    /// MCP content blocks; at least one.
    pub content: Vec<Value>,
}

impl Message {
    pub fn text(key: String, text: &str) -> Self {
        Self { key, content: vec![serde_json::json!({ "type": "text", "text": text })] }
    }

    /// If `is_new`, marks the message as the start of a new conversation.
    pub fn starting_anew(mut self, is_new: bool) -> Self {
        if let Some(block) = self.content.first_mut().filter(|_| is_new) {
            block["_meta"][NEW_CONVERSATION] = true.into();
        }
        self
    }

    pub fn starts_anew(&self) -> bool {
        self.content.first().is_some_and(|block| block["_meta"][NEW_CONVERSATION] == true)
    }
}

/// The answer of the enqueue channel.
#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    /// The program has the message.
    Delivered,
    /// The message was dequeued before the program got it.
    Dequeued,
    /// The program refused the message.
    Failed(Failure),
}

impl Fate {
    pub fn encode(&self) -> Bytes {
        match self {
            Self::Delivered => tagged(0, &[]),
            Self::Dequeued => tagged(1, &[]),
            Self::Failed(failure) => tagged_json(2, failure),
        }
    }

    pub fn decode(answer: &Bytes) -> Option<Self> {
        match untag(answer)? {
            (0, _) => Some(Self::Delivered),
            (1, _) => Some(Self::Dequeued),
            (2, body) => Some(Self::Failed(Failure::decode(&body))),
            _ => None,
        }
    }
}

/// The request of the dequeue channel. The answer is `[0]` if a message was withdrawn, `[1]` if
/// none was waiting, or `[2]E`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dequeue {
    /// Every waiting message under this key is withdrawn.
    pub key: String,
}

/// The chunks that Purser itself writes or acts on. All others are relayed as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Chunk {
    /// A text block of a message that the loop took.
    UserTextContent { key: String, text: String },
    /// A fragment of the reply, to be appended.
    AssistantTextContent {
        /// The fragment.
        text: String,
    },
    /// A report about the loop itself, such as an error.
    Notification {
        /// Whether the loop failed.
        is_fatal: bool,
        /// Any JSON.
        message: Failure,
    },
    /// Any other type.
    #[serde(other)]
    Other,
}
