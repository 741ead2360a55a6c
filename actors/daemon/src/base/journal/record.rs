//! One line of the log.

use std::time::SystemTime;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An event, with the fields of the spans around it. Its text is raw: escape it for a terminal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    pub level: Level,
    /// The kind of actor that reports it.
    pub actor: String,
    /// The agent that it concerns, or several joined by commas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    #[serde(rename = "origin")]
    pub author: Author,
    pub message: String,
    /// The other fields, none of which has the name of a member above.
    #[serde(flatten)]
    pub fields: IndexMap<String, Value>,
}

impl Record {
    /// A line of Purser's own, at this moment.
    pub fn new(level: Level, actor: &str, message: impl Into<String>) -> Self {
        Self {
            time: SystemTime::now(),
            level,
            actor: actor.to_owned(),
            agent: None,
            tool: None,
            run: None,
            author: Author::Actor,
            message: message.into(),
            fields: IndexMap::new(),
        }
    }

    /// The record as it is written to the journal.
    pub fn to_json(&self) -> String {
        let mut json = Vec::with_capacity(Line::USUAL_LENGTH);
        serde_json::to_writer(&mut json, self).expect("a record's keys are strings");
        String::from_utf8(json).expect("JSON is UTF-8")
    }

    /// The actor, the agents and the tool that this line is about.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let agents = self.agent.iter().flat_map(|agents| agents.split(',')).map(str::trim);
        agents.chain(self.tool.as_deref()).chain([self.actor.as_str()])
    }
}

/// A record as it is written, without its newline.
pub struct Line {
    pub author: Author,
    pub text: String,
}

impl Line {
    /// Enough for the line of a call.
    pub const USUAL_LENGTH: usize = 256;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    /// Something may need attention.
    Warn,
    Info,
    Debug,
    Trace,
}

impl From<tracing::Level> for Level {
    fn from(level: tracing::Level) -> Self {
        match level {
            tracing::Level::ERROR => Self::Error,
            tracing::Level::WARN => Self::Warn,
            tracing::Level::INFO => Self::Info,
            tracing::Level::DEBUG => Self::Debug,
            tracing::Level::TRACE => Self::Trace,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Author {
    /// One of Purser's actors.
    Actor,
    /// Purser, about one tool call. Callers control how many of these there are.
    Call,
    /// A container. The text is untrusted.
    Output,
}

impl Author {
    pub(super) const ALL: [Self; 3] = [Self::Actor, Self::Call, Self::Output];
}

mod rfc3339 {
    use std::time::SystemTime;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(super) fn serialize<S: Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&humantime::format_rfc3339_micros(*time))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(from)?).map_err(de::Error::custom)
    }
}
