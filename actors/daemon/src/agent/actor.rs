//! The Agent actor. A run goes `Stopped → Preparing → Up → Clearing → Stopped`, and whoever needs
//! one while the last is on its way out waits for the next.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_util::FutureExt;
use futures_util::future::{join_all, try_join, try_join_all};
use purser_wire::Client;
use purser_wire::payload::Kind;
use tokio::sync::{oneshot, watch};
use tracing::{Span, error, error_span, info, warn};

use super::AgentStatus;
use super::deploy::Deployment;
use crate::api::State;
use crate::blueprint::Blueprint;
use crate::database::{DatabaseScope, Sessions};
use crate::deadline::Deadline;
use crate::fault::{Fault, StopReason};
use crate::gateway::Endpoint;
use crate::loans::Loans;
use crate::plan::Plan;
use crate::run::{DRAIN, Run, RunSpec, Services, Settings};
use crate::template::{Template, TemplateId};
use crate::tool::Assignment;
use crate::vault::Holder;

type Started = oneshot::Sender<Result<Option<Run>, Fault>>;

pub(super) enum Command {
    /// One more use, which needs a run. `Unused` follows, whatever the answer.
    Use(Started),
    Unused,
    Replan(Arc<Plan>),
    Stop {
        reason: StopReason,
        drain: Duration,
        done: oneshot::Sender<()>,
    },
}

impl Message for Command {
    type Result = ();
}

enum Phase {
    Stopped,
    /// Images are being looked up.
    Preparing(SpawnHandle),
    /// An outside agent has no run, only transient tools.
    Up {
        run: Option<Run>,
        is_stopping: bool,
    },
    /// The transient tools are stopping.
    Clearing,
}

pub(super) struct AgentActor {
    deployment: Deployment,
    phase: Phase,
    status: watch::Sender<AgentStatus>,
    awaiting_start: Vec<Started>,
    awaiting_stop: Vec<oneshot::Sender<()>>,
    /// Why no run starts again.
    closed: Option<StopReason>,
    uses: usize,
    last_used: Instant,
    deadline: Deadline,
    span: Span,
}

impl AgentActor {
    pub(super) fn start(deployment: Deployment, status: watch::Sender<AgentStatus>) -> Addr<Self> {
        Actor::start(Self {
            span: error_span!(parent: None, "actor", actor = "agent", agent = %deployment.plan.name),
            deployment,
            phase: Phase::Stopped,
            status,
            awaiting_start: Vec::new(),
            awaiting_stop: Vec::new(),
            closed: None,
            uses: 0,
            last_used: Instant::now(),
            deadline: Deadline::default(),
        })
    }

    /// Does all that the state calls for. Every handler ends with it.
    fn advance(&mut self, ctx: &mut Context<Self>) {
        if let Some(reason) = self.closed {
            self.answer(&Err(reason.into()));
        }
        if let Phase::Stopped = self.phase {
            self.awaiting_stop.clear();
            if !self.awaiting_start.is_empty() {
                self.prepare(ctx);
            }
        }
        let mut idle_at = None;
        if let Phase::Up { run, is_stopping: false } = &self.phase
            && run.as_ref().is_none_or(|run| run.status().ending.is_none())
        {
            let (run, now) = (run.clone(), Instant::now());
            // A message runs on after its sender has left.
            if self.uses > 0 || run.as_ref().is_some_and(|run| run.status().is_busy) {
                self.last_used = now;
            }
            self.answer(&Ok(run));
            idle_at = self
                .deployment
                .plan
                .idle
                .filter(|_| self.uses == 0)
                .and_then(|idle| self.last_used.checked_add(idle));
            if idle_at.take_if(|at| *at <= now).is_some() {
                self.stop(StopReason::Idle, None, ctx);
            }
        }
        self.deadline.set(idle_at, ctx, Self::advance);
    }

    fn answer(&mut self, started: &Result<Option<Run>, Fault>) {
        self.awaiting_start.drain(..).for_each(|waiter| drop(waiter.send(started.clone())));
    }

    fn prepare(&mut self, ctx: &mut Context<Self>) {
        let Deployment { shared, plan, .. } = self.deployment.clone();
        let Some(container) = plan.config.container.clone() else {
            self.deployment.start_transients(None, std::iter::empty());
            self.phase = Phase::Up { run: None, is_stopping: false };
            return self
                .status
                .send_modify(|status| (status.state, status.fault) = (State::Running, None));
        };
        self.status.send_modify(|status| (status.state, status.fault) = (State::Starting, None));
        let (status, span) = (self.status.clone(), self.span.clone());
        let prepare = async move {
            let show = |what| status.send_modify(|status| status.preparing = Some(what));
            let tools = plan.tools.iter().map(async |(name, tool)| {
                let image = shared.providers.resolve(&tool.container, &span, show).await;
                Ok(Blueprint::of_tool(
                    tool,
                    image.map_err(|error| Fault::from(error).of_dependency(name))?,
                )
                .template)
            });
            let own =
                async { Ok::<_, Fault>(shared.providers.resolve(&container, &span, show).await?) };
            let (image, tools) = try_join(own, try_join_all(tools)).await?;
            let blueprint = Blueprint::of_agent(&plan.name, &container, image, &tools);
            Ok((
                blueprint,
                tools.iter().map(Template::id).collect(),
                shared.providers.connect(&container.placement).await?,
            ))
        };
        self.phase = Phase::Preparing(ctx.spawn(prepare.into_actor(self).map(
            |prepared: Result<_, Fault>, agent, ctx| {
                match prepared {
                    Ok((blueprint, listed, provider)) => {
                        agent.launch(blueprint, listed, &provider, ctx)
                    }
                    Err(fault) => {
                        agent.answer(&Err(fault.clone()));
                        agent.ended(fault, ctx);
                    }
                }
                agent.advance(ctx);
            },
        )));
    }

