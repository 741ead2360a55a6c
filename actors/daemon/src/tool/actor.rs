//! The tool's actor: [`Restarts`], with runs around it.

use std::rc::Rc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use purser_mcp::notice;
use purser_wire::payload::{Kind, outcome};
use purser_wire::tags::Channel;
use purser_wire::{Client, Link};
use tokio::sync::{broadcast, oneshot, watch};
use tracing::{Span, error, error_span, field, info, warn};

use super::calls::LIST_WAIT;
use super::catalog::Offer;
use super::deploy::first_listing;
use super::restarts::{Action, Phase, Restarts};
use super::{Assignment, ToolStatus};
use crate::account::Account;
use crate::api::State;
use crate::blueprint::Blueprint;
use crate::config::Lifetime;
use crate::daemon::Shared;
use crate::database::Sessions;
use crate::deadline::Deadline;
use crate::fault::{Fault, StopReason};
use crate::loans::Loans;
use crate::run::{DRAIN, Run, RunSpec, Services, Settings};

pub(super) enum Command {
    Assign(Assignment),
    Stop {
        reason: StopReason,
        drain: Duration,
        done: oneshot::Sender<()>,
    },
    /// This and `Hurry` answer with the count of failed starts so far.
    Restart(oneshot::Sender<u64>),
    Hurry(oneshot::Sender<u64>),
    VaultEdited,
    Notified(Bytes),
    Woken,
    /// A client no longer watches this resource.
    Unwatched(String),
    Dropped,
}

impl Message for Command {
    type Result = ();
}

pub(super) struct ToolActor {
    shared: Rc<Shared>,
    /// It outlasts each container, as the messages that count against it do.
    account: Account,
    restarts: Restarts,
    status: watch::Sender<ToolStatus>,
    notifications: broadcast::Sender<Bytes>,
    /// The image and the link of an attempt that has no run yet.
    preparing: Option<SpawnHandle>,
    /// It has been deployed since it was last defined.
    has_worked: bool,
    awaiting_stop: Vec<oneshot::Sender<()>>,
    deadline: Deadline,
    span: Span,
}

impl ToolActor {
    pub(super) fn start(
        shared: Rc<Shared>,
        name: &str,
        status: watch::Sender<ToolStatus>,
        notifications: broadcast::Sender<Bytes>,
    ) -> Addr<Self> {
        let assignment = status.borrow().assignment.clone();
        let is_transient = assignment.definition.lifetime() == Lifetime::Transient;
        let actor = if is_transient { "transient_tool" } else { "service_tool" };
        let span = error_span!(parent: None, "actor", actor, tool = name, agent = field::Empty);
        Self::create(|ctx| {
            ctx.add_message_stream(stream::unfold(shared.vault.edits(), async |mut edits| {
                edits.changed().await.ok().map(|()| (Command::VaultEdited, edits))
            }));
            let seen = status.subscribe();
            let mut tool = Self {
                shared,
                account: Account::of_tool(move || seen.borrow().assignment.clone()),
                restarts: Restarts::default(),
                status,
                notifications,
                preparing: None,
                has_worked: false,
                awaiting_stop: Vec::new(),
                deadline: Deadline::default(),
                span,
            };
            tool.assign(assignment, ctx);
            tool
        })
    }

    fn run(&self) -> Option<Run> {
        self.status.borrow().run.clone()
    }

    fn assign(&mut self, assignment: Assignment, ctx: &mut Context<Self>) {
        self.span.record("agent", assignment.agents.join(","));
        let old = self.status.borrow().assignment.clone();
        self.status.send_modify(|status| status.assignment = assignment.clone());
        self.status.borrow().review_sleep();
        if old.definition.filter() != assignment.definition.filter() {
            self.notifications.send(notice::bare(notice::TOOLS_CHANGED)).ok();
            self.review_filter();
        }
        if !old.definition.has_same_container_as(&assignment.definition) {
            self.has_worked = false;
            self.status.send_modify(|status| status.catalog.clear());
            self.replace(StopReason::Reconfigured, ctx);
        } else if old.bindings != assignment.bindings {
            self.run().inspect(|run| run.rebind(assignment.bindings));
            self.wake(ctx);
        }
        let action = self.restarts.handle_wanted();
        self.act(action, ctx);
    }

    fn replace(&mut self, reason: StopReason, ctx: &mut Context<Self>) {
        self.hope();
        match self.restarts.handle_replace() {
            Some(Action::Stop) => self.stop(reason, DRAIN, ctx),
            action => self.act(action, ctx),
        }
    }

    fn wake(&mut self, ctx: &mut Context<Self>) {
        let action = self.restarts.handle_wake();
        if let Phase::Starting { .. } = self.restarts.phase() {
            self.hope();
        }
        self.act(action, ctx);
    }

