//! `jobs.*`, which only the operator may call. Ended jobs can be read when no daemon is up.

use purser_wire::Events;
use purser_wire::payload::Failure;

use super::{Call, agents, disconnected};
use crate::base::job::{JobRow, JobState, Prompt};
use crate::base::store::{RETRY_AFTER, Store};
use crate::doors::api::USAGE;
use crate::doors::api::methods::*;
use crate::fleet::Fleet;
use crate::fleet::jobs::{self, Follower, Step, Submission, SubmitError, reply};

pub(super) async fn answer(
    store: &Store,
    fleet: Option<&Fleet>,
    call: Call<'_>,
    events: Events,
) -> Result<(), Failure> {
    let answer = async {
        match (call.method, fleet) {
            (JobsList::NAME, _) => list(store, fleet, call).await,
            (JobsWait::NAME, _) => wait(store, fleet, call).await,
            (JobsSubmit::NAME, Some(fleet)) => submit(store, fleet, call).await,
            (JobsCancel::NAME, Some(fleet)) => {
                let JobsCancel { id } = call.params()?;
                fleet.jobs().cancel(&id).await;
                let (row, _) = jobs::stored(store, &id).await?.ok_or_else(|| unknown(&id))?;
                call.respond::<JobsCancel>([row])
            }
            _ => Err(call.unknown()),
        }
    };
    tokio::select! {
        biased;
        answered = answer => answered,
        () = disconnected(events) => Ok(()),
    }
}

async fn list(store: &Store, fleet: Option<&Fleet>, call: Call<'_>) -> Result<(), Failure> {
    let JobsList { agent, limit } = call.params()?;
    let name = agent.clone();
    let mut rows = store.run(move |tables| tables.jobs(name.as_deref(), limit)).await?;
    match (fleet, agent) {
        // The jobs of an agent that has been removed can still be listed.
        (Some(fleet), Some(agent)) if rows.is_empty() => drop(agents::find(fleet, &agent)?),
        (Some(_), _) => {}
        (None, _) => rows.iter_mut().for_each(interrupt_if_running),
    }
    call.respond::<JobsList>(rows.chunks(1000).map(<[_]>::to_vec))
}

/// With no daemon up, a job that is stored as running was interrupted. The next daemon stores that
/// state.
fn interrupt_if_running(job: &mut JobRow) {
    if job.state == JobState::Running {
        job.state = JobState::Interrupted;
    }
}

async fn wait(store: &Store, fleet: Option<&Fleet>, call: Call<'_>) -> Result<(), Failure> {
    let JobsWait { id } = call.params()?;
    let follower = match fleet {
        Some(fleet) => fleet.jobs().follow(&id).await?,
        None => match jobs::stored(store, &id).await? {
            Some((JobRow { ended_at: None, .. }, _)) => {
                let why = format!("no daemon is up to end job {id}; start one with `purser up`");
                return Err(Failure::new("closed", why));
            }
            ended => ended.map(|(_, transcript)| Follower::of_ended(transcript)),
        },
    };
    stream(follower.ok_or_else(|| unknown(&id))?, call).await
}

/// If the disk refuses the job, this retries until it is stored, unless the sender set `detach`.
async fn submit(store: &Store, fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    let JobsSubmit { agent, text, new, detach } = call.params()?;
    let (agent, prompt) = (agents::find(fleet, &agent)?, Prompt { text: text.into(), is_new: new });
    let mut is_reported = false;
    let (id, follower) = loop {
        let submission =
            Submission { prompt: prompt.clone(), sender: "operator".to_owned(), once: None };
        match fleet.jobs().submit(&agent.name, submission).await {
            Err(SubmitError::Store(error)) if !detach => {
                let disk = store.describe_stall(&error);
                let note = reply::note("waiting", format_args!("waiting for {disk}"));
                call.respond::<JobsSubmit>((!is_reported).then_some(JobEvent::Chunk(note)))?;
                is_reported = true;
                tokio::time::sleep(RETRY_AFTER).await;
            }
            submitted => break submitted?,
        }
    };
    drop(prompt);
    call.drop_params();
    call.respond::<JobsSubmit>([JobEvent::Stored(id)])?;
    if detach { Ok(()) } else { stream(follower, call).await }
}

async fn stream(mut follower: Follower, call: Call<'_>) -> Result<(), Failure> {
    loop {
        match follower.next().await {
            Step::Chunk(chunk, _unread) => {
                call.respond::<JobsWait>([JobEvent::Chunk(chunk)])?;
                call.scope.flushed().await;
            }
            Step::End(end) => return end,
        }
    }
}

fn unknown(id: &str) -> Failure {
    let advice = "`purser jobs` lists them, and the oldest are deleted";
    Failure::new(USAGE, format_args!("there is no job {id:?}; {advice}"))
}

impl From<SubmitError> for Failure {
    fn from(error: SubmitError) -> Self {
        let kind = match error {
            SubmitError::Outside(_) | SubmitError::Conflict => USAGE,
            SubmitError::Closed(_) => "closed",
            SubmitError::Full(_) => "busy",
            SubmitError::Store(_) => "store",
        };
        Self::new(kind, error)
    }
}
