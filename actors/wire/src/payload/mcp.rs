//! Answers on the MCP channels: a result without its JSON-RPC envelope, or a JSON-RPC error object.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::bounded::Bounded;
use super::error::{MAX_ERROR, too_large};
use super::{json, tagged, untag};

/// A result as raw JSON, or an error.
pub type Answer = Result<Bytes, McpError>;

/// A JSON-RPC error object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
#[serde(from = "UncheckedError")]
pub struct McpError {
    pub code: i64,
    pub message: String,
    /// Further details, if the server gave any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
}

#[derive(Deserialize)]
struct UncheckedError {
    code: i64,
    message: String,
    data: Option<Box<RawValue>>,
}

impl From<UncheckedError> for McpError {
    fn from(UncheckedError { code, mut message, data }: UncheckedError) -> Self {
        if message.len() > MAX_ERROR {
            message = too_large("the error's message");
        }
        let read = |data: Box<RawValue>| match data.get() {
            text if text.len() > MAX_ERROR => Err(too_large("the data")),
            text => serde_json::from_str(text).map_err(|error| error.to_string()),
        };
        match data.map(read).transpose() {
            Ok(data) => Self { code, message, data: data.map(|Bounded(data)| data) },
            Err(why) => Self::new(code, format_args!("{message} (its data is left out: {why})")),
        }
    }
}

impl McpError {
    /// The message is not JSON.
    pub const PARSE: i64 = -32700;
    /// The message is not a request.
    pub const INVALID_REQUEST: i64 = -32600;
    /// The server does not have the method.
    pub const METHOD_NOT_FOUND: i64 = -32601;
    /// The parameters are wrong, or name no tool.
    pub const INVALID_PARAMS: i64 = -32602;
    /// The server, or something on the way to it, failed.
    pub const INTERNAL: i64 = -32603;
    /// Extension, from a proxy: the program ended before it read the request, so it is safe to send
    /// the request to the next container.
    pub const UNDELIVERED: i64 = -31000;
    /// Extension, from the bridge of a `url` tool: the server has answered 401. The data is its
    /// `WWW-Authenticate`.
    pub const NEEDS_LOGIN: i64 = -31001;
    /// As [`Self::NEEDS_LOGIN`], for a 403 with `insufficient_scope`.
    pub const NEEDS_SCOPE: i64 = -31002;

    pub fn new(code: i64, message: impl fmt::Display) -> Self {
        Self { code, message: message.to_string(), data: None }
    }

    pub fn asks_for_login(&self) -> bool {
        matches!(self.code, Self::NEEDS_LOGIN | Self::NEEDS_SCOPE)
    }

    pub fn internal(message: impl fmt::Display) -> Self {
        Self::new(Self::INTERNAL, message)
    }
}

/// `[0]result` or `[1]error`.
pub fn encode_answer(answer: &Answer) -> Bytes {
    let (tag, body) = tag_and_body(answer);
    tagged(tag, &body)
}

/// The two parts of an encoded answer. A result is not copied.
pub fn tag_and_body(answer: &Answer) -> (u8, Bytes) {
    match answer {
        Ok(result) => (0, result.clone()),
        Err(error) => (1, json(error)),
    }
}

/// Reads an answer. The result is not checked to be JSON.
pub fn decode_answer(payload: &Bytes) -> Answer {
    let malformed = || McpError::internal("the answer is neither a result nor an MCP error");
    match untag(payload) {
        Some((0, result)) => Ok(result),
        Some((1, error)) => Err(serde_json::from_slice(&error).unwrap_or_else(|_| malformed())),
        _ => Err(malformed()),
    }
}
