//! The Run actor. It turns frames and requests into events for the [`Machine`], and carries out the
//! machine's actions. Frames are untrusted, but an invalid one can affect only this run.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use actix::prelude::*;
use bytes::Bytes;
use purser_wire::payload::run::{Exit, RunResponse, Running, Status};
use purser_wire::payload::{Failure, Kind, json, outcome};
use purser_wire::tags::{Channel, Tags};
use purser_wire::{ChannelId, Incoming, Replies, Responder, Scope, Signal};
use tokio::sync::oneshot;
use tracing::{Span, debug, error_span, field, info, warn};

use super::machine::{Action, Event, Machine, Outcome, Settings, WorkId};
use super::output::Output;
use super::registration::{Deploy, Registration};
use super::secrets::Secrets;
use super::services::Services;
use super::status::RunStatus;
use super::work::{Work, Workload};
use crate::base::deadline::Deadline;
use crate::base::observation::Observation;
use crate::base::published::Publisher;
use crate::resources::bindings::Bindings;
use crate::resources::vault::{LeaseEvent, Notice};
use crate::run::fault::{Cause, Fault};

pub(super) enum Command {
    Submit(WorkId, Work, oneshot::Sender<Outcome>),
    /// Ends a message. The reply has the proxy's answers, if the message had been sent.
    Interrupt(WorkId, oneshot::Sender<Replies>),
    /// Ends a hold that has begun.
    Release(WorkId),
    Rebind(Bindings),
    Report(Event),
}

impl Message for Command {
    type Result = ();
}

/// Why the daemon opened a channel.
#[derive(Clone, Copy)]
enum Purpose {
    Work(WorkId),
    Feed,
    LastCheckpoint,
    Sleep,
    Output,
    Status,
    Stop,
}

pub(super) struct RunActor {
    machine: Machine,
    kind: Kind,
    pub(super) scope: Scope,
    /// The tags of the channels that the daemon opens on `scope`.
    pub(super) tags: Tags,
    channels: HashMap<ChannelId, Purpose>,
    workload: Workload,
    registration: Registration,
    secrets: Secrets,
    /// The proxy's checkpoints that are not on disk yet, oldest first.
    checkpoints: VecDeque<Responder>,
    services: Services,
    output: Output,
    exit: Option<Exit>,
    /// The run's provider reports hosts, and the run has not answered a call or a message yet.
    awaits_first_use: bool,
    pub(super) status: Publisher<RunStatus>,
    pub(super) span: Span,
    deadline: Deadline,
}

impl RunActor {
    pub(super) fn new(
        settings: Settings,
        scope: Scope,
        deploy: Option<Deploy>,
        secrets: Secrets,
        services: Services,
        owner: &Span,
    ) -> Self {
        let mut run = Self {
            kind: settings.kind,
            tags: Tags::run_client(settings.kind),
            machine: Machine::new(settings, Instant::now()),
            scope,
            channels: HashMap::new(),
            workload: Workload::default(),
            registration: Registration::new(deploy),
            secrets,
            checkpoints: VecDeque::new(),
            services,
            output: Output::new(Instant::now()),
            exit: None,
            awaits_first_use: false,
            status: Publisher::default(),
            span: error_span!(parent: owner, "run", run = field::Empty),
            deadline: Deadline::default(),
        };
        run.open(Channel::Status, &[], Purpose::Status);
        run.open(Channel::Output, &[], Purpose::Output);
        run
    }

    fn open(&mut self, channel: Channel, body: &[u8], purpose: Purpose) {
        let channel = self.scope.open_in_order(self.tags.request(channel, body));
        self.channels.insert(channel, purpose);
    }

    fn report(&mut self, event: Event) {
        self.machine.handle(event, Instant::now());
    }

