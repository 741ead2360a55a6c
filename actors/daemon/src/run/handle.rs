//! How an owner talks to its run.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext};
use futures_util::{Stream, StreamExt, stream};
use purser_wire::payload::exec::ExecId;
use purser_wire::payload::redirect::Redirect;
use purser_wire::payload::{Failure, json, outcome};
use purser_wire::tags::{Channel, Tags};
use purser_wire::{Events, Replies, Scope};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::actor::{Command, RunActor};
use super::machine::{Event, Outcome, WorkId};
use super::status::RunStatus;
use super::work::Work;
use crate::base::published::Subscriber;
use crate::resources::bindings::Bindings;
use crate::run::fault::{Cause, Fault, StopReason};

/// The handle of one run. Dropping the last clone stops the container.
#[derive(Clone)]
pub(crate) struct Run(Arc<Handle>);

struct Handle {
    actor: Addr<RunActor>,
    scope: Scope,
    tags: Tags,
    status: Subscriber<RunStatus>,
    span: Span,
    items_submitted: AtomicU64,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let stop = Event::Stop { why: StopReason::Removed.into(), drain: Some(Duration::ZERO) };
        self.actor.do_send(Command::Report(stop));
    }
}

impl Run {
    pub(super) fn start(actor: RunActor, events: Events) -> Self {
        Self(Arc::new(Handle {
            scope: actor.scope.clone(),
            tags: actor.tags,
            status: actor.status.subscribe(),
            span: actor.span.clone(),
            items_submitted: AtomicU64::new(0),
            actor: RunActor::create(|ctx| {
                ctx.add_stream(events);
                actor
            }),
        }))
    }

    /// Queues work. Dropping the result cancels it.
    pub(crate) fn submit(&self, work: Work) -> Pending {
        let id = WorkId(self.0.items_submitted.fetch_add(1, Ordering::Relaxed));
        let (reply, outcome) = oneshot::channel();
        self.0.actor.do_send(Command::Submit(id, work, reply));
        Pending { run: self.0.actor.clone(), id, outcome }
    }

    /// Opens a channel that delivers no work to the program, and so needs no feed.
    pub(crate) fn open(&self, channel: Channel, body: &[u8]) -> Replies {
        self.0.scope.open(self.0.tags.request(channel, body))
    }

    /// Waits until the container is awake and has its secrets, and keeps it in that state for this
    /// exec.
    pub(crate) async fn hold(&self, exec: ExecId) -> Result<Hold, Outcome> {
        let begun = CancellationToken::new();
        let mut pending = self.submit(Work::Hold { exec, begun: begun.clone() });
        tokio::select! {
            biased;
            outcome = &mut pending.outcome => return Err(outcome.unwrap_or(Outcome::Undelivered)),
            () = begun.cancelled() => {}
        }
        Ok(Hold(pending))
    }

    /// Sends a sign-in's redirect to the program, as a GET on the container's loopback. Returns the
    /// HTTP status of the answer.
    pub(crate) async fn redirect(&self, redirect: &Redirect) -> Result<u16, Failure> {
        let answer = self.open(Channel::Redirect, &json(redirect));
        let unserved =
            || Failure::new("program", "its container has ended, or its provider is too old");
        let status = outcome::decode(&answer.one().await.map_err(|_| unserved())?)?;
        serde_json::from_slice(&status).map_err(|_| unserved())
    }

    /// Checks that the program still answers, and ends the run if it does not.
    pub(crate) fn probe(&self) {
        self.report(Event::Probe);
    }

    /// Lets a tool's program sleep when it has been unused for this long. `None` keeps it awake.
    pub(crate) fn allow_sleep(&self, after: Option<Duration>) {
        self.report(Event::AllowSleep(after));
    }

    /// Yields when the program has been woken, until the run ends.
    pub(crate) fn wakes(&self) -> impl Stream<Item = ()> + use<> {
        stream::unfold((self.watch(), 0), async |(mut status, seen)| {
            let wakes = status.find(|status| Some(status.wakes).filter(|&it| it > seen)).await?;
            Some(((), (status, wakes)))
        })
    }

