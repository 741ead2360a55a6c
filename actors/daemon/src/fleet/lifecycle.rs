//! What the lifecycle of a tool and that of an agent have in common.

use std::fmt;

use serde::{Deserialize, Serialize};
use tracing::{Span, error, info, warn};

use crate::run::fault::Fault;

/// The state that is shown for an agent or a tool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Starting,
    /// An agent has its run's id; a tool has listed its tools.
    Running,
    /// A tool's container is up, and its program starts again at the next call.
    Sleeping,
    /// Its container ended, and will be restarted after a delay.
    Backoff,
    /// A tool waits for `purser login`.
    #[serde(rename = "needs-login")]
    NeedsLogin,
    /// It has no container.
    Stopped,
}

impl State {
    pub(crate) const ALL: [Self; 6] = [
        Self::Starting,
        Self::Running,
        Self::Sleeping,
        Self::Backoff,
        Self::NeedsLogin,
        Self::Stopped,
    ];
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a new config changes for an agent or a tool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It needs a new container.
    Container,
    /// Its secrets are bound to other vault keys.
    Bindings,
    Other,
}

/// How a run, or an attempt to launch one, ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The daemon stopped it.
    Stopped,
    /// It ended by itself after it had started.
    Crashed,
    FailedStart,
    /// It did not start, for the same reason as the one before.
    FailedStartAgain,
}

impl End {
    /// `next` is added to the message of a failure, to say what happens now.
    pub(crate) fn log(self, span: &Span, fault: &Fault, next: &str) {
        let (cause, output) = (&fault.cause, fault.last_output());
        match self {
            Self::Stopped => info!(parent: span, "stopped: {cause}"),
            Self::Crashed => warn!(parent: span, output, "ended: {cause}{next}"),
            Self::FailedStart => error!(parent: span, output, "did not start: {cause}{next}"),
            Self::FailedStartAgain => {
                info!(parent: span, "did not start, for the same reason{next}");
            }
        }
    }
}