    /// Carries out every action that is due. Each handler calls this last.
    fn advance(&mut self, ctx: &mut Context<Self>) {
        while let Some(action) = self.machine.poll(Instant::now()) {
            self.perform(action, ctx);
        }
        self.status.modify_and_wake_if(|status| {
            let was_busy = std::mem::replace(&mut status.is_busy, self.machine.is_busy());
            was_busy != status.is_busy && self.kind == Kind::Agent
        });
        self.deadline.set(self.machine.deadline(), ctx, Self::advance);
        if self.machine.is_over() {
            ctx.stop();
        }
    }

    fn perform(&mut self, action: Action, ctx: &mut Context<Self>) {
        match action {
            Action::Deploy => self.deploy(ctx),
            Action::Opened => self.status.modify(|status| status.is_open = true),
            Action::Finish(id, outcome) => {
                if self.awaits_first_use && self.workload.is_use(id, &outcome) {
                    self.awaits_first_use = false;
                    self.services.observer.note(Observation::Worked);
                }
                self.workload.finish(id, outcome);
            }
            Action::Waiting(contention) => {
                info!(parent: &self.span, "waiting for {contention}");
                self.show_waiting(Some(contention.to_string()));
            }
            Action::Slept => {
                info!(parent: &self.span, "sleeping");
                self.status.modify(|status| status.is_asleep = true);
            }
            Action::Woke => {
                info!(parent: &self.span, "waking");
                self.status.modify(|it| (it.is_asleep, it.wakes) = (false, it.wakes + 1));
            }
            Action::Ended(fault) => self.ended(fault),
            Action::Claim => {
                let claimed =
                    self.secrets.claim(self.machine.declared(), ctx.address().recipient());
                if let Err(unbound) = claimed {
                    self.report(Event::ClaimFailed(unbound.into()));
                }
            }
            Action::ReportBlocked(agents) => self.secrets.with_lease(|it| it.blocks(agents)),
            Action::Store(write, values) => {
                let (stored, actor) = (self.secrets.store(values), ctx.address());
                actix::spawn(async move {
                    stored.await;
                    actor.do_send(Command::Report(Event::Stored(write)));
                });
            }
            Action::FlagUnreturned => self.secrets.with_lease(|it| it.report_unreturned()),
            Action::FlagUnsettled => {
                warn!(parent: &self.span, "it was frozen or killed while it waited for a server, which may have been refreshing its login; if the login stops working, log in again and store it with `purser vault set`");
                self.secrets.with_lease(|it| it.report_unreturned());
            }
            Action::Release => {
                self.secrets.release();
                self.show_waiting(None);
            }
            Action::AnswerRegistration(values) => {
                self.show_waiting(None);
                self.registration.answer(values);
            }
            Action::Feed(values) => {
                debug!(parent: &self.span, "feeding its secrets");
                self.show_waiting(None);
                self.open(Channel::Secrets, &json(&values), Purpose::Feed);
            }
            Action::Send(id) => {
                let channel = self.scope.open_in_order(self.workload.take_request(id, self.tags));
                self.channels.insert(channel, Purpose::Work(id));
            }
            Action::Cancel(id) => {
                let is_its =
                    |purpose: &Purpose| matches!(purpose, Purpose::Work(item) if *item == id);
                if let Some((channel, _)) = self.channels.iter().find(|(_, it)| is_its(it)) {
                    self.scope.signal(*channel, Signal::Cancel);
                }
            }
            Action::ConfirmCheckpoint => drop(self.checkpoints.pop_front()),
            Action::Sleep => self.open(Channel::Sleep, &[], Purpose::Sleep),
            Action::LastCheckpoint => {
                self.workload.stop_waiting_for_readers();
                self.open(Channel::Checkpoint, &[], Purpose::LastCheckpoint);
            }
            Action::Stop => self.open(Channel::Stop, &[], Purpose::Stop),
        }
    }

    fn show_waiting(&self, what: Option<String>) {
        self.status.modify_and_wake_if(|it| std::mem::replace(&mut it.waiting, what) != it.waiting);
    }

