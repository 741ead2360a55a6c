//! One tool, across the containers that run it one after another. A service and a transient tool
//! differ only in who assigns and stops them: the Supervisor, or the agent.

mod actor;
mod calls;
mod canonical;
mod catalog;
mod definition;
mod deploy;
mod holds;
pub(crate) mod lifecycle;
pub(crate) mod listing;
mod login;
mod mend;
mod mounted_file;
mod pins;
mod stored;
mod subscriptions;
mod tasks;

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Addr;
use bytes::Bytes;
use futures_util::FutureExt;
use purser_wire::Link;
use tokio::sync::{Semaphore, broadcast, mpsc, oneshot};

use self::actor::{Event, ServiceTool};
pub(crate) use self::calls::Freshness;
pub use self::canonical::json_lines;
use self::catalog::Catalog;
pub(crate) use self::definition::{Assignment, Definition};
pub(crate) use self::holds::Session;
use self::lifecycle::{Lifecycle, Waiter};
pub(crate) use self::login::Challenges;
pub use self::login::Watched;
use self::pins::Difference;
pub use self::pins::{DefinitionChange, DefinitionKind};
pub(crate) use self::pins::{Pins, Review, ReviewError};
pub(crate) use self::stored::forget_removed;
pub(crate) use self::tasks::TaskOwner;
use self::tasks::Tasks;
use crate::base::published::{Publisher, Subscriber};
use crate::base::store::Store;
use crate::base::template::TemplateId;
use crate::base::threads::Threads;
use crate::fleet::lifecycle::{Change, State};
use crate::run::Run;
use crate::run::fault::{Fault, StopReason};
use crate::run::launcher::Launcher;

/// How many of a tool's notifications a slow listener may fall behind.
const NOTIFICATIONS_KEPT: usize = 128;

/// How many of a tool's lists are fetched at once. Each holds all its pages in memory.
const FETCHES_AT_ONCE: usize = 4;

/// What a tool's actor publishes, and its handles read.
#[derive(Clone)]
pub(crate) struct ToolStatus {
    pub(crate) assignment: Assignment,
    pub(crate) life: Lifecycle,
    pub(crate) run: Option<Run>,
    /// `None` until its image is known.
    pub(crate) template: Option<TemplateId>,
    /// The digest of its latest run's image.
    image: String,
    /// The image that a launch is waiting for.
    fetching: Option<String>,
    /// The lookup of its stored lists is under way, and may find some.
    is_recalling: bool,
    /// Its agent has a login of its own for it.
    has_own_login: bool,
    catalog: Catalog,
    /// How its definitions differ from their record.
    difference: Difference,
}

impl ToolStatus {
    /// Whether it has a run whose image has another digest.
    pub(crate) fn runs_other_than(&self, digest: &str) -> bool {
        self.run.is_some() && self.image != digest
    }

    pub(crate) fn state(&self) -> State {
        self.life.state(self.run.as_ref().is_some_and(|run| run.status().is_asleep))
    }

    /// Whether clients get its list of tools without waiting for a start.
    pub(crate) fn is_listed(&self) -> bool {
        self.catalog.offer().lists[0].is_some()
    }

    /// How many of its definitions wait for `purser approve`.
    pub(crate) fn withheld(&self) -> usize {
        if self.assignment.definition.is_pinned() { self.difference.unknown } else { 0 }
    }

    /// The image or the vault key that it is waiting for.
    pub(crate) fn waiting(&self) -> Option<String> {
        self.run.as_ref().map_or(self.fetching.clone(), |run| run.status().waiting.clone())
    }
}

/// One tool as a client of the daemon's API.
pub(crate) struct ApiClient {
    /// The tool's status, whose assignment holds its grants.
    pub(crate) status: Subscriber<ToolStatus>,
    /// The connections that its containers make.
    pub(crate) connections: mpsc::UnboundedReceiver<Link>,
}

#[derive(Clone)]
pub(crate) struct ToolFactory {
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) threads: Arc<Threads>,
    pub(crate) store: Store,
    pub(crate) challenges: Challenges,
    pub(crate) pins: Pins,
    /// The API serves each tool that is sent here.
    pub(crate) api_clients: mpsc::UnboundedSender<ApiClient>,
}

