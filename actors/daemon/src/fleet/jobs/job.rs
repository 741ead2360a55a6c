//! A job that has not ended, as those who follow or cancel it see it.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use purser_wire::payload::Failure;
use tokio::sync::{SetOnce, mpsc};
use tokio::time::timeout;

use super::outcome::Interruption;
use super::reply::{self, Reply};
use crate::base::job::{JobEnd, RawChunk, Transcript};
use crate::fleet::agent::Agent;

/// How long a follower goes without a chunk before it checks what the job is waiting for.
const WAIT_REPORTS: Duration = Duration::from_millis(250);

const EARLIER: &str = "an earlier message to finish; `purser jobs` lists them";

pub(super) struct Job {
    pub(super) id: String,
    pub(super) agent: Agent,
    pub(super) is_running: Cell<bool>,
    /// The disk that refuses to store its state, with that disk's error.
    pub(super) stalled: RefCell<Option<String>>,
    pub(super) interruption: SetOnce<Interruption>,
    reply: RefCell<Reply>,
    followers: RefCell<Vec<mpsc::UnboundedSender<Step>>>,
    /// Set once the end is on disk.
    pub(super) end: OnceCell<JobEnd>,
}

pub(crate) enum Step {
    /// The job takes its next chunk only when every follower has dropped this chunk's [`Unread`].
    Chunk(RawChunk, Option<Unread>),
    /// An error if the job did not end as `Done`.
    End(Result<(), Failure>),
}

pub(crate) type Unread = mpsc::Sender<()>;

impl Job {
    pub(super) fn new(id: String, agent: Agent, is_running: bool) -> Rc<Self> {
        Rc::new(Self {
            id,
            agent,
            is_running: Cell::new(is_running),
            stalled: RefCell::default(),
            interruption: SetOnce::new(),
            reply: RefCell::default(),
            followers: RefCell::default(),
            end: OnceCell::new(),
        })
    }

    /// Only the first reason is kept.
    pub(super) fn interrupt(&self, why: Interruption) {
        self.interruption.set(why).ok();
    }

    pub(super) fn follow(self: &Rc<Self>) -> Follower {
        let (sender, follower) = Follower::new(self.chunks(), Some(self.clone()));
        let mut followers = self.followers.borrow_mut();
        followers.retain(|follower| !follower.is_closed());
        followers.push(sender);
        follower
    }

    pub(super) fn chunks(&self) -> Vec<RawChunk> {
        self.reply.borrow().chunks()
    }

    /// Keeps a chunk and gives it to the followers. The future waits until they have all read it, so
    /// a slow reader slows the agent down and misses nothing.
    pub(super) async fn show(&self, chunk: Bytes) {
        let Ok(chunk) = serde_json::from_slice::<RawChunk>(&chunk) else { return };
        self.reply.borrow_mut().push(chunk.clone());
        let (unread, mut all_read) = mpsc::channel(1);
        let step = || Step::Chunk(chunk.clone(), Some(unread.clone()));
        self.followers.borrow_mut().retain(|follower| follower.send(step()).is_ok());
        drop(unread);
        tokio::select! {
            _ = all_read.recv() => {}
            _ = self.interruption.wait() => {}
        }
    }

    pub(super) fn finish(&self, end: JobEnd) {
        let end = self.end.get_or_init(|| end);
        for follower in self.followers.take() {
            follower.send(Step::End(end.failure.clone().map_or(Ok(()), Err))).ok();
        }
    }

    fn waiting(&self) -> Option<String> {
        let earlier = || (!self.is_running.get()).then(|| EARLIER.to_owned());
        self.stalled.borrow().clone().or_else(|| self.agent.waiting()).or_else(earlier)
    }
}

/// Reads a job's reply from its start, and then its end.
pub(crate) struct Follower {
    steps: mpsc::UnboundedReceiver<Step>,
    job: Option<Rc<Job>>,
    reported: Option<String>,
}

impl Follower {
    fn new(so_far: Vec<RawChunk>, job: Option<Rc<Job>>) -> (mpsc::UnboundedSender<Step>, Self) {
        let (sender, steps) = mpsc::unbounded_channel();
        so_far.into_iter().for_each(|chunk| drop(sender.send(Step::Chunk(chunk, None))));
        (sender, Self { steps, job, reported: None })
    }

    pub(crate) fn of_ended(Transcript { chunks, failure }: Transcript) -> Self {
        let (sender, follower) = Self::new(chunks, None);
        sender.send(Step::End(failure.map_or(Ok(()), Err))).ok();
        follower
    }

    /// The next step. While the job waits, this yields a notification that says what it waits for.
    pub(crate) async fn next(&mut self) -> Step {
        loop {
            if let Ok(step) = timeout(WAIT_REPORTS, self.steps.recv()).await {
                return step.unwrap_or_else(|| Step::End(Err(Failure::missing())));
            }
            if let Some(waiting) = self.job.as_ref().and_then(|job| job.waiting())
                && self.reported.as_ref() != Some(&waiting)
            {
                let note = reply::note("waiting", format_args!("waiting for {waiting}"));
                self.reported = Some(waiting);
                return Step::Chunk(note, None);
            }
        }
    }

    /// Skips the reply.
    pub(crate) async fn end(mut self) -> Result<(), Failure> {
        loop {
            if let Step::End(end) = self.next().await {
                return end;
            }
        }
    }
}