    /// The next attempt deserves to be waited for, whatever the last ones did.
    fn hope(&self) {
        self.status.send_modify(|status| {
            (status.is_broken, status.fault, status.awaited_until) =
                (false, None, Instant::now() + LIST_WAIT);
        });
    }

    fn stop(&mut self, reason: StopReason, drain: Duration, ctx: &mut Context<Self>) {
        if let Some(run) = self.run() {
            run.stop(reason, Some(drain));
        } else if let Some(preparing) = self.preparing.take() {
            ctx.cancel_future(preparing);
            self.ended(reason.into(), ctx);
        }
        self.act(None, ctx);
    }

    /// Takes the machine's action, if it is to start, and shows its state.
    fn act(&mut self, action: Option<Action>, ctx: &mut Context<Self>) {
        if action == Some(Action::Start) {
            self.prepare(ctx);
        }
        let state = match self.restarts.phase() {
            Phase::Starting { .. } | Phase::Stopping { then_start: true } => State::Starting,
            Phase::Running { .. } => State::Running,
            Phase::Backoff { .. } => State::Backoff,
            Phase::Stopping { then_start: false } => self.status.borrow().state,
            Phase::Stopped => State::Stopped,
        };
        self.status.send_if_modified(|status| std::mem::replace(&mut status.state, state) != state);
        if !matches!(self.restarts.phase(), Phase::Stopping { .. }) {
            self.awaiting_stop.clear();
        }
        self.deadline.set(self.restarts.deadline(), ctx, |tool, ctx| {
            let action = tool.restarts.handle_time(Instant::now());
            tool.act(action, ctx);
        });
    }

    fn prepare(&mut self, ctx: &mut Context<Self>) {
        let (shared, status, span) = (self.shared.clone(), self.status.clone(), self.span.clone());
        let Assignment { definition, lender, .. } = status.borrow().assignment.clone();
        let prepare = async move {
            let show = |what| status.send_modify(|status| status.preparing = Some(what));
            let (blueprint, provider) = definition.prepare(&shared, &span, show).await?;
            let loans = Loans::open(&shared.providers, lender, &blueprint).await?;
            Ok::<_, Fault>((blueprint, loans, provider))
        };
        self.preparing = Some(ctx.spawn(prepare.into_actor(self).map(|prepared, tool, ctx| {
            tool.preparing = None;
            match prepared {
                Ok((blueprint, loans, provider)) => tool.launch(blueprint, loans, &provider, ctx),
                Err(fault) => tool.ended(fault, ctx),
            }
        })));
    }

    fn launch(
        &mut self,
        blueprint: Blueprint,
        loans: Loans,
        provider: &Client,
        ctx: &mut Context<Self>,
    ) {
        let assignment = self.status.borrow().assignment.clone();
        let (template, start_timeout) = (blueprint.template.id(), blueprint.start_timeout);
        let spec = RunSpec {
            settings: Settings {
                kind: Kind::Tool,
                is_stock: blueprint.is_stock,
                start_timeout,
                timeout: assignment.definition.timeout(),
            },
            holder: assignment.holder(),
            bindings: assignment.bindings,
            deploy: None,
            services: Services {
                images: self.shared.providers.image_relay(&blueprint),
                tools: None,
                loans,
                daemon_connections: self.daemon_connections(),
                database: Sessions::new(&self.shared.databases, assignment.database),
            },
            blueprint,
            owner: self.span.clone(),
        };
        let run = Run::start(provider, self.shared.vault.clone(), spec);
        ctx.add_message_stream(run.open(Channel::Notifications).map(Command::Notified));
        ctx.add_message_stream(run.wakes().map(|()| Command::Woken));
        let ended = run.ended();
        let life = first_listing(run.clone(), start_timeout).into_actor(self).then(
            |listing, tool, ctx| {
                tool.deployed(listing, ctx);
                ended.into_actor(tool)
            },
        );
        ctx.spawn(life.map(|fault, tool, ctx| tool.ended(fault, ctx)));
        self.status.send_modify(|status| {
            (status.run, status.template, status.preparing) = (Some(run), Some(template), None)
        });
    }

    /// Serves the API under this tool's account.
    fn daemon_connections(&self) -> Option<Rc<dyn Fn(Link)>> {
        let api = self.shared.api.get()?.for_account(self.account.clone());
        Some(Rc::new(move |link| drop(actix::spawn(api.clone().serve(link)))))
    }

    fn deployed(&mut self, offer: Option<Offer>, ctx: &mut Context<Self>) {
        let (Some(offer), Some(run), Phase::Starting { .. }) =
            (offer, self.run(), self.restarts.phase())
        else {
            return;
        };
        info!(parent: run.span(), tools = offer.lists[0].as_deref().map(<[_]>::len), "running");
        self.restarts.handle_deployed(Instant::now());
        self.has_worked = true;
        self.status.send_modify(|status| {
            (status.is_broken, status.fault) = (false, None);
            for method in status.catalog.replace(offer) {
                self.notifications.send(notice::bare(method)).ok();
            }
        });
        self.review_filter();
        self.act(None, ctx);
        self.status.borrow().review_sleep();
    }