impl ToolFactory {
    pub(crate) fn start(&self, assignment: Assignment) -> Tool {
        let name = assignment.definition.name();
        let thread = self.threads.of(assignment.bindings.agent());
        // A call can come before the actor has started, and must not find the tool stopped.
        let mut life = Lifecycle::new(Instant::now());
        life.handle_assigned(Instant::now(), Change::Other, assignment.definition.sleep_after());
        let publisher = Publisher::new(ToolStatus {
            template: assignment.definition.template_id(),
            assignment,
            life,
            run: None,
            fetching: None,
            image: String::new(),
            is_recalling: true,
            has_own_login: false,
            catalog: Catalog::default(),
            difference: Difference::default(),
        });
        let status = publisher.subscribe();
        let (connect, connections) = mpsc::unbounded_channel();
        self.api_clients.send(ApiClient { status: status.clone(), connections }).ok();
        let notifications = broadcast::Sender::new(NOTIFICATIONS_KEPT);
        let (factory, announced) = (self.clone(), notifications.clone());
        let actor =
            thread.start(|ctx| ServiceTool::new(factory, publisher, announced, connect, ctx));
        let fetches = Semaphore::new(FETCHES_AT_ONCE);
        Tool(Arc::new(Handle {
            name,
            actor,
            status,
            notifications,
            fetches,
            tasks: Tasks::default(),
            pins: self.pins.clone(),
        }))
    }
}

/// The handle of one tool. Dropping the last clone stops its container.
#[derive(Clone)]
pub(crate) struct Tool(Arc<Handle>);

struct Handle {
    name: String,
    actor: Addr<ServiceTool>,
    status: Subscriber<ToolStatus>,
    notifications: broadcast::Sender<Bytes>,
    fetches: Semaphore,
    tasks: Tasks,
    pins: Pins,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.actor.do_send(Event::Dropped);
    }
}

impl PartialEq for Tool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Tool {
    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn status(&self) -> Arc<ToolStatus> {
        self.0.status.get()
    }

    pub(crate) fn assignment(&self) -> Assignment {
        self.status().assignment.clone()
    }

    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.name() == name || self.has_template(name)
    }

    pub(crate) fn has_template(&self, name: &str) -> bool {
        self.status().template.as_ref().is_some_and(|id| id.is_named_by(name))
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.status().life.is_stopped()
    }

    /// The names of the secrets that its running program declared.
    pub(crate) fn declared_secrets(&self) -> Vec<String> {
        let names = |run: &Run| run.status().declared.keys().cloned().collect();
        self.status().run.as_ref().map(names).unwrap_or_default()
    }

    /// Its notifications, as `{"method","params"?}`. They include list changes caused by a restart.
    pub(crate) fn notifications(&self) -> broadcast::Receiver<Bytes> {
        self.0.notifications.subscribe()
    }

    /// Keeps the tool running. If its container must change, it is replaced once its calls have
    /// finished.
    pub(crate) fn assign(&self, assignment: Assignment) {
        self.0.actor.do_send(Event::Assign(assignment));
    }

    /// Stops it until the next [`assign`](Self::assign). The future ends when the container is gone.
    pub(crate) fn stop(
        &self,
        reason: StopReason,
        drain: Duration,
    ) -> impl Future<Output = ()> + use<> {
        self.ask(|done| Event::Stop { reason, drain, done }).map(drop)
    }

    /// Resolves when the tool's actor has handled every event sent so far.
    pub(crate) fn flush(&self) -> impl Future<Output = ()> + use<> {
        self.ask(Event::Flush).map(drop)
    }

    /// Replaces the container, and waits until the new one has listed its tools.
    pub(crate) async fn restart(&self) -> Result<(), Fault> {
        self.started(self.ask(Event::Restart).await.unwrap_or_default()).await
    }

    /// Skips a back-off, and waits until it has listed its tools or the next start has failed.
    pub(crate) async fn deployed(&self) -> Result<(), Fault> {
        self.started(self.ask(Event::Needed).await.unwrap_or_default()).await
    }

    /// Waits until it has listed its tools, has failed to start, or has been stopped.
    pub(crate) async fn first_start(&self) {
        self.started(Waiter::default()).await.ok();
    }

    /// Waits until it has its stored lists, or is known to have none.
    pub(crate) async fn recalled(&self) {
        self.wait(|status| (!status.is_recalling).then_some(())).await;
    }

    async fn started(&self, waiter: Waiter) -> Result<(), Fault> {
        self.wait(|status| status.life.start_result(&waiter)).await
    }

    fn ask<T>(&self, event: impl FnOnce(oneshot::Sender<T>) -> Event) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        self.0.actor.do_send(event(reply));
        answer
    }

    async fn wait<T>(&self, check: impl FnMut(&ToolStatus) -> Option<T>) -> T {
        match self.0.status.clone().find(check).await {
            Some(found) => found,
            // The actor outlives its handles, unless the whole process is exiting.
            None => std::future::pending().await,
        }
    }
}
