//! The daemon's side of one run, of an agent or a tool: its registration, its feeds and its work.

pub(crate) mod activity;
mod actor;
mod connections;
mod frames;
mod job;
mod output;
mod registration;
mod secrets;
mod sleep;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use actix::Addr;
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::{Stream, stream};
use purser_wire::payload::secret::Declaration;
use purser_wire::tags::{Channel, Tags};
use purser_wire::{Client, Link, Replies, Scope};
use serde_json::value::RawValue;
use tokio::sync::{oneshot, watch};
use tracing::{Span, error_span, field};

use self::activity::JobId;
pub(crate) use self::activity::Temperament;
use self::actor::{Command, RunActor};
pub(crate) use self::job::{Fragment, Outcome, Pending, Work};
use crate::bindings::Bindings;
use crate::blueprint::Blueprint;
use crate::database::Sessions;
use crate::fault::Fault;
use crate::loans::Loans;
use crate::provider::ImageRelay;
use crate::vault::{Holder, Vault};

/// How long work in flight may go on once a container is to be replaced or the daemon to exit.
pub(crate) const DRAIN: Duration = Duration::from_secs(5);

/// Deploys the dependencies that an agent's program declared, for the run with this id.
pub(crate) type Deploy =
    Box<dyn FnOnce(String, Option<Box<RawValue>>) -> LocalBoxFuture<'static, Result<(), Fault>>>;

pub(crate) struct RunSpec {
    pub(crate) images: ImageRelay,
    pub(crate) blueprint: Blueprint,
    pub(crate) temperament: Temperament,
    pub(crate) holder: Holder,
    pub(crate) bindings: Bindings,
    /// An agent has it. It is called once, whether or not a registration opens.
    pub(crate) deploy: Option<Deploy>,
    /// What answers an agent's tool calls.
    pub(crate) tools: Option<Rc<dyn purser_mcp::Server>>,
    /// What answers the asks of a tool's mounts.
    pub(crate) loans: Loans,
    /// Serves its connections to its database.
    pub(crate) database: Rc<Sessions>,
    /// Gets the server's end of each daemon connection. `None` declines them.
    pub(crate) daemon_connections: Option<Rc<dyn Fn(Link)>>,
    /// The span of the actor that owns the run.
    pub(crate) owner: Span,
}

/// What can be seen of a run from outside.
#[derive(Default)]
pub(crate) struct RunStatus {
    pub(crate) id: Option<String>,
    pub(crate) pid: Option<u32>,
    /// It has its id and takes work.
    pub(crate) is_open: bool,
    /// The key that it is queued for, and who holds that.
    pub(crate) waiting: Option<String>,
    pub(crate) declared: Declaration,
    /// Its program has been ended until the next work.
    pub(crate) is_asleep: bool,
    /// How often work has started the program again.
    pub(crate) wakes: u64,
    /// Why it ended, once every process of it is gone.
    pub(crate) ending: Option<Fault>,
    /// The program's last lines. Changes to this wake nobody.
    pub(crate) output: VecDeque<String>,
    /// It has work. Changes to this wake nobody.
    pub(crate) is_busy: bool,
}

/// The handle of one run. When the last clone goes, so does the container.
#[derive(Clone)]
pub(crate) struct Run(Arc<Handle>);

struct Handle {
    actor: Addr<RunActor>,
    scope: Scope,
    tags: Tags,
    status: watch::Receiver<RunStatus>,
    span: Span,
    jobs_submitted: AtomicU64,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let fault = crate::fault::StopReason::Removed.into();
        self.actor.do_send(Command::Stop { fault, drain: Some(Duration::ZERO) });
    }
}

