//! Which state a job ends in. There is no I/O here.

use std::time::Duration;

use humantime::format_duration;

use crate::base::job::{JobEnd, JobState};
use crate::fleet::agent::MessageError;
use crate::run::fault::{Cause, StopReason};

/// Why a job is ended early.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Interruption {
    Cancelled,
    TimedOut(Duration),
    /// Its agent was stopped or removed.
    Stopped(StopReason),
}

impl Interruption {
    pub(super) fn end(self, agent: &str) -> JobEnd {
        match self {
            Self::Cancelled => JobEnd::new(JobState::Cancelled, "the job was cancelled"),
            Self::TimedOut(limit) => JobEnd::new(
                JobState::Failed,
                format_args!(
                    "agent {agent} did not finish within {}, so the message was ended; if it needs longer, raise the agent's `timeout`",
                    format_duration(limit)
                ),
            ),
            Self::Stopped(reason) => JobEnd::new(
                JobState::Cancelled,
                format_args!("agent {agent} was not given the message: {reason}"),
            ),
        }
    }
}

/// The end of a job whose agent was started for it. `None` if the daemon stopped before the program
/// saw the message, so that the job stays queued for the next daemon.
pub(super) fn of_delivery(
    agent: &str,
    delivered: Result<(), MessageError>,
    interruption: Option<Interruption>,
) -> Option<JobEnd> {
    use MessageError::*;
    // A command can exit with 0 on SIGTERM, so an interruption overrides even a success.
    if let Some(interruption) = interruption {
        return Some(interruption.end(agent));
    }
    let Err(error) = delivered else { return Some(JobEnd::DONE) };
    let cause = match &error {
        Outside | Withdrawn => None,
        NotStarted(fault) | Undelivered(fault) | Lost(fault) | Failed(fault) => Some(&fault.cause),
    };
    let state = match (&error, cause) {
        (NotStarted(_) | Undelivered(_), Some(Cause::Stopped(StopReason::Shutdown))) => {
            return None;
        }
        (_, Some(Cause::Stopped(StopReason::Asked | StopReason::Removed))) => JobState::Cancelled,
        (Lost(_), Some(Cause::Stopped(_) | Cause::LinkLost)) => JobState::Interrupted,
        _ => JobState::Failed,
    };
    let exit = match cause {
        Some(Cause::Failed(failure)) if matches!(error, Failed(_)) => failure.0["status"].as_u64(),
        _ => None,
    };
    let exit = exit.and_then(|status| status.try_into().ok());
    Some(JobEnd { exit, ..JobEnd::new(state, format_args!("agent {agent} {error}")) })
}

/// The end of a job that was running when the last daemon died.
pub(super) fn of_dead_daemon() -> JobEnd {
    JobEnd::new(
        JobState::Interrupted,
        "the daemon ended while the job was running, so some of its work may have been done; to repeat it, send the message again",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_message_that_the_program_never_saw_waits_for_the_next_daemon() {
        let state = |error| of_delivery("a", Err(error), None).map(|end| end.state);
        let shutdown = || StopReason::Shutdown.into();
        assert_eq!(state(MessageError::Undelivered(shutdown())), None);
        assert_eq!(state(MessageError::NotStarted(shutdown())), None);
        assert_eq!(state(MessageError::Lost(shutdown())), Some(JobState::Interrupted));
        assert_eq!(state(MessageError::Lost(Cause::LinkLost.into())), Some(JobState::Interrupted));
    }
}
