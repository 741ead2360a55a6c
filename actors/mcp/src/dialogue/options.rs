//! Which notifications a caller wants during a request, and which questions it can answer.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::raw::Object;

/// Sent along with a request, through every hop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallOptions {
    /// Identifies the client across its requests. It cannot be guessed.
    pub client: u64,
    /// The questions that it can answer.
    #[serde(rename = "abilities")]
    pub capabilities: Capabilities,
    /// The least severe log messages that it wants.
    pub log: Option<Level>,
    /// Whether it wants progress.
    pub progress: bool,
    /// Whether it speaks the new generation.
    pub stateless: bool,
    /// Whether the server also works for other agents.
    pub shared: bool,
    /// How often it has said that its roots have changed.
    #[serde(default)]
    pub roots_changes: u32,
}

impl CallOptions {
    pub(crate) fn are_default(self) -> bool {
        self == Self { client: self.client, ..Self::default() }
    }
}

/// The severity of a log message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Notice,
    Warning,
    Error,
    Critical,
    Alert,
    Emergency,
}

impl Level {
    /// Whether a log message with these parameters is at least this severe.
    pub(crate) fn admits(self, message: &Object) -> bool {
        message.get::<Self>("level").is_some_and(|level| level >= self)
    }
}

/// A client's capabilities, as a set of bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities(pub(crate) u8);

const ROOTS: u8 = 1;
const SAMPLING: u8 = 2;
const SAMPLING_TOOLS: u8 = 4;
const SAMPLING_CONTEXT: u8 = 8;
const FORM: u8 = 16;
const URL: u8 = 32;
const TASKS: u8 = 64;

/// Each bit, with its member in `capabilities` and the member inside that.
const BITS: [(u8, &str, Option<&str>); 7] = [
    (ROOTS, "roots", None),
    (SAMPLING, "sampling", None),
    (SAMPLING_TOOLS, "sampling", Some("tools")),
    (SAMPLING_CONTEXT, "sampling", Some("context")),
    (FORM, "elicitation", Some("form")),
    (URL, "elicitation", Some("url")),
    (TASKS, "extensions", Some(crate::task::EXTENSION)),
];

impl Capabilities {
    /// What Purser declares to an old server, whose one handshake must cover all later clients.
    pub(crate) const OFFERED: Self = Self(ROOTS | SAMPLING | SAMPLING_TOOLS | FORM | URL);

    pub(crate) fn has_roots(self) -> bool {
        self.0 & ROOTS != 0
    }

    pub(crate) fn with_roots(self) -> Self {
        Self(self.0 | ROOTS)
    }

    /// Reads a client's capabilities.
    pub fn of(capabilities: &Object) -> Self {
        let has = |capability, member: Option<&str>| {
            capabilities.object(capability).is_some_and(|it| match member {
                // An `elicitation` that names no mode means forms.
                Some("form") => it.object("form").is_some() || it.object("url").is_none(),
                Some(member) => it.object(member).is_some(),
                None => true,
            })
        };
        let held = BITS.iter().filter(|(_, capability, member)| has(capability, *member));
        Self(held.map(|(bit, ..)| bit).sum())
    }

    /// Whether the client accepts a task as the result of any call.
    pub fn has_tasks(self) -> bool {
        self.0 & TASKS != 0
    }

    pub(crate) fn with_tasks(self, has_tasks: bool) -> Self {
        Self(if has_tasks { self.0 | TASKS } else { self.0 & !TASKS })
    }

    pub(crate) fn to_json(self) -> Value {
        let mut capabilities = json!({});
        for (_, capability, member) in BITS.iter().filter(|(bit, ..)| self.0 & bit != 0) {
            match member {
                Some(member) => capabilities[capability][member] = json!({}),
                None => capabilities[capability] = json!({}),
            }
        }
        capabilities
    }

    /// The capabilities that a question needs and that are missing. `None` for an unknown method.
    pub(crate) fn lacks(self, question: &Object) -> Option<Self> {
        let params = question.object("params").unwrap_or_default();
        let needed = match &*question.get::<String>("method")? {
            "roots/list" => ROOTS,
            "sampling/createMessage" if params.raw("tools").is_some() => SAMPLING | SAMPLING_TOOLS,
            "sampling/createMessage" => SAMPLING,
            "elicitation/create" if params.get("mode") == Some("url") => URL,
            "elicitation/create" => FORM,
            _ => return None,
        };
        Some(Self(needed & !self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capabilities(json: &str) -> Capabilities {
        Capabilities::of(&Object::parse(json.as_bytes()).unwrap())
    }

    #[test]
    fn capabilities_survive_as_bits() {
        let offered = Capabilities::OFFERED.to_json();
        assert_eq!(capabilities(&offered.to_string()), Capabilities::OFFERED);
        assert_eq!(capabilities(r#"{"experimental":{}}"#), Capabilities::default());
    }

    #[test]
    fn elicitation_with_no_mode_means_forms_only() {
        let lacks = |question: &str| {
            capabilities(r#"{"elicitation":{}}"#)
                .lacks(&Object::parse(question.as_bytes()).unwrap())
        };
        assert_eq!(lacks(r#"{"method":"elicitation/create"}"#), Some(Capabilities(0)));
        let by_url = r#"{"method":"elicitation/create","params":{"mode":"url"}}"#;
        assert_eq!(lacks(by_url), Some(Capabilities(URL)));
        assert_eq!(lacks(r#"{"method":"tools/call"}"#), None);
    }
}
