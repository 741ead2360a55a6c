//! The Agent actor. It gives events to the agent's [`Lifecycle`](super::Lifecycle) and carries out
//! the actions. Nothing else writes the agent's status.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_util::stream;
use tokio::sync::oneshot;
use tracing::{Span, error_span, info};

use super::AgentStatus;
use super::deploy::Deployer;
use super::lifecycle::Action;
use crate::base::deadline::Deadline;
use crate::base::published::Publisher;
use crate::fleet::plan::Plan;
use crate::run::Run;
use crate::run::fault::{Fault, StopReason};

/// Gets the run that a use may send work to. An outside agent has none.
type UseReply = oneshot::Sender<Result<Option<Run>, Fault>>;

pub(super) enum Event {
    // From handles.
    Use(UseReply),
    UseEnded,
    Reload(Arc<Plan>),
    Stop { reason: StopReason, drain: Duration, done: oneshot::Sender<()> },
    Flush(oneshot::Sender<()>),
    // From the actor's own futures.
    Launched(Result<Run, Fault>),
    RunChanged,
    ToolsStopped,
    Deadline,
}

impl Message for Event {
    type Result = ();
}

pub(super) struct AgentActor {
    deployer: Deployer,
    status: Publisher<AgentStatus>,
    launching: Option<SpawnHandle>,
    awaiting_run: Vec<UseReply>,
    awaiting_stop: Vec<oneshot::Sender<()>>,
    deadline: Deadline,
    span: Span,
}

impl Actor for AgentActor {
    type Context = Context<Self>;
}

impl Handler<Event> for AgentActor {
    type Result = ();

    fn handle(&mut self, event: Event, ctx: &mut Context<Self>) {
        self.status.clone().modify(|status| {
            let now = Instant::now();
            observe_run(now, status);
            self.apply(event, now, status, ctx);
            while let Some(action) = status.life.poll(now) {
                self.perform(action, status, ctx);
            }
            let at_deadline = |agent: &mut Self, ctx: &mut _| agent.handle(Event::Deadline, ctx);
            self.deadline.set(status.life.deadline(), ctx, at_deadline);
        });
    }
}

impl AgentActor {
    pub(super) fn new(deployer: Deployer, status: Publisher<AgentStatus>) -> Self {
        let agent = status.get().plan.name.clone();
        Self {
            deployer,
            status,
            launching: None,
            awaiting_run: Vec::new(),
            awaiting_stop: Vec::new(),
            deadline: Deadline::default(),
            span: error_span!(parent: None, "actor", actor = "agent", %agent),
        }
    }

    fn apply(
        &mut self,
        event: Event,
        now: Instant,
        status: &mut AgentStatus,
        ctx: &mut Context<Self>,
    ) {
        let life = &mut status.life;
        match event {
            Event::Use(reply) => {
                self.awaiting_run.push(reply);
                life.handle_use();
            }
            Event::UseEnded => life.handle_use_ended(now),
            Event::Reload(plan) => {
                life.handle_reload(plan.change_from(&status.plan), super::settings(&plan));
                status.plan = plan;
            }
            Event::Stop { reason, drain, done } => {
                self.awaiting_stop.push(done);
                life.handle_stop(reason, drain);
            }
            Event::Flush(done) => drop(done.send(())),
            Event::Launched(Ok(run)) => {
                life.handle_launched(now);
                ctx.add_message_stream(stream::unfold(run.watch(), async |mut run| {
                    run.next().await.map(|_| (Event::RunChanged, run))
                }));
                (status.run, status.fetching) = (Some(run), None);
            }
            Event::Launched(Err(fault)) => life.handle_ended(fault),
            Event::ToolsStopped => {
                life.handle_tools_stopped();
                self.deployer.remove_transients();
                (status.run, status.fetching) = (None, None);
            }
            Event::RunChanged | Event::Deadline => {}
        }
    }

    fn perform(&mut self, action: Action, status: &AgentStatus, ctx: &mut Context<Self>) {
        let AgentStatus { plan, run, .. } = status;
        match action {
            Action::Launch => {
                let publisher = self.status.clone();
                let show = move |image| publisher.modify(|it| it.fetching = Some(image));
                let launch = self.deployer.clone().launch(plan.clone(), self.span.clone(), show);
                self.launching = Some(ctx.spawn(launch.into_actor(self).map(|run, agent, ctx| {
                    agent.launching = None;
                    agent.handle(Event::Launched(run), ctx);
                })));
            }
            Action::StartTools => self.deployer.start_transients(plan, None, Vec::new()),
            Action::AnswerUses(answer) => {
                for reply in self.awaiting_run.drain(..) {
                    reply.send(answer.clone().map(|()| run.clone())).ok();
                }
            }
            Action::Rebind => {
                run.iter().for_each(|run| run.rebind(plan.own_bindings()));
                self.deployer.rebind_transients(plan);
            }
            Action::Stop(reason, drain) => run.iter().for_each(|run| run.stop(reason, drain)),
            Action::Ended(end, fault) => {
                end.log(run.as_ref().map_or(&self.span, Run::span), &fault, "");
                if let Some(launch) = self.launching.take() {
                    ctx.cancel_future(launch);
                }
            }
            Action::StopTools => {
                let stopped = self.deployer.stop_transients().into_actor(self);
                ctx.spawn(stopped.map(|(), agent, ctx| agent.handle(Event::ToolsStopped, ctx)));
            }
            Action::ConfirmStop => self.awaiting_stop.clear(),
        }
    }
}

/// Reports the run's status to the machine. Called before every event, because a message that has seen
/// its run end may ask for the next run before `RunChanged` arrives.
fn observe_run(now: Instant, AgentStatus { life, run, .. }: &mut AgentStatus) {
    let Some(run) = run else { return };
    let status = run.status();
    if status.is_open && life.handle_opened(now) {
        info!(parent: run.span(), "running");
    }
    life.handle_busy(now, status.is_busy);
    if let Some(fault) = &status.ending {
        life.handle_ended(fault.clone());
    }
}
