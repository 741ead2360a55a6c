//! Every message to an agent is a job, which is stored before it is acknowledged. This module keeps
//! each agent's queue, and [`runner`] has one job's states.

mod delegation;
mod job;
mod outcome;
mod queue;
pub(crate) mod reply;
mod runner;
pub(super) mod schedules;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{mpsc, watch};

use self::job::Job;
pub(crate) use self::job::{Follower, Step};
use self::outcome::Interruption;
pub(crate) use self::queue::{JobCounts, Turn};
use self::queue::{MAX_BYTES, MAX_JOBS, Queue, SOLE};
use self::runner::Runner;
use crate::base::config::AgentName;
use crate::base::job::{JobRow, JobState, Prompt, Transcript};
use crate::base::store::{Added, Once, Store, StoreError, random};
use crate::fleet::agent::{Agent, MessageError};
use crate::fleet::toolbox::Delegation;
use crate::run::fault::StopReason;

/// How long an exit waits for the last jobs' ends to be stored.
const LAST_WRITES: Duration = Duration::from_secs(1);

pub(crate) struct Submission {
    pub(crate) prompt: Prompt,
    /// As in [`JobRow::sender`].
    pub(crate) sender: String,
    pub(crate) once: Option<Once>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SubmitError {
    #[error("agent {0} {why}", why = MessageError::Outside)]
    Outside(AgentName),
    #[error("agent {0} takes no messages, because it is being removed or the daemon is stopping")]
    Closed(AgentName),
    #[error(
        "agent {0} has {MAX_JOBS} unfinished jobs, or {size} MiB of messages, which is the limit; wait for some, or use `purser jobs cancel`",
        size = MAX_BYTES >> 20
    )]
    Full(AgentName),
    #[error("this `Idempotency-Key` was used for another message; use a new key for each message")]
    Conflict,
    #[error(transparent)]
    Store(#[from] StoreError),
}

#[derive(Clone)]
pub(crate) struct Jobs(Rc<Inner>);

struct Inner {
    store: Store,
    queues: RefCell<HashMap<AgentName, Rc<Queue>>>,
    unfinished: RefCell<HashMap<String, Rc<Job>>>,
    /// Each job's task holds a receiver, so that `flush` can wait until all have ended.
    tasks: watch::Sender<()>,
    delegations: mpsc::UnboundedSender<Delegation>,
}

impl Jobs {
    pub(super) fn start(store: Store) -> Self {
        let (delegations, inbox) = mpsc::unbounded_channel();
        let (queues, unfinished, tasks) = Default::default();
        let jobs = Self(Rc::new(Inner { store, queues, unfinished, tasks, delegations }));
        actix::spawn(delegation::serve(jobs.clone(), inbox));
        jobs
    }

    pub(super) fn delegations(&self) -> mpsc::UnboundedSender<Delegation> {
        self.0.delegations.clone()
    }

    /// The queued jobs of an agent that is not among these are cancelled.
    pub(super) fn set_agents(&self, agents: Vec<Agent>) {
        let mut removed = self.0.queues.take();
        let queues = agents.into_iter().map(|agent| {
            (agent.name.clone(), removed.remove(&agent.name).unwrap_or_else(|| Queue::new(agent)))
        });
        self.0.queues.replace(queues.collect());
        removed.keys().for_each(|agent| drop(self.cancel_queued(agent, StopReason::Removed)));
    }

    /// Takes over the last daemon's jobs. Those that were running are interrupted.
    pub(super) fn resume(&self, jobs: Vec<(JobRow, usize)>) {
        let mut ends = Vec::new();
        for (JobRow { id, agent, state, sender, .. }, size) in jobs {
            let end = match (state, self.0.queues.borrow().get(&*agent)) {
                // The agent's call that waited for this job's reply ended with the last daemon.
                (JobState::Queued, _) if sender.starts_with(delegation::SENDER) => {
                    Interruption::Cancelled.end(&agent)
                }
                (JobState::Queued, Some(queue)) => {
                    let runner = self.runner(queue, id, size, false);
                    self.0
                        .unfinished
                        .borrow_mut()
                        .insert(runner.job.id.clone(), runner.job.clone());
                    actix::spawn(self.clone().run(runner, None));
                    continue;
                }
                (JobState::Queued, None) => Interruption::Stopped(StopReason::Removed).end(&agent),
                _ => outcome::of_dead_daemon(),
            };
            runner::log_end(&agent, &id, &end);
            if let Some(queue) = self.0.queues.borrow().get(&*agent) {
                queue.count_end(end.state);
            }
            ends.push((id, end));
        }
        // If this fails, the next daemon ends the jobs in the same way.
        drop(self.0.store.run(move |tables| tables.end_jobs(&ends)));
    }

    /// Returns the job's id once the job is on disk. The job goes on even if its follower is dropped,
    /// or this future is dropped after its first poll.
    pub(crate) async fn submit(
        &self,
        agent: &AgentName,
        submission: Submission,
    ) -> Result<(String, Follower), SubmitError> {
        let closed = || SubmitError::Closed(agent.clone());
        let queue = self.0.queues.borrow().get(agent).cloned();
        let queue = queue.filter(|queue| !queue.is_closed()).ok_or_else(closed)?;
        if queue.agent.plan().is_outside() {
            return Err(SubmitError::Outside(agent.clone()));
        }
        if !queue.has_room_for(submission.prompt.text.len()) {
            return Err(SubmitError::Full(agent.clone()));
        }
        let (id, follower) = match actix::spawn(self.add(&queue, submission)).await {
            Ok(added) => added?,
            Err(_) => return Err(closed()),
        };
        match follower {
            Some(follower) => Ok((id, follower)),
            None => Ok((id.clone(), self.follow(&id).await?.ok_or(SubmitError::Conflict)?)),
        }
    }

