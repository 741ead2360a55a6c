//! Why a container did not start or why it ended, as messages for the operator.

use std::fmt;
use std::time::Duration;

use humantime::format_duration;
use purser_wire::payload::Failure;
use purser_wire::payload::mcp::McpError;
use purser_wire::payload::run::Exit;

use crate::resources::bindings::BindingError;
use crate::resources::provider::ProviderError;
use crate::resources::vault::{Contention, Refusal};

/// How much of a program's output an error quotes.
pub(crate) const LAST_LINES: usize = 12;

/// Why the daemon ended a healthy run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StopReason {
    #[error("it was told to stop")]
    Asked,
    #[error("it was told to restart")]
    Restart,
    #[error("its config changed")]
    Reconfigured,
    #[error("its login changed")]
    LoginChanged,
    #[error("it left the config")]
    Removed,
    #[error("it was unused for its idle time")]
    Idle,
    #[error("it was idle, and held secrets that were changed or needed elsewhere")]
    Recalled,
    #[error("its agent's run ended")]
    RunEnded,
    #[error("the daemon is shutting down")]
    Shutdown,
}

impl StopReason {
    /// Whether work that never reached the container should go on to the next one.
    pub(crate) fn has_successor(self) -> bool {
        matches!(
            self,
            Self::Restart | Self::Reconfigured | Self::LoginChanged | Self::Idle | Self::Recalled
        )
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Stopped(#[from] StopReason),
    #[error("the program {0}{remedy}", remedy = exit_remedy(*.0, ""))]
    Exited(Exit),
    #[error("the program {0} before it was ready{remedy}", remedy = exit_remedy(*.0, "; check its command, arguments and environment"))]
    ExitedAtStart(Exit),
    #[error("the program did not answer within {}; check that it speaks what its `program` says, or raise its `start_timeout`", format_duration(*.0))]
    StartTimeout(Duration),
    #[error("the program stopped answering")]
    Unresponsive,
    #[error("the container did not hand its rotating secrets back")]
    KeptSecrets,
    #[error("the program did not list its tools ({0}); check that it is an MCP server")]
    NotListed(McpError),
    #[error("{why}; sign in with `{command}`")]
    NeedsLogin { why: String, command: String },
    /// An error that the provider, the proxy or the program sent.
    #[error(transparent)]
    Failed(Failure),
    #[error("the link to its provider was lost")]
    LinkLost,
    #[error(transparent)]
    Provider(#[from] ProviderError),
    #[error(transparent)]
    BindingError(#[from] BindingError),
    #[error(transparent)]
    Vault(#[from] Refusal),
    /// The broker cannot make a placeholder for a value.
    #[error("{0}")]
    UnfitValue(String),
    #[error("it needs {0}, and every holder is waiting for a tool; add a value with `purser vault add {key}`, or bind the tool's secret to another key", key = .0.key)]
    Cycle(Contention),
    /// An agent may not have a tool that it asks for.
    #[error("{0}")]
    NotAllowed(String),
    #[error("its tool {tool} did not start: {cause}")]
    Dependency { tool: String, cause: Box<Cause> },
    #[error("{0}")]
    Store(String),
}

fn exit_remedy(exit: Exit, otherwise: &'static str) -> String {
    exit.remedy().map_or(otherwise.to_owned(), |remedy| format!("; {remedy}"))
}

impl Cause {
    /// Whether a package's installer ran and failed.
    pub(crate) fn is_failed_install(&self) -> bool {
        matches!(self, Self::Provider(ProviderError::Refused(it)) if it.0["install"] == true)
    }

    /// Whether trying again is useless until the operator acts.
    pub(crate) fn needs_operator(&self) -> bool {
        match self {
            Self::BindingError(_)
            | Self::Vault(_)
            | Self::NeedsLogin { .. }
            | Self::UnfitValue(_) => true,
            Self::Provider(error) => error.needs_operator(),
            Self::Failed(failure) => failure.0["overfull"] == true,
            _ => false,
        }
    }
}

/// A cause, with the program's last output where there is some.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}{}", Quoted(output))]
pub struct Fault {
    pub(crate) cause: Cause,
    pub(crate) output: Vec<String>,
}

impl Fault {
    /// An error from the wire, with the output that it quotes.
    pub fn reported(failure: Failure) -> Self {
        let skipped = failure.output().count().saturating_sub(LAST_LINES);
        Self {
            output: failure.output().skip(skipped).map(str::to_owned).collect(),
            cause: Cause::Failed(failure),
        }
    }

    pub(crate) fn needs_login(&self) -> bool {
        matches!(self.cause, Cause::NeedsLogin { .. })
    }

    pub(crate) fn stop_reason(&self) -> Option<StopReason> {
        if let Cause::Stopped(reason) = self.cause { Some(reason) } else { None }
    }

    /// Turns the fault of `tool` into that of an agent which depends on it.
    pub(crate) fn of_dependency(self, tool: &str) -> Self {
        Self {
            cause: Cause::Dependency { tool: tool.to_owned(), cause: Box::new(self.cause) },
            output: self.output,
        }
    }

    /// Rewords an exit for a run that never became ready.
    pub(crate) fn at_start(mut self) -> Self {
        if let Cause::Exited(exit) = self.cause {
            self.cause = Cause::ExitedAtStart(exit);
        }
        self
    }

    /// The cause, unless it is a stop that was asked for.
    pub(crate) fn as_error(&self) -> Option<String> {
        self.stop_reason().is_none().then(|| self.cause.to_string())
    }

    /// The last output as one log field, if there is any.
    pub(crate) fn last_output(&self) -> Option<String> {
        (!self.output.is_empty()).then(|| self.output.join("\n"))
    }
}

impl From<ProviderError> for Fault {
    fn from(error: ProviderError) -> Self {
        let output = match &error {
            ProviderError::Refused(failure) => Self::reported(failure.clone()).output,
            _ => Vec::new(),
        };
        Self { cause: error.into(), output }
    }
}

macro_rules! faults_without_output {
    ($($cause:ty),*) => {$(
        impl From<$cause> for Fault {
            fn from(cause: $cause) -> Self {
                Self { cause: cause.into(), output: Vec::new() }
            }
        }
    )*};
}

faults_without_output!(Cause, StopReason, BindingError, Refusal);

/// A program's last lines, to follow a message. No lines print as nothing.
pub(crate) struct Quoted<'a>(pub(crate) &'a [String]);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.0.is_empty() {
            write!(f, "\nIts last output:")?;
        }
        self.0.iter().try_for_each(|line| write!(f, "\n  | {line}"))
    }
}