    /// The program's last lines, and then each that it prints. A slow reader misses some.
    pub(crate) fn output(&self) -> impl Stream<Item = String> + use<> {
        let (last, later) = loop {
            let status = self.status();
            let later = status.follow_output();
            // Retry if the status changed meanwhile, or a line could be in neither the snapshot nor the
            // stream.
            if Arc::ptr_eq(&status, &self.status()) {
                break (status.output.clone(), later);
            }
        };
        let later = stream::unfold(later, async |mut later| match later.recv().await {
            Err(RecvError::Closed) => None,
            line => Some((stream::iter(line), later)),
        });
        stream::iter(last).chain(later.flatten())
    }

    /// New bindings reach the container at its next activity.
    pub(crate) fn rebind(&self, bindings: Bindings) {
        self.0.actor.do_send(Command::Rebind(bindings));
    }

    /// Lets work finish for at most `drain`, takes the rotating values back, and stops the container.
    pub(crate) fn stop(&self, why: impl Into<Fault>, drain: Option<Duration>) {
        self.report(Event::Stop { why: why.into(), drain });
    }

    fn report(&self, event: Event) {
        self.0.actor.do_send(Command::Report(event));
    }

    pub(crate) fn status(&self) -> Arc<RunStatus> {
        self.0.status.get()
    }

    pub(crate) fn watch(&self) -> Subscriber<RunStatus> {
        self.0.status.clone()
    }

    /// Waits until the run has its id and takes work. The error says why it ended before that.
    pub(crate) fn opened(&self) -> impl Future<Output = Result<(), Fault>> + use<> {
        let ending = self.ending_unless(|status| status.is_open);
        async { ending.await.map_or(Ok(()), Err) }
    }

    pub(crate) fn ended(&self) -> impl Future<Output = Fault> + use<> {
        let ending = self.ending_unless(|_| false);
        async { ending.await.unwrap_or_else(|| Cause::LinkLost.into()) }
    }

    fn ending_unless(
        &self,
        reached: fn(&RunStatus) -> bool,
    ) -> impl Future<Output = Option<Fault>> + use<> {
        let mut status = self.watch();
        async move {
            status
                .find(|it| if reached(it) { Some(None) } else { it.ending.clone().map(Some) })
                .await?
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

/// Keeps a container awake and fed for an exec. Dropping it ends the hold, once the exec's command has
/// ended.
pub(crate) struct Hold(Pending);

impl Hold {
    /// Ends the hold, and waits for that.
    pub(crate) async fn release(mut self) {
        self.0.run.do_send(Command::Release(self.0.id));
        (&mut self.0.outcome).await.ok();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.run.do_send(Command::Release(self.0.id));
    }
}

/// Work that has been submitted. Dropping it before its outcome abandons the work.
pub(crate) struct Pending {
    run: Addr<RunActor>,
    id: WorkId,
    outcome: oneshot::Receiver<Outcome>,
}

impl Pending {
    /// A future that, once it is polled, withdraws the message or ends its processes. It gives
    /// `false` if the proxy could do neither.
    pub(crate) fn interrupter(&self) -> impl Future<Output = bool> + use<> {
        let (run, id) = (self.run.clone(), self.id);
        async move {
            let (reply, answers) = oneshot::channel();
            run.do_send(Command::Interrupt(id, reply));
            let Ok(answers) = answers.await else { return true };
            answers.one().await.is_ok_and(|answer| answer.first() == Some(&0))
        }
    }

    /// When this returns a result, any rotation that the work caused is on disk.
    pub(crate) async fn outcome(mut self) -> Outcome {
        // The actor answers every work item that it takes, so an error means that it had already stopped.
        (&mut self.outcome).await.unwrap_or(Outcome::Undelivered)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.outcome.is_terminated() {
            self.run.do_send(Command::Report(Event::Abandoned(self.id)));
        }
    }
}
