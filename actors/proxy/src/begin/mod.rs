//! The Begin actor, which serves a begin scope from Begun to its finish. It reports events to
//! [`Machine`] and performs the actions that the machine returns.

mod barrier;
mod exchanges;
mod execs;
mod info;
mod messages;
mod redirect;
mod secrets;
mod settle;

use std::collections::HashMap;
use std::rc::Rc;

use actix::prelude::*;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use purser_mcp::Questions;
use purser_proxy::rules::{Action, Machine, Takes, Work};
use purser_wire::payload::begin::BeginResponse;
use purser_wire::payload::secret::Mode;
use purser_wire::payload::{Kind, outcome};
use purser_wire::tags::{Channel, Tags};
use purser_wire::{Event, Events, Incoming, IncomingId, Responder, Scope, Signal};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub(crate) use self::barrier::{Barrier, Connection};
use self::exchanges::OpenExchange;
use self::execs::OpenHold;
use self::messages::{Loop, OpenMessage};
use self::secrets::OpenFeed;
use crate::exec::Execs;
use crate::loopback::{Halves, Loopback};
use crate::process::{Exit, REAP_DELAY};
use crate::program::Program;

/// The container's exit status when a collect failed while the program was still running.
const COLLECT_FAILED: u8 = 1;

pub(crate) struct Begin {
    kind: Kind,
    scope: Scope,
    program: Program,
    halves: Rc<Halves>,
    barrier: Barrier,
    rotating: usize,
    machine: Machine<IncomingId>,
    exchanges: HashMap<IncomingId, OpenExchange>,
    questions: Questions,
    messages: HashMap<IncomingId, OpenMessage>,
    execs: Rc<Execs>,
    holds: HashMap<IncomingId, OpenHold>,
    feeds: HashMap<IncomingId, OpenFeed>,
    checkpoints: HashMap<IncomingId, Responder>,
    /// Resolves once the latest Active is on the link.
    active_sent: Shared<BoxFuture<'static, ()>>,
    /// Resolves with `true` once the client has stored the latest checkpoint, or with `false` if
    /// the link closed.
    stored: Shared<BoxFuture<'static, bool>>,
    /// The task of the latest [`Action::Settle`].
    settling: Option<JoinHandle<()>>,
    /// Cancelled when the proxy starts to end the program for a stop.
    stopping: CancellationToken,
    latest_loop: Loop,
    status: Option<oneshot::Sender<u8>>,
}

/// A closure that a spawned task sends to the actor, to be run with the task's result.
///
/// The actor uses tasks and messages instead of its own futures, because actix polls all of an
/// actor's futures whenever one of them wakes.
struct Then(Box<Step>);

type Step = dyn FnOnce(&mut Begin, &mut Context<Begin>) + Send;

impl actix::Message for Then {
    type Result = ();
}

impl Begin {
    /// Serves the scope, and returns the container's status unless the link ended first.
    pub(crate) async fn run(
        kind: Kind,
        scope: Scope,
        events: Events,
        program: Program,
        loopback: &Loopback,
    ) -> Option<u8> {
        let work = Work::of(kind, program.is_stock);
        let takes = Takes::of(&program.declaration, program.is_stock);
        let rotating = program.declaration.values().filter(|it| **it == Mode::Rotating).count();
        let (status, finished) = oneshot::channel();
        Self::create(|ctx| {
            ctx.add_stream(events);
            if rotating > 0 {
                loopback.barrier.guard(ctx.address());
            }
            Self {
                kind,
                scope,
                program,
                halves: loopback.halves.clone(),
                barrier: loopback.barrier.clone(),
                rotating,
                settling: None,
                stopping: CancellationToken::new(),
                machine: Machine::new(work, takes),
                exchanges: HashMap::new(),
                questions: Questions::default(),
                messages: HashMap::new(),
                execs: Rc::default(),
                holds: HashMap::new(),
                feeds: HashMap::new(),
                checkpoints: HashMap::new(),
                active_sent: async {}.boxed().shared(),
                stored: async { true }.boxed().shared(),
                latest_loop: Loop::default(),
                status: Some(status),
            }
        });
        finished.await.ok()
    }