    fn deploy(&mut self, ctx: &mut Context<Self>) {
        let id = self.status.get().id.clone().unwrap_or_default();
        let Some(deployed) = self.registration.deploy(id) else {
            return self.report(Event::Deployed);
        };
        ctx.spawn(deployed.into_actor(self).map(|deployed, run, ctx| {
            run.report(deployed.map_or_else(Event::StartFailed, |()| Event::Deployed));
            run.advance(ctx);
        }));
    }

    fn ended(&mut self, mut fault: Fault) {
        self.status.modify(|status| {
            if fault.output.is_empty() && fault.stop_reason().is_none() {
                fault.output = status.output.clone().into();
            }
            (status.waiting, status.ending) = (None, Some(fault));
        });
    }

    fn name_run(&self, id: String) {
        if self.status.get().id.is_none() {
            self.span.record("run", &id);
            self.status.modify(|status| status.id = Some(id));
        }
    }

    fn response(&mut self, payload: &Bytes) {
        match RunResponse::decode(self.kind, payload) {
            Some(RunResponse::Running(body)) => {
                if let Ok(Running { id }) = serde_json::from_slice(&body) {
                    self.name_run(id);
                    self.report(Event::Running);
                }
            }
            Some(RunResponse::Error(error)) => self.report(Event::Failed(Failure::decode(&error))),
            Some(RunResponse::Chunk(chunk)) => self.workload.pass_on_chunk(&chunk),
            Some(RunResponse::Active) => {
                debug!(parent: &self.span, "active");
                self.report(Event::Active);
            }
            Some(RunResponse::Inactive(values)) => {
                debug!(parent: &self.span, "inactive");
                self.workload.end_loop();
                self.report(Event::Inactive(values));
            }
            None => {}
        }
    }

    fn opened(&mut self, Incoming { request, responder }: Incoming) {
        match Tags::run_provider(self.kind).split(&request) {
            Some((Channel::Registration, body)) => self.register(&body, responder),
            Some((Channel::Checkpoint, values)) => {
                self.checkpoints.push_back(responder);
                self.report(Event::Checkpoint(values));
            }
            Some((Channel::Unsettled, _)) => self.report(Event::Unsettled),
            Some((channel, body)) => {
                self.services.answer(channel, body, responder, &self.scope, self.tags, &self.span);
            }
            None => {}
        }
    }

    fn register(&mut self, request: &Bytes, responder: Responder) {
        let Some(read) = self.registration.read(request, responder) else { return };
        let declared = read.and_then(|(id, declared)| {
            self.name_run(id);
            self.status.modify(|status| status.declared = declared.clone());
            // Check the bindings first, so that no tools are started for a run that is certain to
            // fail.
            self.secrets.check(&declared)?;
            Ok(declared)
        });
        self.report(declared.map_or_else(Event::StartFailed, Event::Registered));
    }

    /// Handles a reply on a channel that the daemon opened. `payload` is `None` if the channel
    /// finished.
    fn reply(&mut self, channel: ChannelId, payload: Option<Bytes>) {
        let Some(&purpose) = self.channels.get(&channel) else { return };
        let decoded = || payload.as_ref().map(outcome::decode);
        let event = match (purpose, &payload) {
            (Purpose::Output, Some(line)) => {
                return self.output.log(line, &self.status, &self.span);
            }
            (Purpose::Status, Some(report)) => return self.container_status(report),
            (Purpose::Work(id), Some(item))
                if self.workload.pass_on(id, item, &self.scope, self.tags) =>
            {
                return;
            }
            (Purpose::Work(id), _) => {
                let answer = payload.unwrap_or_default();
                self.workload.note_answer(id, &answer);
                Some(Event::Answered(id, answer))
            }
            (Purpose::Feed, _) => decoded().map(|fed| match fed {
                Ok(_) => Event::Fed,
                Err(error) => {
                    Event::Stop { why: Fault::reported(error), drain: Some(Default::default()) }
                }
            }),
            (Purpose::LastCheckpoint, _) => {
                Some(Event::LastCheckpoint(decoded().and_then(Result::ok)))
            }
            (Purpose::Sleep, _) => Some(Event::Slept(decoded().is_some_and(|it| it.is_ok()))),
            (Purpose::Output | Purpose::Status | Purpose::Stop, _) => None,
        };
        self.channels.remove(&channel);
        event.into_iter().for_each(|event| self.report(event));
    }

