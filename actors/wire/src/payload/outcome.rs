//! The answer that most channels give: `[0]body` or `[1]E`.

use bytes::Bytes;

use super::{Failure, tagged, tagged_json, untag};

/// `[0]body`.
pub fn ok(body: &[u8]) -> Bytes {
    tagged(0, body)
}

/// `[1]E`.
pub fn error(failure: &Failure) -> Bytes {
    tagged_json(1, failure)
}

/// Reads an answer. Any other first byte is an error too.
pub fn decode(answer: &Bytes) -> Result<Bytes, Failure> {
    match untag(answer) {
        Some((0, body)) => Ok(body),
        Some((1, body)) => Err(Failure::decode(&body)),
        _ => Err(Failure::new(
            "protocol",
            "the answer starts with neither the byte 0 nor the byte 1",
        )),
    }
}
