//! The ServiceTool actor. It gives events to the tool's [`Lifecycle`](super::Lifecycle) and carries
//! out the actions. Nothing else writes the tool's status.

use std::rc::Rc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use purser_mcp::notice;
use purser_wire::Link;
use purser_wire::payload::outcome;
use purser_wire::tags::{Channel, Exchange};
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tracing::{Span, error_span, field, info, warn};

use super::catalog::Offer;
use super::deploy::first_listing;
use super::lifecycle::{Action, LIST_WAIT, Waiter};
use super::listing::Listing;
use super::{Assignment, ToolStatus, subscriptions};
use crate::base::config::Lifetime;
use crate::base::deadline::Deadline;
use crate::base::template::TemplateId;
use crate::fleet::lifecycle::Change;
use crate::run::fault::{Fault, StopReason};
use crate::run::launcher::{Launch, Launcher, Role};
use crate::run::{Run, Work};

pub(super) enum Event {
    // From handles.
    Assign(Assignment),
    Stop { reason: StopReason, drain: Duration, done: oneshot::Sender<()> },
    Restart(oneshot::Sender<Waiter>),
    Needed(oneshot::Sender<Waiter>),
    Subscribed(String, oneshot::Sender<()>),
    Unsubscribed(String),
    Fetched { exchange: Exchange, listing: Listing, changes: u64 },
    Dropped,
    // From the run.
    Launched { run: Run, template: TemplateId, start_timeout: Duration },
    Listed(Option<Offer>),
    Notified(Bytes),
    Woken,
    Ended(Fault),
    // From the vault and the timer.
    VaultEdited,
    Deadline,
}

impl Message for Event {
    type Result = ();
}

/// Runs one service, or one transient tool.
pub(super) struct ServiceTool {
    launcher: Rc<Launcher>,
    status: watch::Sender<ToolStatus>,
    notifications: broadcast::Sender<Bytes>,
    daemon_connections: mpsc::UnboundedSender<Link>,
    launching: Option<SpawnHandle>,
    awaiting_stop: Vec<oneshot::Sender<()>>,
    deadline: Deadline,
    span: Span,
}

impl Actor for ServiceTool {
    type Context = Context<Self>;
}

impl Handler<Event> for ServiceTool {
    type Result = ();

    fn handle(&mut self, event: Event, ctx: &mut Context<Self>) {
        // Every subscription watches the status, so do not wake the watchers for frequent events
        // that none needs.
        let wakes_waiters =
            !matches!(event, Event::Subscribed(..) | Event::Unsubscribed(_) | Event::Notified(_));
        self.status.clone().send_if_modified(|status| {
            let now = Instant::now();
            self.apply(event, now, status, ctx);
            while let Some(action) = status.life.poll(now) {
                self.perform(action, status, ctx);
            }
            let at_deadline = |tool: &mut Self, ctx: &mut _| tool.handle(Event::Deadline, ctx);
            self.deadline.set(status.life.deadline(), ctx, at_deadline);
            wakes_waiters
        });
    }
}

impl ServiceTool {
    pub(super) fn start(
        launcher: Rc<Launcher>,
        status: watch::Sender<ToolStatus>,
        notifications: broadcast::Sender<Bytes>,
        daemon_connections: mpsc::UnboundedSender<Link>,
    ) -> Addr<Self> {
        let assignment = status.borrow().assignment.clone();
        let (tool, lifetime) = (assignment.definition.name(), assignment.definition.lifetime());
        let actor = if lifetime == Lifetime::Transient { "transient_tool" } else { "service_tool" };
        Self::create(|ctx| {
            ctx.add_message_stream(stream::unfold(launcher.vault.edits(), async |mut edits| {
                edits.changed().await.ok().map(|()| (Event::VaultEdited, edits))
            }));
            let mut this = Self {
                launcher,
                status,
                notifications,
                daemon_connections,
                launching: None,
                awaiting_stop: Vec::new(),
                deadline: Deadline::default(),
                span: error_span!(parent: None, "actor", actor, tool, agent = field::Empty),
            };
            this.handle(Event::Assign(assignment), ctx);
            this
        })
    }

    fn apply(
        &mut self,
        event: Event,
        now: Instant,
        status: &mut ToolStatus,
        ctx: &mut Context<Self>,
    ) {
        let life = &mut status.life;
        match event {
            Event::Assign(assignment) => self.assign(assignment, now, status),
            Event::Stop { reason, drain, done } => {
                self.awaiting_stop.push(done);
                life.handle_stop(reason, drain);
            }
            Event::Restart(reply) => {
                life.handle_restart(now, StopReason::Restart);
                reply.send(life.waiter()).ok();
            }
            Event::Needed(reply) => {
                life.handle_needed(now);
                reply.send(life.waiter()).ok();
            }
            Event::Subscribed(uri, done) => {
                life.handle_subscribed(uri);
                done.send(()).ok();
            }
            Event::Unsubscribed(uri) => life.handle_unsubscribed(uri),
            Event::Fetched { exchange, listing, changes } => {
                status.catalog.put(exchange, listing, changes);
            }
            Event::Dropped => {
                status.run = None;
                ctx.stop();
            }
            Event::Launched { run, template, start_timeout } => {
                life.handle_launched();
                ctx.add_message_stream(run.open(Channel::Notifications, &[]).map(Event::Notified));
                ctx.add_message_stream(run.wakes().map(|()| Event::Woken));
                let listed = first_listing(run.clone(), start_timeout).map(Event::Listed);
                let ended = run.ended().map(Event::Ended);
                ctx.add_message_stream(listed.into_stream().chain(ended.into_stream()));
                (status.run, status.template, status.fetching) = (Some(run), Some(template), None);
            }
            Event::Listed(Some(offer)) if life.handle_listed(now) => {
                let span = status.run.as_ref().map_or(&self.span, Run::span);
                info!(parent: span, tools = offer.lists[0].as_deref().map(<[_]>::len), "running");
                self.announce(status.catalog.replace(offer));
                self.check_filter(status);
            }
            Event::Notified(payload) => self.relay_notification(&payload, status),
            Event::Woken => self.announce(status.catalog.invalidate()),
            Event::Ended(fault) => life.handle_ended(now, fault, fastrand::f64()),
            Event::VaultEdited => life.handle_secrets_changed(now),
            Event::Listed(_) | Event::Deadline => {}
        }
    }

