//! Secrets: what a program declares, and the values that go in and come back.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use indexmap::IndexMap;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::Failure;

/// The text that replaces a secret's value in logs and errors.
pub const MASK: &str = "[secret]";

/// Every placeholder in the copy of a login contains this text, so a copy can be told from a real
/// login.
pub const PLACEHOLDER_TAG: &str = "PurserCopy";

/// The longest that a proxy delays an Inactive to let the program's network requests finish.
pub const SETTLE_TIME: Duration = Duration::from_secs(15);

/// The same limit for the last checkpoint before a stop.
pub const SETTLE_TIME_AT_STOP: Duration = Duration::from_secs(5);

/// How long the daemon waits for a last checkpoint. The program has [`SETTLE_TIME_AT_STOP`], then 2
/// s to return its values, and then 2 s to exit.
pub const LAST_CHECKPOINT_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectFailure {
    /// The program's answer lacks the value, or the secret's file is missing or broken.
    NoValue,
    /// The program did not answer, so it may have died with a new value.
    NoAnswer,
}

impl CollectFailure {
    /// The `kind` of the error on the wire.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoValue => "secrets",
            Self::NoAnswer => "program",
        }
    }

    /// Classifies the error that ended a run. An unknown kind counts as [`Self::NoAnswer`].
    pub fn of(error: &Failure) -> Self {
        if error.kind() == Some(Self::NoValue.name()) { Self::NoValue } else { Self::NoAnswer }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// The program only reads the value. Any number of containers may have it at once.
    #[default]
    Fixed,
    /// The program may replace the value. One container has it at a time, and returns it at each
    /// Inactive.
    Rotating,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fixed => "fixed",
            Self::Rotating => "rotating",
        })
    }
}

/// The mode of each secret that a program takes, by name, in declared order.
pub type Declaration = IndexMap<String, Mode>;

/// One secret's value: any JSON, kept as its text. It has no `Display`, its `Debug` shows nothing,
/// and its memory is wiped when it is dropped.
#[derive(Clone, Debug)]
pub struct Secret(SecretString);

impl Secret {
    pub fn from_text(text: &str) -> Self {
        Self(serde_json::Value::from(text).to_string().into())
    }

    /// Parses any JSON value. The parser's error is discarded, because it might quote the value.
    pub fn from_json(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok()
    }

    /// The value as JSON.
    pub fn expose_json(&self) -> &str {
        self.0.expose_secret()
    }

    /// What belongs in a file or a variable: a string's contents, or any other value as JSON.
    pub fn expose_text(&self) -> Cow<'_, str> {
        serde_json::from_str(self.expose_json())
            .map_or(Cow::Borrowed(self.expose_json()), Cow::Owned)
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose_json() == other.expose_json()
    }
}

impl Eq for Secret {}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let raw: &RawValue =
            serde_json::from_str(self.expose_json()).map_err(serde::ser::Error::custom)?;
        raw.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        // Encoders escape strings differently, which must not look like a rotation. Other values
        // stay as they are, because parsing would round long numbers.
        Ok(match serde_json::from_str::<String>(raw.get()) {
            Ok(text) => Self::from_text(&text),
            Err(_) => Self(Box::<str>::from(raw).into()),
        })
    }
}

/// `V`: secrets' values by name.
pub type Values = IndexMap<String, Secret>;

/// Reads `V`. The parser's error is discarded, because it might quote a value.
pub fn decode_values(body: &Bytes) -> Option<Values> {
    serde_json::from_slice(body).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::payload::json;

    #[test]
    fn debug_output_shows_no_value() {
        let values = Values::from([("TOKEN".to_owned(), Secret::from_text("hunter2"))]);
        assert!(!format!("{values:?}").contains("hunter2"));
    }

    #[test]
    fn a_string_is_the_same_secret_however_it_is_escaped() {
        assert_eq!(Secret::from_json(br#""\u00e9\/""#), Some(Secret::from_text("é/")));
    }

    #[test]
    fn other_values_and_the_order_of_names_survive_a_round_trip() {
        let sent = Bytes::from(r#"{"Z":{"b":123456789012345678901234567890,"a":1.10},"A":"x"}"#);
        assert_eq!(json(&decode_values(&sent).unwrap()), sent);
    }
}
