//! The Run actor: [`Activity`], with a scope and a vault around it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use purser_wire::payload::Kind;
use purser_wire::payload::run::Exit;
use purser_wire::tags::{Channel, Tags};
use purser_wire::{ChannelId, Events, Scope, Signal};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::activity::{Action, Activity, JobId};
use super::connections::Connections;
use super::job::{Job, Outcome, Reply, Work};
use super::output::Pace;
use super::registration::Start;
use super::secrets::Secrets;
use super::sleep::Sleep;
use super::{RunSpec, RunStatus};
use crate::bindings::Bindings;
use crate::deadline::Deadline;
use crate::fault::{Cause, Fault, StopReason};
use crate::loans::Loans;
use crate::provider::ImageRelay;
use crate::vault::Vault;

/// A call that nobody waits for any more runs on this long if it holds a rotating value. Cut short,
/// it might have spent the old token without having written the new one.
const ROTATION_GRACE: Duration = Duration::from_secs(5);

/// How long a program has to answer a probe.
const PROBE_TIME: Duration = Duration::from_secs(5);

pub(super) enum Command {
    Submit { id: JobId, work: Work, reply: oneshot::Sender<Reply> },
    Abandon(JobId),
    Probe,
    AllowSleep(Option<Duration>),
    Rebind(Bindings),
    Stop { fault: Fault, drain: Option<Duration> },
    StopUndeployed { fault: Fault, drain: Duration },
}

impl Message for Command {
    type Result = ();
}

/// Why the daemon opened a channel.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Job(JobId),
    Feed,
    Checkpoint,
    Sleep,
    Output,
    Status,
    Stop,
}

pub(super) struct RunActor {
    pub(super) kind: Kind,
    pub(super) scope: Scope,
    pub(super) activity: Activity,
    pub(super) sleep: Sleep,
    pub(super) start: Start,
    pub(super) images: ImageRelay,
    pub(super) secrets: Secrets,
    pub(super) channels: HashMap<ChannelId, Purpose>,
    pub(super) jobs: BTreeMap<JobId, Job>,
    /// Messages that the present loop took, each with its answer on the enqueue channel.
    pub(super) in_loop: Vec<(Job, bytes::Bytes)>,
    /// Answered calls that only listings have kept from being the last of their activity.
    pub(super) outlasted: Vec<(Job, bytes::Bytes)>,
    pub(super) tools: Option<Rc<dyn purser_mcp::Server>>,
    pub(super) loans: Loans,
    pub(super) connections: Connections,
    /// The first reason that the run was given to end.
    pub(super) fault: Option<Fault>,
    pub(super) exit: Option<Exit>,
    pub(super) status: watch::Sender<RunStatus>,
    pub(super) span: Span,
    pub(super) pace: Pace,
    /// Fires when the time for work is over.
    pub(super) stopping: CancellationToken,
    /// Abandoned jobs, each with the end of its [`ROTATION_GRACE`]. They share the one timer,
    /// since actix polls all of an actor's timers at each event.
    graces: VecDeque<(Instant, JobId)>,
    last_own_job: JobId,
    probe: Option<JobId>,
    deadline: Deadline,
}

impl RunActor {
    pub(super) fn start(
        spec: RunSpec,
        vault: Vault,
        (scope, events): (Scope, Events),
        status: watch::Sender<RunStatus>,
        span: Span,
    ) -> Addr<Self> {
        Self::create(|ctx| {
            ctx.add_stream(events);
            let mut run = Self {
                kind: spec.blueprint.kind,
                scope,
                activity: Activity::new(spec.temperament),
                sleep: Sleep::new(Instant::now()),
                start: Start::new(spec.blueprint.start_timeout, spec.deploy),
                images: spec.images,
                secrets: Secrets::new(vault, spec.holder, spec.bindings),
                channels: HashMap::new(),
                jobs: BTreeMap::new(),
                in_loop: Vec::new(),
                outlasted: Vec::new(),
                tools: spec.tools,
                loans: spec.loans,
                connections: Connections {
                    database: spec.database,
                    daemon: spec.daemon_connections,
                },
                fault: None,
                exit: None,
                status,
                span,
                pace: Pace::new(Instant::now()),
                stopping: CancellationToken::new(),
                graces: VecDeque::new(),
                last_own_job: JobId(u64::MAX),
                probe: None,
                deadline: Deadline::default(),
            };
            run.open(Channel::Status, &[], Purpose::Status);
            run.open(Channel::Output, &[], Purpose::Output);
            run
        })
    }

    pub(super) fn open(&mut self, channel: Channel, body: &[u8], purpose: Purpose) {
        let channel = self.scope.open_in_order(Tags::run_client(self.kind).request(channel, body));
        self.channels.insert(channel, purpose);
    }