    fn container_status(&mut self, report: &Bytes) {
        match outcome::decode(report).ok().and_then(|body| serde_json::from_slice(&body).ok()) {
            Some(Status::Started { run, pid, unenforced, reports_hosts }) => {
                self.awaits_first_use = reports_hosts;
                self.name_run(run);
                self.status.modify(|status| status.pid = pid);
                self.report(Event::ContainerStarted);
                info!(parent: &self.span, pid, "starting");
                if !unenforced.is_empty() {
                    let ceilings: Vec<_> = unenforced.iter().map(ToString::to_string).collect();
                    warn!(parent: &self.span, "this host cannot enforce its default ceiling on {}", ceilings.join(", "));
                }
            }
            Some(Status::Used(host)) => self.services.observer.note(Observation::Host(host)),
            Some(Status::Warning { text, refused }) => {
                let also = match refused.and(self.services.broker.as_ref()) {
                    Some(_) => {
                        "; if a secret must go there, add it to that secret's `hosts` instead"
                    }
                    None => "",
                };
                warn!(parent: &self.span, "{text}{also}");
            }
            Some(Status::Overfull(bound)) => {
                let why = Cause::Exited(Exit::Overfull(bound)).into();
                self.report(Event::Stop { why, drain: Some(Default::default()) });
            }
            Some(Status::Ended(exit)) => self.exit = Some(exit),
            None => {}
        }
    }
}

impl Actor for RunActor {
    type Context = Context<Self>;
}

impl Handler<Command> for RunActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Submit(id, work, reply) => {
                let item = self.workload.add(id, work, reply);
                self.report(Event::Submitted(id, item));
            }
            Command::Interrupt(id, reply) => match self.workload.interruption(id, self.tags) {
                Some(request) => drop(reply.send(self.scope.open(request))),
                None => self.report(Event::Abandoned(id)),
            },
            Command::Release(id) => self.perform(Action::Cancel(id), ctx),
            Command::Rebind(bindings) => {
                if self.secrets.rebind(bindings, self.machine.declared()) {
                    self.report(Event::Rebound);
                }
            }
            Command::Report(event) => self.report(event),
        }
        self.advance(ctx);
    }
}

impl Handler<Notice> for RunActor {
    type Result = ();

    fn handle(&mut self, Notice(ticket, event): Notice, ctx: &mut Context<Self>) {
        // A stall can be about a released lease, whose write-back an answer still waits for.
        if let LeaseEvent::Stalled(disk) = event {
            self.show_waiting(disk);
        } else if self.secrets.is_current(ticket) {
            self.report(self.secrets.conceal(event));
            self.advance(ctx);
        }
    }
}

impl StreamHandler<purser_wire::Event> for RunActor {
    fn handle(&mut self, frame: purser_wire::Event, ctx: &mut Context<Self>) {
        use purser_wire::Event::*;
        match frame {
            Response(payload) => self.response(&payload),
            Opened(incoming) => self.opened(incoming),
            Reply(channel, payload) => self.reply(channel, Some(payload)),
            ReplyFinished(channel) => self.reply(channel, None),
            Signal(..) => {}
            Finished => self.report(Event::Ended { is_finished: true, exit: self.exit }),
        }
        self.advance(ctx);
    }

    /// The machine ignores this if the scope has finished already.
    fn finished(&mut self, ctx: &mut Context<Self>) {
        self.report(Event::Ended { is_finished: false, exit: self.exit });
        self.advance(ctx);
    }
}