    /// A misspelt `deny` would otherwise deny nothing, in silence.
    fn review_filter(&self) {
        let status = self.status.borrow();
        let tools = &status.catalog.offer().lists[0];
        let (Some(filter), Some(tools)) = (status.assignment.definition.filter(), tools) else {
            return;
        };
        let names: Vec<_> = tools.iter().map(|tool| &*tool.name).collect();
        for pattern in filter.unmatched(&names) {
            warn!(parent: &self.span, "{pattern:?} in `allow` or `deny` matches none of its tools; write their names without the `TOOL_` prefix");
        }
    }

    fn ended(&mut self, fault: Fault, ctx: &mut Context<Self>) {
        let (now, before) = (Instant::now(), self.restarts.phase());
        let fault = if let Phase::Starting { .. } = before { fault.at_start() } else { fault };
        let action = self.restarts.handle_ended(now, fastrand::f64());
        self.log_end(before, &fault, self.restarts.deadline().map(|until| until - now));
        self.status.send_modify(|status| {
            (status.run, status.preparing) = (None, None);
            status.restarts += u32::from(before != Phase::Stopping { then_start: false });
            if before == (Phase::Starting { is_stale: false }) {
                status.failed_starts += 1;
                status.is_broken = !self.has_worked || fault.cause.needs_operator();
            }
            if !matches!(
                before,
                Phase::Starting { is_stale: true } | Phase::Stopping { then_start: true }
            ) {
                status.fault = Some(fault);
            }
        });
        self.act(action, ctx);
    }

    fn log_end(&self, before: Phase, fault: &Fault, backoff: Option<Duration>) {
        let status = self.status.borrow();
        let span = status.run.as_ref().map_or(&self.span, Run::span);
        let next = backoff
            .map_or("starting it again".to_owned(), |backoff| format!("back-off {backoff:.1?}"));
        let (Fault { cause, .. }, output) = (fault, fault.last_output());
        match before {
            Phase::Starting { .. }
                if status.fault.as_ref().is_some_and(|last| last.cause == *cause) =>
            {
                info!(parent: span, "did not start, for the same reason; {next}");
            }
            Phase::Starting { .. } => {
                error!(parent: span, output, "did not start: {cause}; {next}")
            }
            Phase::Running { .. } => warn!(parent: span, output, "ended: {cause}; {next}"),
            _ => info!(parent: span, "stopped: {cause}"),
        }
    }

    fn notified(&self, payload: &Bytes) {
        let Some(body) =
            outcome::decode(payload).ok().filter(|body| body.len() <= notice::MAX_NOTIFICATION)
        else {
            return;
        };
        if let Some(method) =
            notice::method(&body).filter(|it| notice::LIST_CHANGES.contains(&&**it))
        {
            self.status.send_modify(|status| status.catalog.notified(&method));
        }
        // A copy, because the original counts against its link's meter while it is kept.
        self.notifications.send(Bytes::copy_from_slice(&body)).ok();
    }
}

impl Actor for ToolActor {
    type Context = Context<Self>;
}

impl Handler<Command> for ToolActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Assign(assignment) => self.assign(assignment, ctx),
            Command::Stop { reason, drain, done } => {
                self.awaiting_stop.push(done);
                if self.restarts.handle_unwanted().is_none() {
                    self.status.send_modify(|status| status.fault = Some(reason.into()));
                }
                self.stop(reason, drain, ctx);
            }
            Command::Restart(taken) => {
                self.replace(StopReason::Restart, ctx);
                taken.send(self.status.borrow().failed_starts).ok();
            }
            Command::Hurry(taken) => {
                if let Phase::Backoff { .. } = self.restarts.phase() {
                    self.wake(ctx);
                }
                taken.send(self.status.borrow().failed_starts).ok();
            }
            Command::VaultEdited => self.wake(ctx),
            Command::Notified(payload) => self.notified(&payload),
            Command::Woken => self.status.send_modify(|status| {
                for method in status.catalog.outdate() {
                    self.notifications.send(notice::bare(method)).ok();
                }
            }),
            Command::Unwatched(uri) => {
                self.status.send_if_modified(|status| {
                    if let Some(pending) = status.unwatched(&uri) {
                        actix::spawn(tokio::time::timeout(LIST_WAIT, pending.outcome()));
                    }
                    false
                });
            }
            Command::Dropped => {
                self.status.send_modify(|status| status.run = None);
                ctx.stop();
            }
        }
    }
}