impl Run {
    pub(crate) fn start(provider: &Client, vault: Vault, spec: RunSpec) -> Self {
        let (scope, events) = provider.open(spec.blueprint.request());
        let (publisher, status) = watch::channel(RunStatus::default());
        let span = error_span!(parent: &spec.owner, "run", run = field::Empty);
        let tags = Tags::run_client(spec.blueprint.kind);
        let actor = RunActor::start(spec, vault, (scope.clone(), events), publisher, span.clone());
        Self(Arc::new(Handle {
            actor,
            scope,
            tags,
            status,
            span,
            jobs_submitted: AtomicU64::new(0),
        }))
    }

    /// Queues work. Dropping what this returns gives it up.
    pub(crate) fn submit(&self, work: Work) -> Pending {
        // The actor numbers its own jobs from the other end.
        let id = JobId(self.0.jobs_submitted.fetch_add(1, Ordering::Relaxed));
        let (reply, outcome) = oneshot::channel();
        self.0.actor.do_send(Command::Submit { id, work, reply });
        Pending::new(self.0.actor.clone(), id, outcome)
    }

    /// Opens a channel that delivers no work to the program, and so needs no feed.
    pub(crate) fn open(&self, channel: Channel) -> Replies {
        self.0.scope.open(self.0.tags.request(channel, &Bytes::new()))
    }

    /// Checks that the program still answers, and ends the run if it does not.
    pub(crate) fn probe(&self) {
        self.0.actor.do_send(Command::Probe);
    }

    /// Lets a tool's program sleep when it has been unused for this long, or keeps it from that.
    pub(crate) fn allow_sleep(&self, after: Option<Duration>) {
        self.0.actor.do_send(Command::AllowSleep(after));
    }

    /// Yields when the program has been woken, until the run ends.
    pub(crate) fn wakes(&self) -> impl Stream<Item = ()> + use<> {
        stream::unfold((self.watch(), 0), async |(mut status, seen)| {
            let wakes = status.wait_for(|status| status.wakes > seen).await.ok()?.wakes;
            Some(((), (status, wakes)))
        })
    }

    /// New bindings reach the container at its next activity.
    pub(crate) fn rebind(&self, bindings: Bindings) {
        self.0.actor.do_send(Command::Rebind(bindings));
    }

    /// Lets work finish for at most `drain`, takes the rotating values back, and stops the container.
    pub(crate) fn stop(&self, why: impl Into<Fault>, drain: Option<Duration>) {
        self.0.actor.do_send(Command::Stop { fault: why.into(), drain });
    }

    /// The same for a tool whose first listing is not over. That is no reason to wait, but a call
    /// that has gone out beside it is.
    pub(crate) fn stop_undeployed(&self, why: impl Into<Fault>, drain: Duration) {
        self.0.actor.do_send(Command::StopUndeployed { fault: why.into(), drain });
    }

    pub(crate) fn status(&self) -> watch::Ref<'_, RunStatus> {
        self.0.status.borrow()
    }

    pub(crate) fn watch(&self) -> watch::Receiver<RunStatus> {
        self.0.status.clone()
    }

    /// Waits for the id, or for the reason why there is none.
    pub(crate) fn opened(&self) -> impl Future<Output = Result<(), Fault>> + use<> {
        let ending = self.ending_unless(|status| status.is_open);
        async { ending.await.map_or(Ok(()), Err) }
    }

    pub(crate) fn ended(&self) -> impl Future<Output = Fault> + use<> {
        let ending = self.ending_unless(|_| false);
        async { ending.await.unwrap_or_else(|| crate::fault::Cause::LinkLost.into()) }
    }

    fn ending_unless(
        &self,
        reached: fn(&RunStatus) -> bool,
    ) -> impl Future<Output = Option<Fault>> + use<> {
        let mut status = self.watch();
        async move {
            let status =
                status.wait_for(|status| reached(status) || status.ending.is_some()).await.ok()?;
            status.ending.clone().filter(|_| !reached(&status))
        }
    }

    /// The owner's span, with the run's id.
    pub(crate) fn span(&self) -> &Span {
        &self.0.span
    }
}

impl PartialEq for Run {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
