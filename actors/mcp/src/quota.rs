//! Charges a client's requests and answers to its shares of the process's memory budget.

use bytes::Bytes;
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::{Charge, Share};

/// The memory that the clients of one [`Server`](crate::Server) may use. The default has no limit.
///
/// It has two shares, so that a request never takes the room that its own answer needs.
#[derive(Clone, Default)]
pub struct Quota {
    /// For requests, from their first byte until they are answered.
    pub requests: Share,
    /// For answers, notifications and questions, until the client has read them.
    pub answers: Share,
}

impl Quota {
    /// Waits briefly for room for a request.
    pub(crate) async fn admit_request(&self, size: usize) -> Result<Charge, McpError> {
        self.requests.reserve(size).await.map_err(|why| {
            McpError::internal(format_args!(
                "the request was not run, because {why}; send it again when others have ended"
            ))
        })
    }

    /// Waits briefly for room for an answer. Without room, the answer is replaced by an error.
    pub(crate) async fn admit_answer(&self, answer: Answer) -> ChargedAnswer {
        let size = match &answer {
            Ok(result) => result.len(),
            Err(McpError { message, data, .. }) => {
                message.len() + data.as_ref().map_or(0, |data| data.to_string().len())
            }
        };
        match self.answers.reserve(size).await {
            Ok(charge) => ChargedAnswer { answer, charge },
            Err(why) => ChargedAnswer::from(McpError::internal(format_args!(
                "the request ran, but its answer was dropped, because {why}; read the earlier answers, or end the client that does not"
            ))),
        }
    }
}

/// An answer, with its room in [`Quota::answers`].
pub struct ChargedAnswer {
    /// The answer.
    pub answer: Answer,
    charge: Charge,
}

impl ChargedAnswer {
    /// The encoded answer takes over the charge.
    pub(crate) fn encode(self, encode: impl FnOnce(Answer) -> Bytes) -> Bytes {
        self.charge.attach(encode(self.answer))
    }

    /// Copies the result, so that it no longer counts against the link that it came on.
    pub(crate) fn detach(self) -> Self {
        Self { answer: self.answer.map(|result| Bytes::copy_from_slice(&result)), ..self }
    }
}

/// For a short error of Purser's own, which is not charged.
impl From<McpError> for ChargedAnswer {
    fn from(error: McpError) -> Self {
        Self { answer: Err(error), charge: Charge::default() }
    }
}
