//! The ServiceTool actor. It gives events to the tool's [`Lifecycle`](super::Lifecycle) and carries
//! out the actions. Nothing else writes the tool's status.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use purser_mcp::notice;
use purser_wire::Link;
use purser_wire::payload::mcp::McpError;
use purser_wire::payload::outcome;
use purser_wire::tags::{Channel, Exchange};
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tracing::{Span, error_span, field, info, warn};

use super::catalog::{Cached, Fetched, LISTS, Offer};
use super::deploy::{self, first_listing};
use super::lifecycle::{Action, LIST_WAIT, Waiter};
use super::stored::{self, Key};
use super::{Assignment, Challenges, Pins, ToolFactory, ToolStatus, listing, subscriptions};
use crate::base::config::Lifetime;
use crate::base::deadline::Deadline;
use crate::base::published::Publisher;
use crate::base::store::Store;
use crate::base::template::TemplateId;
use crate::fleet::lifecycle::Change;
use crate::resources::blueprint::Blueprint;
use crate::run::fault::{Cause, Fault, StopReason};
use crate::run::launcher::{Launch, Launcher, Role};
use crate::run::{Run, Work};

/// How long a woken program has to give its lists. A list that comes too late is fetched again when a
/// client asks for it.
const RELIST_WAIT: Duration = Duration::from_secs(30);

pub(super) enum Event {
    // From handles.
    Assign(Assignment),
    Stop {
        reason: StopReason,
        drain: Duration,
        done: oneshot::Sender<()>,
    },
    Restart(oneshot::Sender<Waiter>),
    Needed(oneshot::Sender<Waiter>),
    Subscribed(String, oneshot::Sender<()>),
    Unsubscribed(String),
    Wanted,
    Held,
    Released,
    Fetched(Fetched),
    /// Answered once the events before it have been handled.
    Flush(oneshot::Sender<()>),
    Approved,
    Challenged(McpError),
    Authorized,
    Dropped,
    // From the store.
    Prepared(Box<Prepared>),
    SecretsChecked(Option<String>),
    Saved,
    // From the run.
    Launched {
        run: Run,
        template: TemplateId,
        image: String,
        start_timeout: Duration,
    },
    Listed(Option<Offer>),
    Notified(Bytes),
    Slept,
    Woken,
    Relisted(Vec<Fetched>),
    Ended(Fault),
    // From the vault and the timer.
    VaultEdited,
    Deadline,
}

/// What a launch has found before it starts a container.
pub(super) struct Prepared {
    blueprint: Blueprint,
    key: Option<Key>,
    recalled: Option<Offer>,
    has_own_login: bool,
}

impl Message for Event {
    type Result = ();
}

/// Runs one service, or one transient tool.
pub(super) struct ServiceTool {
    launcher: Arc<Launcher>,
    store: Store,
    challenges: Challenges,
    pins: Pins,
    edits: watch::Receiver<()>,
    status: Publisher<ToolStatus>,
    notifications: broadcast::Sender<Bytes>,
    daemon_connections: mpsc::UnboundedSender<Link>,
    launching: Option<SpawnHandle>,
    /// The key under which its lists are stored. `None` once its container or its secrets have changed
    /// since the launch.
    key: Option<Key>,
    /// The secrets that its lists were fetched with.
    secrets: Option<String>,
    /// Set while a write is queued. It is `true` if the lists have changed again since.
    saving: Option<bool>,
    is_relisting: bool,
    /// Its container was stopped because it slept unused, so its lists are still valid.
    has_slept_unused: bool,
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
        let wakes_waiters = !matches!(
            event,
            Event::Subscribed(..) | Event::Unsubscribed(_) | Event::Notified(_) | Event::Flush(_)
        );
        self.status.clone().modify_and_wake_if(|status| {
            let now = Instant::now();
            // Check at every event, since a flush can arrive before `VaultEdited`.
            let is_edited = self.edits.borrow_and_update().has_changed();
            if is_edited {
                status.life.handle_secrets_changed(now);
                self.check_secrets(status, ctx);
            }
            self.apply(event, now, status, ctx);
            while let Some(action) = status.life.poll(now) {
                self.perform(action, status, ctx);
            }
            let at_deadline = |tool: &mut Self, ctx: &mut _| tool.handle(Event::Deadline, ctx);
            self.deadline.set(status.life.deadline(), ctx, at_deadline);
            wakes_waiters || is_edited
        });
    }
}