    /// Runs `work` as a task, and then `then` in the actor.
    fn after<T: Send + 'static>(
        ctx: &Context<Self>,
        work: impl Future<Output = T> + 'static,
        then: impl FnOnce(&mut Self, T, &mut Context<Self>) + Send + 'static,
    ) -> JoinHandle<()> {
        let actor = ctx.address();
        // An `async` block would hold `work` twice: as it was captured, and as it is awaited.
        actix::spawn(work.map(move |result| {
            actor.do_send(Then(Box::new(|actor, ctx| then(actor, result, ctx))));
        }))
    }

    fn respond(&self, response: BeginResponse) {
        self.scope.respond(response.encode(self.kind));
    }

    /// A channel that is not served is dropped here, which finishes it with no answer.
    fn open(&mut self, Incoming { request, responder }: Incoming, ctx: &Context<Self>) {
        let Some((channel, body)) = Tags::begin_provider(self.kind).split(&request) else { return };
        match channel {
            Channel::Exchange(_) | Channel::Dialogue => {
                self.open_exchange(channel, body, responder)
            }
            Channel::Response => purser_mcp::remote::respond(&self.questions, &body),
            Channel::Notifications => self.open_notifications(responder),
            Channel::Enqueue => self.enqueue(&body, responder),
            Channel::Dequeue => self.dequeue(&body, responder, ctx),
            Channel::Interrupt => self.interrupt(&body, responder, ctx),
            Channel::Exec => self.open_exec(&body, responder),
            Channel::ExecInput => self.execs.input(&body, responder),
            Channel::Hold => self.open_hold(&body, responder),
            Channel::Secrets => self.open_feed(&body, responder),
            Channel::Checkpoint => self.open_checkpoint(responder),
            Channel::Postgres | Channel::Daemon => self.halves.join(channel, &body, responder),
            Channel::Sleep => self.sleep(responder, ctx),
            Channel::CopyFile => {
                if let Some(text) = self.program.holder.read_copy(&body) {
                    responder.answer(outcome::ok(text.as_bytes()));
                }
            }
            Channel::Redirect => drop(actix::spawn(redirect::deliver(body, responder))),
            Channel::Info => responder.answer(info::answer()),
            Channel::Output => self.program.output.serve(responder),
            _ => {}
        }
    }

    fn sleep(&mut self, responder: Responder, ctx: &Context<Self>) {
        if self.machine.begin_sleep() {
            Self::after(ctx, self.program.holder.clone().sleep(), |actor, is_asleep, _| {
                if is_asleep {
                    responder.answer(outcome::ok(&[]));
                }
                actor.machine.slept();
            });
        }
    }

    fn act(&mut self, ctx: &mut Context<Self>) {
        while let Some(action) = self.machine.poll() {
            if matches!(action, Action::Deliver(_) | Action::Run(_) | Action::Offer(_)) {
                crate::files::forget_all();
            }
            match action {
                Action::Active => {
                    self.respond(BeginResponse::Active);
                    self.active_sent = self.scope.flushed().boxed().shared();
                }
                Action::Inactive => self.respond(BeginResponse::Inactive("{}".into())),
                Action::Settle => self.settle(ctx),
                Action::Resume => self.resume(),
                Action::Collect => self.collect(ctx),
                Action::Feed(id) => self.feed(id, ctx),
                Action::Checkpoint(id) => self.last_checkpoint(id, ctx),
                Action::Deliver(id) if self.holds.contains_key(&id) => self.begin_hold(id, ctx),
                Action::Run(ids) if self.holds.contains_key(&ids[0]) => {
                    self.begin_hold(ids[0], ctx)
                }
                Action::Reject(id) if self.holds.contains_key(&id) => self.end_hold(id),
                Action::Deliver(id) => self.deliver(id, ctx),
                Action::Run(ids) => self.start_loop(ids, ctx),
                Action::Offer(id) => self.offer(id, ctx),
                Action::Reject(id) if self.kind == Kind::Tool => self.reject_exchange(id),
                Action::Reject(id) => self.reject_message(id),
                Action::Finish => self.finish(),
            }
        }
    }

    fn finish(&mut self) {
        self.checkpoint();
        let Some(status) = self.status.take() else { return };
        let Program { exit_watch, init, output, .. } = &self.program;
        let (exit_watch, init, output) = (exit_watch.clone(), init.clone(), output.clone());
        let (scope, holder) = (self.scope.clone(), self.program.holder.clone());
        actix::spawn(async move {
            let exit = timeout(REAP_DELAY, exit_watch.ended()).await.ok();
            init.kill_all().await;
            holder.save_files().await;
            output.close().await;
            scope.finish();
            scope.flushed().await;
            // If the program was already exiting when it was killed, report its own status.
            let exit = exit.or(exit_watch.exit().filter(|exit| *exit != Exit::KILLED));
            status.send(exit.map_or(COLLECT_FAILED, Exit::code)).ok();
        });
    }
}

impl Actor for Begin {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let exit_watch = self.program.exit_watch.clone();
        Self::after(ctx, async move { exit_watch.ended().await }, |actor, _, _| {
            actor.machine.program_ended();
        });
        self.watch_files(ctx);
    }
}

impl Handler<Then> for Begin {
    type Result = ();

    fn handle(&mut self, Then(then): Then, ctx: &mut Context<Self>) {
        then(self, ctx);
        self.act(ctx);
    }
}

impl StreamHandler<Event> for Begin {
    fn handle(&mut self, event: Event, ctx: &mut Context<Self>) {
        match event {
            Event::Opened(incoming) => self.open(incoming, ctx),
            Event::Signal(id, Signal::Cancel) if self.holds.contains_key(&id) => {
                self.cancel_hold(id)
            }
            Event::Signal(id, Signal::Cancel) if self.kind == Kind::Tool => {
                self.cancel_exchange(id)
            }
            Event::Signal(id, Signal::Cancel) => self.cancel_message(id),
            _ => {}
        }
        self.act(ctx);
    }
}