    fn perform(&mut self, action: Action, status: &mut ToolStatus, ctx: &mut Context<Self>) {
        match (action, &status.run) {
            (Action::Launch, _) => {
                let launch = self.launch(status.assignment.clone()).into_actor(self);
                self.launching = Some(ctx.spawn(launch.map(|launched, tool, ctx| {
                    tool.launching = None;
                    tool.handle(launched.unwrap_or_else(Event::Ended), ctx);
                })));
            }
            (Action::Ended(end, fault, backoff), run) => {
                let next = match backoff {
                    Some(backoff) => format!("; back-off {backoff:.1?}"),
                    None => "; starting it again".to_owned(),
                };
                end.log(run.as_ref().map_or(&self.span, Run::span), &fault, &next);
                if let Some(launch) = self.launching.take() {
                    ctx.cancel_future(launch);
                }
                (status.run, status.fetching) = (None, None);
            }
            (Action::ConfirmStop, _) => self.awaiting_stop.clear(),
            (Action::Rebind, Some(run)) => run.rebind(status.assignment.bindings.clone()),
            (Action::AllowSleep(after), Some(run)) => run.allow_sleep(after),
            (Action::Unsubscribe(uri), Some(run)) => {
                let request = subscriptions::request(Exchange::Unsubscribe, &uri);
                let pending = run.submit(Work::Exchange { request, caller: None });
                actix::spawn(tokio::time::timeout(LIST_WAIT, pending.outcome()));
            }
            (Action::Stop(reason, drain), Some(run)) => run.stop(reason, Some(drain)),
            (_, None) => {}
        }
    }

    fn launch(&self, assignment: Assignment) -> impl Future<Output = Result<Event, Fault>> + use<> {
        let (launcher, status) = (self.launcher.clone(), self.status.clone());
        let (holder, definition) = (assignment.holder(), assignment.definition);
        let launch = Launch {
            role: Role::Tool {
                timeout: definition.timeout(),
                mount_source: assignment.mount_source,
                daemon_connections: self.daemon_connections.clone(),
            },
            holder,
            bindings: assignment.bindings,
            database: assignment.database,
            span: self.span.clone(),
        };
        async move {
            let show = |image| status.send_modify(|status| status.fetching = Some(image));
            let blueprint = definition.blueprint(&launcher, &launch.span, show).await?;
            let (template, start_timeout) = (blueprint.template.id(), blueprint.start_timeout);
            let run = launcher.launch(blueprint, launch).await?;
            Ok(Event::Launched { run, template, start_timeout })
        }
    }

    fn assign(&self, new: Assignment, now: Instant, status: &mut ToolStatus) {
        self.span.record("agent", new.agents.join(","));
        let old = std::mem::replace(&mut status.assignment, new);
        let (new, change) = (&status.assignment.definition, status.assignment.change_from(&old));
        status.life.handle_assigned(now, change, new.sleep_after());
        if old.definition.filter() != new.filter() {
            self.announce([notice::TOOLS_CHANGED]);
            self.check_filter(status);
        }
        if change == Change::Container {
            status.catalog.clear();
        }
    }

    /// Warns of a pattern that matches no tool, since a misspelt `deny` denies nothing.
    fn check_filter(&self, status: &ToolStatus) {
        let tools = &status.catalog.offer().lists[0];
        let (Some(filter), Some(tools)) = (status.assignment.definition.filter(), tools) else {
            return;
        };
        let names: Vec<_> = tools.iter().map(|tool| &*tool.name).collect();
        for pattern in filter.unmatched(&names) {
            warn!(parent: &self.span, "{pattern:?} in `allow` or `deny` matches none of its tools; write their names without the `TOOL_` prefix");
        }
    }

    /// Tells clients that these lists have changed.
    fn announce(&self, methods: impl IntoIterator<Item = &'static str>) {
        for method in methods {
            self.notifications.send(notice::bare(method)).ok();
        }
    }

    fn relay_notification(&self, payload: &Bytes, status: &mut ToolStatus) {
        let body = outcome::decode(payload).ok();
        let Some(body) = body.filter(|body| body.len() <= notice::MAX_NOTIFICATION) else { return };
        if let Some(method) = notice::method(&body) {
            status.catalog.notified(&method);
        }
        // A copy, because keeping the original would use up its link's flow-control window.
        self.notifications.send(Bytes::copy_from_slice(&body)).ok();
    }
}
