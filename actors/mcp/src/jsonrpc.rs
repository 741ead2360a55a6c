//! JSON-RPC envelopes. Each is written as one line with its newline, which suits every transport.

use bytes::Bytes;
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::mcp::{Answer, McpError};
use serde_json::Number;
use serde_json::value::RawValue;

use crate::raw::Object;
use crate::surrogates;

pub(crate) const CANCELLED: &str = "notifications/cancelled";

/// The longest id. An id is repeated in the answer, and in every progress notification if it is a
/// progress token.
const MAX_ID: usize = 8 << 10;

/// A request's id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(untagged)]
pub(crate) enum Id {
    Number(Number),
    Text(String),
}

impl Id {
    /// The id in a member of an object.
    pub(crate) fn read(object: &Object, member: &str) -> Option<Self> {
        object.raw(member).filter(|id| id.get().len() <= MAX_ID)?;
        object.get(member).map(Self::Number).or_else(|| object.get(member).map(Self::Text))
    }
}

impl From<u64> for Id {
    fn from(number: u64) -> Self {
        Self::Number(number.into())
    }
}

/// A method and its parameters, which are JSON: `null` if there are none.
pub(crate) struct Call {
    pub(crate) method: String,
    pub(crate) params: Bytes,
}

impl Call {
    /// Reads `{"method","params"?}`.
    pub(crate) fn parse(json: &Bytes) -> Option<Self> {
        Self::read(&Object::parse(json)?, json)
    }

    fn read(object: &Object, json: &Bytes) -> Option<Self> {
        let params = slice(object, "params", json).unwrap_or(Bytes::from_static(b"null"));
        Some(Self { method: object.get("method")?, params })
    }
}

pub(crate) enum Message {
    Request(Id, Call),
    Notification(Call),
    /// An error may have no id.
    Response(Option<Id>, Answer),
}

impl Message {
    /// As [`parse`](Self::parse), but first replaces unpaired surrogates, which many clients refuse.
    pub(crate) fn from_server(json: &Bytes) -> Result<Self, McpError> {
        Self::parse(&surrogates::mend(json))
    }

    /// Bodies are slices of `json`, not copies.
    pub(crate) fn parse(json: &Bytes) -> Result<Self, McpError> {
        let invalid = |why| McpError::new(McpError::INVALID_REQUEST, why);
        let Some(object) = Object::parse(json) else {
            return Err(match serde_json::from_slice::<&RawValue>(json) {
                Ok(_) => invalid("a message is one JSON object; send a batch as single messages"),
                Err(error) => McpError::new(McpError::PARSE, format!("not JSON: {error}")),
            });
        };
        if object.get("jsonrpc") != Some("2.0") {
            return Err(invalid(r#"the message lacks "jsonrpc":"2.0""#));
        }
        let id = Id::read(&object, "id");
        if let Some(call) = Call::read(&object, json) {
            return match id {
                Some(id) => Ok(Self::Request(id, call)),
                None if object.raw("id").is_none() => Ok(Self::Notification(call)),
                None => Err(invalid("a request's id is a string or a number, of at most 8 KiB")),
            };
        }
        if object.raw("error").is_some_and(|error| error.get() != "null") {
            let malformed = || McpError::internal("the server sent a malformed error");
            return Ok(Self::Response(id, Err(object.get("error").unwrap_or_else(malformed))));
        }
        let result = slice(&object, "result", json);
        let result = result.ok_or_else(|| invalid("the message has no method, result or error"))?;
        Ok(Self::Response(id, Ok(result)))
    }
}

fn slice(object: &Object, member: &str, json: &Bytes) -> Option<Bytes> {
    object.raw(member).map(|value| json.slice_ref(value.get().as_bytes()))
}

/// Splits parameters into their members. `null` has none.
pub(crate) fn params(json: &[u8]) -> Result<Object<'_>, McpError> {
    Object::parse(json)
        .or_else(|| (json.trim_ascii() == b"null").then(Object::default))
        .ok_or_else(|| McpError::new(McpError::INVALID_PARAMS, "params must be a JSON object"))
}

/// Splits a result into its members.
pub(crate) fn result(json: &[u8]) -> Result<Object<'_>, McpError> {
    Object::parse(json).ok_or_else(|| McpError::internal("the server's result is no JSON object"))
}

pub(crate) fn method_not_found(method: &str) -> McpError {
    McpError::new(McpError::METHOD_NOT_FOUND, format!("method `{method:.100}` is not served"))
}

/// Says that `what` is past the limit.
pub(crate) fn too_large(what: &str) -> String {
    format!("{what} is larger than the limit of {} MiB", MAX_MESSAGE >> 20)
}

pub(crate) fn encode_request(id: &Id, method: &str, params: &Object) -> Bytes {
    envelope(Object::default().with("id", id).with("method", method), Some(("params", params)))
}

pub(crate) fn encode_notification(method: &str, params: &Object) -> Bytes {
    let params = (!params.is_empty()).then_some(("params", params));
    envelope(Object::default().with("method", method), params)
}

pub(crate) fn encode_cancellation(id: &Id) -> Bytes {
    encode_notification(CANCELLED, &Object::default().with("requestId", id))
}

pub(crate) fn encode_result(id: &Id, result: &Object) -> Bytes {
    envelope(Object::default().with("id", id), Some(("result", result)))
}

pub(crate) fn encode_error(id: Option<&Id>, error: &McpError) -> Bytes {
    envelope(Object::default().with("id", &id).with("error", error), None)
}

/// The body comes last, so that a reader that skips a large message has still seen its id.
fn envelope(head: Object, body: Option<(&str, &Object)>) -> Bytes {
    const VERSION: &[u8] = br#"{"jsonrpc":"2.0""#;
    let mut line = Vec::with_capacity(32 + head.size() + body.map_or(0, |(_, body)| body.size()));
    line.extend_from_slice(VERSION);
    head.write(&mut line);
    line[VERSION.len()] = b',';
    if let Some((name, body)) = body {
        line.pop();
        line.extend_from_slice(format!(r#","{name}":"#).as_bytes());
        body.write(&mut line);
        line.push(b'}');
    }
    // In valid JSON a line break can only be white space.
    let mut rest = &mut line[..];
    while let Some(place) = memchr::memchr2(b'\n', b'\r', rest) {
        rest = &mut rest[place..];
        rest[0] = b' ';
    }
    line.push(b'\n');
    line.into()
}