impl ServiceTool {
    pub(super) fn new(
        ToolFactory { launcher, store, challenges, pins, .. }: ToolFactory,
        status: Publisher<ToolStatus>,
        notifications: broadcast::Sender<Bytes>,
        daemon_connections: mpsc::UnboundedSender<Link>,
        ctx: &mut Context<Self>,
    ) -> Self {
        let assignment = status.get().assignment.clone();
        let (tool, lifetime) = (assignment.definition.name(), assignment.definition.lifetime());
        let actor = if lifetime == Lifetime::Transient { "transient_tool" } else { "service_tool" };
        let edits = launcher.vault.edits();
        ctx.add_message_stream(stream::unfold(edits.clone(), async |mut edits| {
            edits.changed().await.ok().map(|()| (Event::VaultEdited, edits))
        }));
        let mut this = Self {
            edits,
            launcher,
            status,
            notifications,
            daemon_connections,
            launching: None,
            store,
            challenges,
            pins,
            key: None,
            secrets: None,
            saving: None,
            is_relisting: false,
            has_slept_unused: false,
            awaiting_stop: Vec::new(),
            deadline: Deadline::default(),
            span: error_span!(parent: None, "actor", actor, tool, agent = field::Empty, project = assignment.project_path()),
        };
        this.handle(Event::Assign(assignment), ctx);
        this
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
            Event::Assign(assignment) => self.assign(assignment, now, status, ctx),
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
            Event::Wanted => life.handle_wanted(now),
            Event::Held => life.handle_held(),
            Event::Released => life.handle_released(),
            Event::Fetched(fetched) => {
                if status.catalog.put(fetched).is_some() {
                    self.compare(status);
                    self.save(status, ctx);
                }
            }
            Event::Flush(done) => done.send(()).unwrap_or_default(),
            Event::Approved => {
                if status.withheld() > 0 {
                    self.announce(notice::LIST_CHANGES);
                }
                self.compare(status);
            }
            Event::Challenged(refusal) => {
                self.challenges.note(&status.assignment, &refusal);
                if refusal.code == McpError::NEEDS_LOGIN {
                    let cause = status.needs_login(&refusal);
                    status.life.handle_unauthorized(cause.into());
                }
            }
            Event::Authorized => life.handle_authorized(),
            Event::Prepared(prepared) => self.prepared(*prepared, status, ctx),
            Event::SecretsChecked(secrets) => self.secrets_checked(secrets, now, status),
            Event::Saved => {
                if self.saving.take() == Some(true) {
                    self.save(status, ctx);
                }
            }
            Event::Dropped => {
                self.pins.note_gone(status);
                status.run = None;
                ctx.stop();
            }
            Event::Launched { run, template, image, start_timeout } => {
                life.handle_launched();
                ctx.add_message_stream(run.open(Channel::Notifications, &[]).map(Event::Notified));
                ctx.add_message_stream(run.wakes().map(|()| Event::Woken));
                let mut watch = run.watch();
                let slept =
                    async move { watch.find(|it| it.is_asleep.then_some(Event::Slept)).await };
                ctx.add_message_stream(slept.into_stream().filter_map(std::future::ready));
                let listed = first_listing(run.clone(), start_timeout).map(Event::Listed);
                let ended = run.ended().map(Event::Ended);
                ctx.add_message_stream(listed.into_stream().chain(ended.into_stream()));
                (status.run, status.template, status.fetching) = (Some(run), Some(template), None);
                status.image = image;
            }
            Event::Listed(Some(offer)) if life.handle_listed(now) => {
                let span = status.run.as_ref().map_or(&self.span, Run::span);
                info!(parent: span, tools = offer.lists[0].as_deref().map(<[_]>::len), "running");
                self.announce(status.catalog.replace(offer));
                self.check_filter(status);
                self.compare(status);
                self.save(status, ctx);
            }
            Event::Notified(payload) => self.relay_notification(&payload, status),
            Event::Slept => {
                self.has_slept_unused =
                    status.assignment.definition.keeps_session() && life.handle_slept();
            }
            Event::Woken => {
                self.announce(status.catalog.invalidate());
                self.relist(status, ctx);
            }
            Event::Relisted(lists) => self.relisted(lists, status, ctx),
            Event::Ended(fault) => {
                if let Cause::NotListed(refusal) = &fault.cause
                    && status.is_challenge(refusal)
                {
                    self.challenges.note(&status.assignment, refusal);
                }
                let fault = status.blame_login(fault);
                status.life.handle_ended(now, fault, fastrand::f64());
            }
            Event::Listed(_) | Event::VaultEdited | Event::Deadline => {}
        }
    }

    fn perform(&mut self, action: Action, status: &mut ToolStatus, ctx: &mut Context<Self>) {
        match (action, &status.run) {
            (Action::Launch, _) => self.begin(self.prepare(status.assignment.clone()), ctx),
            (Action::Ended(end, fault, backoff), run) => {
                let next = match backoff {
                    _ if status.life.needs_login() => String::new(),
                    Some(backoff) => format!("; back-off {backoff:.1?}"),
                    None => "; starting it again".to_owned(),
                };
                end.log(run.as_ref().map_or(&self.span, Run::span), &fault, &next);
                if let Some(launch) = self.launching.take() {
                    ctx.cancel_future(launch);
                }
                (status.run, status.fetching, status.is_recalling) = (None, None, false);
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

    /// Runs one step of a launch.
    fn begin(
        &mut self,
        step: impl Future<Output = Result<Event, Fault>> + 'static,
        ctx: &mut Context<Self>,
    ) {
        self.launching = Some(ctx.spawn(step.into_actor(self).map(|done, tool, ctx| {
            tool.launching = None;
            tool.handle(done.unwrap_or_else(Event::Ended), ctx);
        })));
    }

    /// Finds the image, and the lists that are stored for it.
    fn prepare(
        &self,
        assignment: Assignment,
    ) -> impl Future<Output = Result<Event, Fault>> + use<> {
        let (launcher, store) = (self.launcher.clone(), self.store.clone());
        let (status, span) = (self.status.clone(), self.span.clone());
        async move {
            if status.get().is_recalling && !stored::may_exist(&store, &assignment).await {
                status.modify(|status| status.is_recalling = false);
            }
            let show = |image| {
                status.modify(|it| (it.fetching, it.is_recalling) = (Some(image), false));
            };
            let blueprint = assignment.blueprint(&launcher, &span, show).await?;
            // The bindings may have changed meanwhile.
            let assignment = status.get().assignment.clone();
            let key = Key::of(&store, &assignment, &blueprint).await;
            let needs_lists = !status.get().is_listed();
            let recalled = match key.as_ref().filter(|_| needs_lists) {
                Some(key) => key.recall(&store).await,
                None => None,
            };
            // Read the login after the key, so that a login stored in between is seen as a change.
            let (signed_in, has_own_login) = assignment.signed_in(&launcher.vault).await;
            let blueprint = match signed_in {
                Some(assignment) => assignment.blueprint(&launcher, &span, drop).await?,
                None => blueprint,
            };
            Ok(Event::Prepared(Box::new(Prepared { blueprint, key, recalled, has_own_login })))
        }
    }

    fn prepared(&mut self, prepared: Prepared, status: &mut ToolStatus, ctx: &mut Context<Self>) {
        let Prepared { blueprint, key, recalled, has_own_login } = prepared;
        status.has_own_login = has_own_login;
        let is_other_image = self
            .key
            .as_ref()
            .zip(key.as_ref())
            .is_some_and(|(old, new)| old.container != new.container);
        // List requests will wait for this start, so there is no need to show the old image's lists
        // meanwhile.
        if is_other_image && status.life.list_deadline().is_some() {
            status.catalog.clear();
        }
        self.secrets = key.as_ref().map(|key| key.secrets.clone());
        (self.key, status.is_recalling) = (key, false);
        let has_own_lists = recalled.as_ref().is_some_and(|it| !it.is_borrowed)
            || (std::mem::take(&mut self.has_slept_unused) && !is_other_image);
        if let Some(offer) = recalled {
            self.announce(status.catalog.replace(offer));
            self.compare(status);
        }
        self.check_secrets(status, ctx);
        if status.life.handle_prepared(has_own_lists) {
            self.begin(self.launch(status.assignment.clone(), blueprint), ctx);
        } else {
            (status.template, status.fetching) = (Some(blueprint.template.id()), None);
            info!(parent: &self.span, "its lists are stored, so it starts at its first call");
            self.check_filter(status);
        }
    }

    fn launch(
        &self,
        assignment: Assignment,
        blueprint: Blueprint,
    ) -> impl Future<Output = Result<Event, Fault>> + use<> {
        let launcher = self.launcher.clone();
        let (holder, entries) = (assignment.holder(), assignment.entries());
        let definition = assignment.definition;
        let launch = Launch {
            role: Role::Tool {
                timeout: definition.timeout(),
                mount_source: assignment.mount_source,
                daemon_connections: self.daemon_connections.clone(),
            },
            holder,
            entries,
            bindings: assignment.bindings,
            database: assignment.database,
            span: self.span.clone(),
        };
        async move {
            let (template, start_timeout) = (blueprint.template.id(), blueprint.start_timeout);
            let image = blueprint.template.image.digest.clone();
            let run = launcher.launch(blueprint, launch).await?;
            Ok(Event::Launched { run, template, image, start_timeout })
        }
    }

    fn assign(
        &mut self,
        new: Assignment,
        now: Instant,
        status: &mut ToolStatus,
        ctx: &mut Context<Self>,
    ) {
        self.span.record("agent", new.agents.join(","));
        let old = std::mem::replace(&mut status.assignment, new);
        let (new, change) = (&status.assignment.definition, status.assignment.change_from(&old));
        status.life.handle_assigned(now, change, new.sleep_after());
        if old.definition.is_pinned() != new.is_pinned() && status.difference.unknown > 0 {
            self.announce(notice::LIST_CHANGES);
        }
        if old.definition.filter() != new.filter() {
            self.announce([notice::TOOLS_CHANGED]);
            self.check_filter(status);
            self.compare(status);
        }
        match change {
            Change::Container => {
                status.catalog.clear();
                (self.key, self.secrets) = (None, None);
            }
            Change::Bindings => self.check_secrets(status, ctx),
            Change::Other => {}
        }
    }

    fn check_secrets(&self, status: &ToolStatus, ctx: &mut Context<Self>) {
        if self.secrets.is_some() {
            let secrets = stored::secrets(&self.store, &status.assignment);
            ctx.add_message_stream(secrets.map(Event::SecretsChecked).into_stream());
        }
    }

    /// Lists that came with other secrets may be another account's, so they are fetched again.
    fn secrets_checked(&mut self, secrets: Option<String>, now: Instant, status: &mut ToolStatus) {
        if self.secrets.is_none() || secrets.is_none() || self.secrets == secrets {
            return;
        }
        (self.key, self.secrets) = (None, secrets);
        if status.is_listed() {
            self.announce(status.catalog.drop_lists());
            status.life.handle_wanted(now);
        }
        // The server's session belongs to the old login.
        if status.assignment.definition.sign_in().is_some() {
            self.challenges.forget(&status.assignment);
            status.life.handle_login_changed(now);
        }
    }

    /// Queues one write at a time, however often the lists change.
    fn save(&mut self, status: &ToolStatus, ctx: &mut Context<Self>) {
        let Some(key) = self.key.as_ref().filter(|_| status.life.is_running()) else { return };
        let is_queued = self.saving.is_some();
        self.saving = Some(is_queued);
        if !is_queued {
            let saved = key.save(&self.store, status.catalog.offer().clone());
            ctx.add_message_stream(saved.map(|()| Event::Saved).into_stream());
        }
    }

    /// Fetches the lists of a program that was woken, since they may differ from those of its last
    /// process.
    fn relist(&mut self, status: &mut ToolStatus, ctx: &mut Context<Self>) {
        let Some(run) = status.run.as_ref().filter(|_| !self.is_relisting) else { return };
        let lists = LISTS.map(|(exchange, _)| {
            let (run, Cached { listing, changes, .. }) =
                (run.clone(), status.catalog.get(exchange));
            async move {
                let ask = async move |params| deploy::ask(&run, exchange, params).await;
                let listing = listing::fetch(exchange, listing, None, ask);
                let listing = tokio::time::timeout(RELIST_WAIT, listing).await.ok()?.ok()?;
                Some(Fetched { exchange, listing, changes })
            }
        });
        let lists = join_all(lists).map(|all| Event::Relisted(all.into_iter().flatten().collect()));
        ctx.add_message_stream(lists.into_stream());
        // Keep the program awake. Otherwise it could fall asleep between two pages, and each page would
        // wake it again.
        status.life.handle_held();
        self.is_relisting = true;
    }

    fn relisted(&mut self, lists: Vec<Fetched>, status: &mut ToolStatus, ctx: &mut Context<Self>) {
        self.is_relisting = false;
        status.life.handle_released();
        if status.life.is_running() {
            let changed = lists.into_iter().filter_map(|list| status.catalog.put(list));
            self.announce(changed.collect::<BTreeSet<_>>());
            self.compare(status);
            self.save(status, ctx);
        }
    }

    /// Compares its definitions with their record, and logs each difference once.
    fn compare(&self, status: &mut ToolStatus) {
        let Some(now) = self.pins.compare(status).filter(|it| *it != status.difference) else {
            return;
        };
        status.difference = now;
        // The log names no definition, since a template's URI may hold a secret.
        let tool = status.assignment.definition.name();
        match status.withheld() {
            _ if status.difference.is_empty() => {}
            0 => {
                warn!(parent: &self.span, "its definitions have changed; `purser diff {tool}` shows how")
            }
            withheld => {
                warn!(parent: &self.span, withheld, "its definitions have changed, and are withheld; read `purser diff {tool}`, then run `purser approve {tool}`")
            }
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
