//! What a run's [`Machine`](super::Machine) is told, and what it asks for.

use std::time::Duration;

use bytes::Bytes;
use purser_wire::payload::run::Exit;
use purser_wire::payload::secret::{Declaration, Values};
use purser_wire::payload::{Failure, Kind};

use crate::base::config::AgentName;
use crate::resources::vault::{Contention, LeaseEvent};
use crate::run::fault::Fault;

/// What is fixed for the life of a run.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub kind: Kind,
    /// The proxy's adapter runs the program, and watches its secrets' files.
    pub is_stock: bool,
    pub start_timeout: Duration,
    /// A tool's `timeout`.
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkId(pub u64);

impl WorkId {
    /// The machine's own work item: a `tools/list` whose answer nobody reads.
    pub const PROBE: Self = Self(u64::MAX);
}

/// One piece of work: an MCP request to a tool, or a message to an agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkItem {
    pub kind: WorkKind,
    /// The agent whose own program waits for the answer, and so keeps its secrets until then.
    pub caller: Option<AgentName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkKind {
    /// Asks only what a tool offers.
    Listing,
    /// Any other MCP request.
    Call,
    Message,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The channel's answer, empty after a bare finish. For a message, its loop has ended too.
    Answered(Bytes),
    /// The run has ended, or is about to, and the program never saw the work.
    Undelivered,
    /// The run has ended, and the work may have been done.
    Lost,
    /// The work cannot be delivered, though the run goes on.
    Refused(Fault),
}

/// Numbers a run's write-backs to the vault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteId(pub(super) u64);

pub enum Event {
    // From the run's owner.
    Submitted(WorkId, WorkItem),
    /// Nobody waits for the work item any more.
    Abandoned(WorkId),
    /// Check that the program still answers, and end the run if it does not.
    Probe,
    AllowSleep(Option<Duration>),
    /// A declared secret is now bound to another vault key.
    Rebound,
    /// Work in flight may finish for `drain`; `None` is without limit.
    Stop {
        why: Fault,
        drain: Option<Duration>,
    },
    /// The answer to [`Action::Deploy`].
    Deployed,
    /// The registration is not acceptable, or a dependency did not start.
    StartFailed(Fault),

    // From the vault.
    /// About the present claim only.
    Vault(LeaseEvent),
    /// The claim could not be made, because a declared secret has no binding.
    ClaimFailed(Fault),
    Stored(WriteId),

    // From the provider and the proxy. `Bytes` that hold values are a JSON object of them, by secret
    // name.
    ContainerStarted,
    Registered(Declaration),
    /// The provider has sent the run's id.
    Running,
    Fed,
    Active,
    Answered(WorkId, Bytes),
    Inactive(Bytes),
    /// The proxy reports a rotation, and waits for [`Action::ConfirmCheckpoint`].
    Checkpoint(Bytes),
    /// The program may have been refreshing a token when it was frozen or killed.
    Unsettled,
    /// The answer to [`Action::LastCheckpoint`].
    LastCheckpoint(Option<Bytes>),
    /// The answer to [`Action::Sleep`].
    Slept(bool),
    /// The run's error. Its end follows.
    Failed(Failure),
    /// The scope has finished, or else its link is lost.
    Ended {
        is_finished: bool,
        exit: Option<Exit>,
    },
}

#[derive(Debug, PartialEq)]
pub enum Action {
    // For the run's owner.
    /// Start the tools that the program depends on.
    Deploy,
    Opened,
    /// Give the work item's caller this outcome, unless it has been given one.
    Finish(WorkId, Outcome),
    Waiting(Contention),
    Slept,
    Woke,
    Ended(Fault),

    // For the vault.
    /// Ask for the declared secrets.
    Claim,
    /// Tell the vault which agents are blocked until the claim is granted, so that it can find
    /// deadlocks.
    ReportBlocked(Vec<AgentName>),
    /// Write these values back, and report [`Event::Stored`] when they are on disk.
    Store(WriteId, Values),
    /// Flag the values as possibly spent, because the container ended without returning them.
    FlagUnreturned,
    /// The same, for [`Event::Unsettled`].
    FlagUnsettled,
    /// Withdraw the claim, or give up its locks.
    Release,

    // For the provider and the proxy.
    AnswerRegistration(Result<Values, Fault>),
    Feed(Values),
    Send(WorkId),
    Cancel(WorkId),
    /// Finish the oldest unfinished [`Event::Checkpoint`].
    ConfirmCheckpoint,
    Sleep,
    /// Ask the proxy to end the program and return its rotating values.
    LastCheckpoint,
    Stop,
}
