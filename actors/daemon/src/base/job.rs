//! A job: one message to an agent, with its reply and its end.

use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use purser_wire::payload::Failure;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// One chunk of a reply, as the agent's program or its proxy wrote it.
pub type RawChunk = Arc<RawValue>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRow {
    pub id: String,
    pub agent: String,
    pub state: JobState,
    /// The exit status of the agent's command, once it has one.
    pub exit: Option<u8>,
    pub queued_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// `operator`, `http`, `schedule`, `tool NAME` or `agent NAME`.
    pub sender: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Queued,
    Running,
    Done,
    Failed,
    Cancelled,
    /// The daemon or the container was ended while it ran. Some of its work may have been done.
    Interrupted,
}

impl JobState {
    pub(crate) const ENDS: [Self; 4] =
        [Self::Done, Self::Failed, Self::Cancelled, Self::Interrupted];
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a job sends its agent.
#[derive(Clone)]
pub(crate) struct Prompt {
    pub(crate) text: Arc<str>,
    /// It starts a new conversation.
    pub(crate) is_new: bool,
}

/// How a job ended.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct JobEnd {
    pub(crate) state: JobState,
    pub(crate) exit: Option<u8>,
    /// Why the job did not end as `Done`.
    pub(crate) failure: Option<Failure>,
}

impl JobEnd {
    pub(crate) const DONE: Self = Self { state: JobState::Done, exit: Some(0), failure: None };

    pub(crate) fn new(state: JobState, why: impl fmt::Display) -> Self {
        Self { state, exit: None, failure: Some(Failure::new("agent", why)) }
    }
}

/// What is kept of an ended job, besides its row.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Transcript {
    pub(crate) chunks: Vec<RawChunk>,
    pub(crate) failure: Option<Failure>,
}
