//! The error value `E`.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::bounded;

pub(super) const MAX_ERROR: usize = 1 << 20;

/// The text that replaces an oversized part of an error. Truncating it instead could split a
/// secret, and the remaining half would not be masked.
pub(super) fn too_large(what: &str) -> String {
    format!("{what} is larger than the limit of {} MiB", MAX_ERROR >> 20)
}

/// An error on the wire: any one JSON value. Purser's own are `{"kind","error"?,"output"?}`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Failure(#[serde(deserialize_with = "bounded::deserialize")] pub Value);

impl Failure {
    /// `{"kind":kind,"error":text}`. The text names the cause and, where there is one, the remedy.
    pub fn new(kind: &str, error: impl fmt::Display) -> Self {
        Self(json!({ "kind": kind, "error": error.to_string() }))
    }

    /// Exactly `{"kind":"missing"}`.
    pub fn missing() -> Self {
        Self(json!({ "kind": "missing" }))
    }

    /// Exactly `{"kind":"denied"}`.
    pub fn denied() -> Self {
        Self(json!({ "kind": "denied" }))
    }

    /// Adds a member, if this is an object.
    pub fn with(mut self, member: &str, value: impl Into<Value>) -> Self {
        if let Value::Object(members) = &mut self.0 {
            members.insert(member.to_owned(), value.into());
        }
        self
    }

    /// Reads `E`. A body that is not JSON becomes a string, so that the peer's message is kept.
    pub fn decode(body: &[u8]) -> Self {
        if body.len() > MAX_ERROR {
            return Self::new("protocol", too_large("the error"));
        }
        serde_json::from_slice(body).unwrap_or_else(|_| Self(String::from_utf8_lossy(body).into()))
    }

    pub fn kind(&self) -> Option<&str> {
        self.0["kind"].as_str()
    }

    /// The `output` member: the program's last lines.
    pub fn output(&self) -> impl Iterator<Item = &str> {
        self.0["output"].as_array().into_iter().flatten().filter_map(Value::as_str)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0["error"].as_str().or(self.0.as_str()) {
            Some(text) => f.write_str(text),
            None => self.0.fmt(f),
        }
    }
}

impl std::error::Error for Failure {}