    /// Stores and starts a job. If an earlier job has the same key, returns its id and no follower.
    fn add(
        &self,
        queue: &Rc<Queue>,
        Submission { prompt, sender, once }: Submission,
    ) -> impl Future<Output = Result<(String, Option<Follower>), SubmitError>> + use<> {
        // A job that can start at once is stored as running, which saves it a write.
        let (id, turn) = (hex::encode(random::<6>()), queue.turn_now(queue.share_of_job()));
        let runner = self.runner(queue, id.clone(), prompt.text.len(), turn.is_some());
        let row = JobRow {
            id: id.clone(),
            agent: queue.agent.name.to_string(),
            state: if turn.is_some() { JobState::Running } else { JobState::Queued },
            exit: None,
            queued_at: Timestamp::now(),
            ended_at: None,
            sender,
        };
        let (jobs, started) = (self.clone(), turn.map(|turn| (turn, prompt.clone())));
        self.0.unfinished.borrow_mut().insert(id.clone(), runner.job.clone());
        let added = self.0.store.run(move |tables| tables.add_job(&row, &prompt, once.as_ref()));
        async move {
            let earlier = match added.await {
                Ok(Added::New) => {
                    let follower = runner.job.follow();
                    actix::spawn(jobs.run(runner, started));
                    return Ok((id, Some(follower)));
                }
                Ok(Added::Earlier(id)) => Ok((id, None)),
                Ok(Added::Conflict) => Err(SubmitError::Conflict),
                Err(error) => Err(error.into()),
            };
            jobs.0.unfinished.borrow_mut().remove(&id);
            earlier
        }
    }

    fn runner(&self, queue: &Rc<Queue>, id: String, size: usize, is_running: bool) -> Runner {
        let job = Job::new(id, queue.agent.clone(), is_running);
        Runner { store: self.0.store.clone(), job, place: queue.enter(size) }
    }

    async fn run(self, runner: Runner, started: Option<(Turn, Prompt)>) {
        let _task = self.0.tasks.subscribe();
        runner.run(started).await;
        if runner.job.end.get().is_some() {
            self.0.unfinished.borrow_mut().remove(&runner.job.id);
        }
    }

    fn find(&self, id: &str) -> Option<Rc<Job>> {
        self.0.unfinished.borrow().get(id).cloned()
    }

    /// `None` if there is no such job.
    pub(crate) async fn follow(&self, id: &str) -> Result<Option<Follower>, StoreError> {
        if let Some(job) = self.find(id) {
            return Ok(Some(job.follow()));
        }
        Ok(stored(&self.0.store, id).await?.map(|(_, transcript)| Follower::of_ended(transcript)))
    }

    /// A job's row, and its reply so far.
    pub(crate) async fn get(&self, id: &str) -> Result<Option<(JobRow, Transcript)>, StoreError> {
        let job = self.find(id);
        let mut found = stored(&self.0.store, id).await?;
        if let (Some(job), Some((_, transcript))) = (job, &mut found) {
            transcript.chunks = job.chunks();
        }
        Ok(found)
    }

    /// Cancels the job, and returns once it has ended for any reason.
    pub(crate) async fn cancel(&self, id: &str) {
        if let Some(job) = self.find(id) {
            job.interrupt(Interruption::Cancelled);
            job.follow().end().await.ok();
        }
    }

    /// A turn in which none of the agent's jobs runs. Without `may_wait`, `None` unless such a turn is
    /// free now.
    pub(crate) async fn sole_turn(&self, agent: &AgentName, may_wait: bool) -> Option<Turn> {
        let queue = self.0.queues.borrow().get(agent).cloned()?;
        if may_wait { queue.turn(SOLE).await } else { queue.turn_now(SOLE) }
    }

    /// Cancels the agent's queued jobs at once. The future only waits until that is on disk, after
    /// which no later daemon runs them. All are stored in one write, since a write for each job would
    /// keep the vault waiting. If that write fails, each job still stores its own end.
    pub(crate) fn cancel_queued(
        &self,
        agent: &AgentName,
        reason: StopReason,
    ) -> impl Future<Output = Result<(), StoreError>> + use<> {
        let (jobs, why) = (self.0.unfinished.borrow(), Interruption::Stopped(reason));
        let queued = jobs.values().filter(|job| job.agent.name == *agent && !job.is_running.get());
        let mut ends = Vec::new();
        for job in queued {
            job.interrupt(why);
            ends.push((job.id.clone(), why.end(agent)));
        }
        self.0
            .store
            .run(move |tables| if ends.is_empty() { Ok(()) } else { tables.end_jobs(&ends) })
    }

    /// An agent's counts, and how many unfinished jobs it has.
    pub(crate) fn counts(&self, agent: &AgentName) -> Option<(JobCounts, usize)> {
        self.0.queues.borrow().get(agent).map(|it| (it.counts.borrow().clone(), it.unfinished()))
    }

    /// No more jobs are taken or started. Queued ones stay in the store for the next daemon.
    pub(super) fn close(&self) {
        self.0.queues.borrow().values().for_each(|queue| queue.close());
    }

    /// Waits briefly for the last jobs' ends to be stored. Call it once the agents have stopped.
    pub(super) async fn flush(&self) {
        tokio::time::timeout(LAST_WRITES, self.0.tasks.closed()).await.ok();
    }
}

/// A job as the store has it.
pub(crate) async fn stored(
    store: &Store,
    id: &str,
) -> Result<Option<(JobRow, Transcript)>, StoreError> {
    let id = id.to_owned();
    store.run(move |tables| tables.job(&id)).await
}