    /// Does all that the state calls for. Every handler ends with it.
    pub(super) fn advance(&mut self, ctx: &mut Context<Self>) {
        if !ctx.state().alive() {
            return;
        }
        let now = Instant::now();
        if self.start.deadline().is_some_and(|deadline| deadline <= now) {
            self.fail(Cause::Silent(self.start.timeout));
        }
        while let Some((_, id)) = self.graces.pop_front_if(|(end, _)| *end <= now) {
            self.cancel(id);
        }
        while let Some(action) = self.activity.poll(Instant::now()) {
            match action {
                Action::Claim => self.claim(ctx),
                Action::Withdraw => self.release(),
                Action::Send(id) => self.send(id, ctx),
                Action::Nudge => drop(self.submit_own()),
                Action::Evict if self.kind == Kind::Agent => self.note(StopReason::Recalled),
                Action::Evict => self.note(Cause::KeptSecrets),
                Action::Checkpoint => {
                    self.stopping.cancel();
                    self.open(Channel::Checkpoint, &[], Purpose::Checkpoint);
                }
                Action::Stop => self.open(Channel::Stop, &[], Purpose::Stop),
            }
        }
        let is_idle = !self.activity.is_busy() && !self.activity.is_closing();
        if is_idle && self.sleep.poll(now) {
            self.open(Channel::Sleep, &[], Purpose::Sleep);
        }
        self.report_blocked_agents();
        self.status.send_if_modified(|status| {
            status.is_busy = self.activity.is_busy();
            false
        });
        let bedtime = self.sleep.deadline().filter(|_| is_idle);
        let grace = self.graces.front().map(|(end, _)| *end);
        let deadlines = [self.activity.deadline(), self.start.deadline(), bedtime, grace];
        self.deadline.set(deadlines.into_iter().flatten().min(), ctx, Self::advance);
    }

    /// Records why the run ends, unless there is a reason already.
    pub(super) fn note(&mut self, why: impl Into<Fault>) {
        self.fault.get_or_insert_with(|| why.into());
        self.start.give_up();
    }

    /// Ends the run now.
    pub(super) fn fail(&mut self, why: impl Into<Fault>) {
        self.stop(why.into(), Some(Duration::ZERO));
    }

    fn stop(&mut self, why: Fault, drain: Option<Duration>) {
        // An outright stop overrules a replacement that is still waiting for the work to end.
        if why.stop_reason().is_some_and(|reason| !reason.has_successor()) {
            self.fault.take_if(|fault| fault.stop_reason().is_some_and(StopReason::has_successor));
        }
        self.note(why);
        let now = Instant::now();
        self.activity.handle_stop(now, drain.map(|drain| now + drain));
    }

    fn submit(&mut self, id: JobId, work: Work, reply: Option<oneshot::Sender<Reply>>) {
        if self.activity.submit(id) {
            self.jobs.insert(id, Job { work, reply, channel: None });
        }
    }

    fn submit_own(&mut self) -> JobId {
        self.last_own_job.0 -= 1;
        self.submit(self.last_own_job, Work::listing(), None);
        self.last_own_job
    }

    fn send(&mut self, id: JobId, ctx: &mut Context<Self>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let channel = self.scope.open_in_order(job.work.request(Tags::run_client(self.kind)));
        job.channel = Some(channel);
        if let Work::Exchange { request, .. } = &mut job.work {
            // The job may outlast its caller, whose link's meter is all that counts these.
            request.params = bytes::Bytes::new();
        }
        self.channels.insert(channel, Purpose::Job(id));
        if let Work::Exchange { caller: None, .. } = job.work
            && job.reply.is_none()
        {
            // Nobody else has a deadline on the daemon's own listings. With a rotating secret, the
            // program may have to start again before it can answer.
            let patience =
                if self.activity.holds_locks() { self.start.timeout } else { PROBE_TIME };
            ctx.run_later(patience, move |run, ctx| {
                if run.jobs.contains_key(&id) && !run.activity.is_claiming() {
                    run.fail(Cause::Unresponsive);
                    run.advance(ctx);
                }
            });
        }
        self.finish_outlasted();
    }

    /// Takes a job out of the queue, or asks the proxy to end it.
    pub(super) fn cancel(&mut self, id: JobId) {
        match self.jobs.get(&id).and_then(|job| job.channel) {
            Some(channel) => self.scope.signal(channel, Signal::Cancel),
            None => {
                self.jobs.remove(&id);
                self.activity.handle_done(id);
            }
        }
    }

    fn abandon(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.reply = None;
        if self.activity.was_sent(id) && self.activity.holds_locks() {
            self.graces.push_back((Instant::now() + ROTATION_GRACE, id));
        } else {
            self.cancel(id);
        }
    }

    /// Tells every job that waits behind the gate, and that `selects` picks, that it will not run.
    pub(super) fn refuse_jobs(&mut self, why: &Fault, selects: impl Fn(&Work) -> bool) {
        let refused =
            self.jobs.iter_mut().filter(|(_, job)| selects(&job.work)).map(|(id, job)| {
                job.finish(Outcome::Refused(why.clone()), None);
                *id
            });
        for id in refused.collect::<Vec<_>>() {
            self.cancel(id);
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
            Command::Submit { id, work, reply } => self.submit(id, work, Some(reply)),
            Command::Abandon(id) => self.abandon(id),
            Command::Probe if self.probe.is_some_and(|probe| self.jobs.contains_key(&probe)) => {}
            Command::Probe => self.probe = Some(self.submit_own()),
            Command::AllowSleep(after) => self.sleep.handle_allowed(Instant::now(), after),
            Command::Rebind(bindings) => self.rebind(bindings),
            Command::Stop { fault, drain } => self.stop(fault, drain),
            Command::StopUndeployed { fault, drain } => {
                let has_call =
                    !self.outlasted.is_empty() || self.jobs.values().any(Job::is_call_in_flight);
                self.stop(fault, Some(if has_call { drain } else { Duration::ZERO }));
            }
        }
        self.advance(ctx);
    }
}
