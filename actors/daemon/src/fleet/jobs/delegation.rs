//! Runs the messages that an agent sends to another agent that it has as a tool.

use tokio::sync::mpsc;

use super::outcome::Interruption;
use super::{Jobs, Submission, reply};
use crate::fleet::toolbox::Delegation;

/// How the `sender` of such a job starts.
pub(super) const SENDER: &str = "agent ";

pub(super) async fn serve(jobs: Jobs, mut delegations: mpsc::UnboundedReceiver<Delegation>) {
    while let Some(delegation) = delegations.recv().await {
        actix::spawn(answer(jobs.clone(), delegation));
    }
}

/// Runs one delegated message as a job. The job is cancelled if its caller abandons the call.
async fn answer(jobs: Jobs, Delegation { from, to, prompt, mut answer }: Delegation) {
    let submission = Submission { prompt, sender: format!("{SENDER}{from}"), once: None };
    let (id, follower) = match jobs.submit(&to, submission).await {
        Ok(submitted) => submitted,
        Err(error) => return drop(answer.send(Err(error.to_string()))),
    };
    let job = jobs.find(&id);
    let end = tokio::select! {
        end = follower.end() => end,
        () = answer.closed() => return job.iter().for_each(|job| job.interrupt(Interruption::Cancelled)),
    };
    let text = reply::text(&job.map(|job| job.chunks()).unwrap_or_default());
    let result = match end {
        Ok(()) => Ok(text),
        Err(failure) => Err(format!("{text}\n{failure}").trim_start().to_owned()),
    };
    answer.send(result).ok();
}
