//! One job's life, from the moment it is stored.
//!
//! ```text
//!            its turn            its loop ends, or it is ended
//!   queued ───────────► running ───────────────────────────────► done, failed, cancelled,
//!     │  ▲                 │                                     or interrupted
//!     │  └─────────────────┘ the daemon stopped before the program saw it
//!     └──────────────────────────────────────────────────────────► cancelled
//! ```
//!
//! Each state is on disk before it takes effect. So a job that the store has as queued has never
//! reached a program, and no job runs twice.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use purser_wire::payload::agent::Message;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::{info, warn};

use super::job::Job;
use super::outcome::{self, Interruption};
use super::queue::{Place, Turn};
use crate::base::job::{JobEnd, JobState, Prompt, Transcript};
use crate::base::store::{RETRY_AFTER, Store, StoreError, Tables};

pub(super) struct Runner {
    pub(super) store: Store,
    pub(super) job: Rc<Job>,
    pub(super) place: Place,
}

impl Runner {
    /// `started` is for a job that was stored as running.
    pub(super) async fn run(&self, started: Option<(Turn, Prompt)>) {
        let Job { id, agent, interruption, .. } = &*self.job;
        let (turn, prompt) = match started {
            Some((turn, prompt)) => (turn, Ok(prompt)),
            None => tokio::select! {
                biased;
                why = interruption.wait() => return self.end(why.end(&agent.name)).await,
                turn = self.place.queue.turn(self.place.queue.share_of_job()) => match turn {
                    Some(turn) => (turn, self.start().await),
                    None => return,
                },
            },
        };
        self.place.queue.counts.borrow_mut().started += 1;
        info!(actor = "job", agent = %agent.name, job = id, "started");
        let end = match prompt {
            Ok(prompt) => self.deliver(prompt).await,
            Err(error) => Some(JobEnd::new(JobState::Failed, error)),
        };
        match end {
            Some(end) => self.end(end).await,
            None => self.set_state(JobState::Queued).await,
        }
        // The end is stored first, so that a stock agent never has two running jobs.
        drop(turn);
    }

    async fn start(&self) -> Result<Prompt, StoreError> {
        self.set_state(JobState::Running).await;
        let id = self.job.id.clone();
        self.store.run(move |tables| tables.job_prompt(&id)).await
    }

    async fn set_state(&self, state: JobState) {
        self.job.is_running.set(state == JobState::Running);
        self.write(move |tables, id| tables.set_job_state(id, state)).await;
    }

    async fn deliver(&self, Prompt { text, is_new }: Prompt) -> Option<JobEnd> {
        let Job { id, agent, interruption, .. } = &*self.job;
        let message = Message::text(id.clone(), &text).starting_anew(is_new);
        drop(text);
        // The timeout starts when the message is sent, so the agent's start and any wait for a secret
        // do not count.
        let interrupt = async |sent: oneshot::Receiver<()>| {
            let timed_out = async {
                sent.await.ok()?;
                let limit = agent.plan().config.timeout;
                OptionFuture::from(limit.map(sleep)).await.and(limit)
            };
            tokio::select! {
                _ = interruption.wait() => {}
                Some(limit) = timed_out => self.job.interrupt(Interruption::TimedOut(limit)),
            }
        };
        let delivered = agent.message(message, async |it| self.job.show(it).await, interrupt).await;
        outcome::of_delivery(&agent.name, delivered, interruption.get().copied())
    }

    async fn end(&self, end: JobEnd) {
        let transcript = Transcript { chunks: self.job.chunks(), failure: end.failure.clone() };
        let stored = Arc::new((end.clone(), transcript));
        self.write(move |tables, id| tables.end_job(id, &stored.0, &stored.1)).await;
        self.place.queue.count_end(end.state);
        log_end(&self.job.agent.name, &self.job.id, &end);
        self.job.finish(end);
    }

    /// Retries the write until it succeeds.
    async fn write(
        &self,
        change: impl Fn(&mut Tables, &str) -> Result<(), StoreError> + Clone + Send + 'static,
    ) {
        let Job { id, agent, stalled, .. } = &*self.job;
        loop {
            let (change, job) = (change.clone(), id.clone());
            let Err(error) = self.store.run(move |tables| change(tables, &job)).await else {
                return drop(stalled.take());
            };
            let disk = self.store.describe_stall(&error);
            if stalled.replace(Some(disk.clone())).is_none() {
                warn!(actor = "job", agent = %agent.name, job = id, "waiting for {disk}");
            }
            sleep(RETRY_AFTER).await;
        }
    }
}

pub(super) fn log_end(agent: &str, job: &str, JobEnd { state, failure, .. }: &JobEnd) {
    // Log only the first line. The others quote the program's output, which is in the log already.
    let failure = failure.as_ref().map(ToString::to_string).unwrap_or_default();
    let why = failure.lines().next().unwrap_or_default();
    match state {
        JobState::Done => info!(actor = "job", agent, job, "{state}"),
        JobState::Cancelled => info!(actor = "job", agent, job, "{state}: {why}"),
        _ => warn!(actor = "job", agent, job, "{state}: {why}"),
    }
}