    fn launch(
        &mut self,
        blueprint: Blueprint,
        listed: Vec<TemplateId>,
        provider: &Client,
        ctx: &mut Context<Self>,
    ) {
        let deployment = self.deployment.clone();
        let Deployment { shared, plan, toolbox, .. } = &self.deployment;
        let spec = RunSpec {
            settings: Settings {
                kind: Kind::Agent,
                is_stock: blueprint.is_stock,
                start_timeout: blueprint.start_timeout,
                timeout: Duration::ZERO,
            },
            holder: Holder::Agent(plan.name.clone()),
            bindings: plan.own_bindings(),
            deploy: Some(Box::new(move |run, declared| {
                deployment.deploy(listed, run, declared).boxed_local()
            })),
            services: Services {
                images: shared.providers.image_relay(&blueprint),
                tools: Some(Rc::new(Endpoint::inside(plan.name.clone(), toolbox.clone()))),
                loans: Loans::default(),
                database: Sessions::new(&shared.databases, DatabaseScope::of_agent(&plan.name)),
                daemon_connections: None,
            },
            blueprint,
            owner: self.span.clone(),
        };
        let run = Run::start(provider, shared.vault.clone(), spec);
        let (span, status, opened, ended) =
            (run.span().clone(), self.status.clone(), run.opened(), run.ended());
        let life = async move {
            if opened.await.is_err() {
                return ended.await.at_start();
            }
            info!(parent: &span, "running");
            status.send_modify(|status| status.state = State::Running);
            ended.await
        };
        ctx.spawn(life.into_actor(self).map(|fault, agent, ctx| agent.ended(fault, ctx)));
        self.status
            .send_modify(|status| (status.run, status.preparing) = (Some(run.clone()), None));
        self.phase = Phase::Up { run: Some(run), is_stopping: false };
    }

    fn stop(&mut self, reason: StopReason, drain: Option<Duration>, ctx: &mut Context<Self>) {
        if !reason.has_successor() {
            self.answer(&Err(reason.into()));
        }
        match &mut self.phase {
            Phase::Up { run: Some(run), is_stopping } => {
                *is_stopping = true;
                run.stop(reason, drain);
            }
            Phase::Up { run: None, .. } => self.ended(reason.into(), ctx),
            Phase::Preparing(preparing) => {
                ctx.cancel_future(*preparing);
                self.ended(reason.into(), ctx);
            }
            Phase::Stopped | Phase::Clearing => {}
        }
    }

    fn ended(&mut self, fault: Fault, ctx: &mut Context<Self>) {
        self.log_end(&fault);
        self.phase = Phase::Clearing;
        let toolbox = &self.deployment.toolbox;
        let stops = join_all(
            toolbox.borrow().transient_tools().map(|tool| tool.stop(StopReason::RunEnded, DRAIN)),
        );
        ctx.spawn(stops.into_actor(self).map(|_, agent, ctx| {
            agent.deployment.toolbox.send_if_modified(|tools| {
                tools.transients.take().is_some_and(|slots| !slots.is_empty())
            });
            agent.status.send_modify(|status| {
                (status.state, status.run, status.preparing, status.fault) =
                    (State::Stopped, None, None, Some(fault));
            });
            agent.phase = Phase::Stopped;
            agent.advance(ctx);
        }));
    }

    fn log_end(&self, fault: &Fault) {
        let status = self.status.borrow();
        let span = status.run.as_ref().map_or(&self.span, Run::span);
        let (Fault { cause, .. }, output) = (fault, fault.last_output());
        match (fault.stop_reason(), status.state) {
            (Some(_), _) => info!(parent: span, "stopped: {cause}"),
            (None, State::Starting) => error!(parent: span, output, "did not start: {cause}"),
            (None, _) => warn!(parent: span, output, "ended: {cause}"),
        }
    }

    fn replan(&mut self, plan: Arc<Plan>, ctx: &mut Context<Self>) {
        let old = std::mem::replace(&mut self.deployment.plan, plan.clone());
        self.status.send_modify(|status| status.plan = plan.clone());
        // A start in progress has the old bindings in hand.
        let is_starting = self.status.borrow().state == State::Starting;
        if !old.has_same_run_as(&plan) || (is_starting && old.config.bind != plan.config.bind) {
            self.stop(StopReason::Reconfigured, None, ctx);
        } else if let Phase::Up { run, .. } = &self.phase {
            run.iter().for_each(|run| run.rebind(plan.own_bindings()));
            for tool in self.deployment.toolbox.borrow().transient_tools() {
                tool.assign(Assignment {
                    bindings: plan.tool_bindings(tool.name()),
                    ..tool.assignment()
                });
            }
        }
    }
}

impl Actor for AgentActor {
    type Context = Context<Self>;
}

impl Handler<Command> for AgentActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Use(started) => {
                self.uses += 1;
                self.awaiting_start.push(started);
            }
            Command::Unused => (self.uses, self.last_used) = (self.uses - 1, Instant::now()),
            Command::Replan(plan) => self.replan(plan, ctx),
            Command::Stop { reason, drain, done } => {
                self.closed =
                    self.closed.or(matches!(reason, StopReason::Removed | StopReason::Shutdown)
                        .then_some(reason));
                self.awaiting_stop.push(done);
                self.stop(reason, Some(drain), ctx);
            }
        }
        self.advance(ctx);
    }
}
