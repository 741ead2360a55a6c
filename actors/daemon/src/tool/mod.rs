//! One tool, across the containers that run it in turn. A service's is the ServiceTool actor of its
//! scope key; a transient tool is the same actor, wanted only for as long as its agent's run.

mod actor;
mod calls;
mod catalog;
mod definition;
mod deploy;
pub(crate) mod listing;
pub(crate) mod restarts;
mod subscriptions;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Addr;
use bytes::Bytes;
use tokio::sync::{Semaphore, broadcast, oneshot, watch};

use self::actor::{Command, ToolActor};
pub(crate) use self::calls::Freshness;
use self::catalog::Catalog;
pub(crate) use self::definition::{Assignment, Definition};
use crate::api::{State, ToolRow};
use crate::config::Lifetime;
use crate::daemon::Shared;
use crate::fault::{Fault, StopReason};
use crate::run::Run;
use crate::template::TemplateId;

/// How many of a tool's notifications a slow listener may fall behind.
const NOTIFICATIONS_KEPT: usize = 128;

/// How many of its lists are fetched at once. Each gathers its pages in memory.
const FETCHES_AT_ONCE: usize = 4;

struct ToolStatus {
    assignment: Assignment,
    state: State,
    /// From the request on, so that calls queue behind the start.
    run: Option<Run>,
    template: Option<TemplateId>,
    restarts: u32,
    /// What a start is waiting for before there is a run.
    preparing: Option<String>,
    /// Why the last container ended, until the next is deployed.
    fault: Option<Fault>,
    failed_starts: u64,
    /// Waiting for the next attempt is useless: it has never worked, or it needs the operator.
    is_broken: bool,
    /// Until then a list of all tools waits for this one's first start.
    awaited_until: Instant,
    catalog: Catalog,
    /// How many clients watch each resource. Changes to this wake nobody.
    watchers: HashMap<String, usize>,
}

impl ToolStatus {
    fn is_asleep(&self) -> bool {
        self.state == State::Running && self.run.as_ref().is_some_and(|run| run.status().is_asleep)
    }

    /// A program whose resources are watched stays awake to report on them.
    fn review_sleep(&self) {
        if let (Some(run), State::Running) = (&self.run, self.state) {
            let after = self.assignment.definition.sleep_after();
            run.allow_sleep(after.filter(|_| self.watchers.is_empty()));
        }
    }

    fn why_down(&self) -> Fault {
        self.fault.clone().unwrap_or_else(|| StopReason::Removed.into())
    }
}

/// The handle of one tool. When the last clone goes, so does its container.
#[derive(Clone)]
pub(crate) struct Tool(Arc<Handle>);

struct Handle {
    name: String,
    actor: Addr<ToolActor>,
    status: watch::Sender<ToolStatus>,
    notifications: broadcast::Sender<Bytes>,
    fetches: Semaphore,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.actor.do_send(Command::Dropped);
    }
}

impl PartialEq for Tool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Tool {
    pub(crate) fn start(shared: Rc<Shared>, assignment: Assignment) -> Self {
        let name = assignment.definition.name();
        let template = match &assignment.definition {
            Definition::Listed(_) => None,
            Definition::Declared(blueprint) => Some(blueprint.template.id()),
        };
        let status = watch::Sender::new(ToolStatus {
            assignment,
            state: State::Starting,
            run: None,
            template,
            restarts: 0,
            preparing: None,
            fault: None,
            failed_starts: 0,
            is_broken: false,
            awaited_until: Instant::now() + calls::LIST_WAIT,
            catalog: Catalog::default(),
            watchers: HashMap::new(),
        });
        let notifications = broadcast::Sender::new(NOTIFICATIONS_KEPT);
        let actor = ToolActor::start(shared, &name, status.clone(), notifications.clone());
        let fetches = Semaphore::new(FETCHES_AT_ONCE);
        Self(Arc::new(Handle { name, actor, status, notifications, fetches }))
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn assignment(&self) -> Assignment {
        self.status().assignment.clone()
    }

    /// Keeps it running, as this. A changed container is replaced once its calls have finished.
    pub(crate) fn assign(&self, assignment: Assignment) {
        self.0.actor.do_send(Command::Assign(assignment));
    }

    /// Stops it until the next [`assign`](Self::assign). The future says when the container is gone.
    pub(crate) fn stop(
        &self,
        reason: StopReason,
        drain: Duration,
    ) -> impl Future<Output = ()> + use<> {
        let (done, stopped) = oneshot::channel();
        self.0.actor.do_send(Command::Stop { reason, drain, done });
        async {
            stopped.await.ok();
        }
    }

    /// Replaces the container, and waits until the new one is deployed.
    pub(crate) async fn restart(&self) -> Result<(), Fault> {
        self.deployed_after(Command::Restart).await
    }

    /// Waits until it has listed its tools, cutting a back-off short. Fails with the next failed start.
    pub(crate) async fn deployed(&self) -> Result<(), Fault> {
        self.deployed_after(Command::Hurry).await
    }

    /// Waits until it has listed its tools, failed to, or been stopped.
    pub(crate) async fn first_start(&self) {
        self.wait(|it| (it.state != State::Starting || it.failed_starts > 0).then_some(())).await;
    }

    /// What it announces, as `{"method","params"?}`. A change of its list, by a restart too, is announced.
    pub(crate) fn notifications(&self) -> broadcast::Receiver<Bytes> {
        self.0.notifications.subscribe()
    }

    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.name() == name || self.has_template(name)
    }

    pub(crate) fn has_template(&self, name: &str) -> bool {
        self.status().template.as_ref().is_some_and(|id| id.is_named_by(name))
    }

    /// The names that its program declared at its last registration.
    pub(crate) fn declared_secrets(&self) -> Vec<String> {
        self.status()
            .run
            .as_ref()
            .map(|run| run.status().declared.keys().cloned().collect())
            .unwrap_or_default()
    }

    /// The image or the key that it is waiting for.
    pub(crate) fn waiting(&self) -> Option<String> {
        let status = self.status();
        status.run.as_ref().map_or(status.preparing.clone(), |run| run.status().waiting.clone())
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.status().state == State::Stopped
    }

    pub(crate) fn row(&self) -> ToolRow {
        let waiting = self.waiting();
        let status = self.status();
        let state = if status.is_asleep() { State::Sleeping } else { status.state };
        let run = status.run.as_ref().map(Run::status);
        let scope = match status.assignment.definition.lifetime() {
            Lifetime::Transient => None,
            Lifetime::Service(scope) => Some(scope),
        };
        ToolRow {
            name: self.name().to_owned(),
            kind: if scope.is_some() { "service" } else { "transient" }.to_owned(),
            scope,
            template: status.template.as_ref().map(ToString::to_string),
            state,
            attached: status.assignment.agents.clone(),
            restarts: status.restarts,
            run: run.as_ref().and_then(|run| run.id.clone()),
            pid: run.as_ref().and_then(|run| run.pid),
            waiting,
            error: status.fault.as_ref().and_then(Fault::as_error),
        }
    }

    fn status(&self) -> watch::Ref<'_, ToolStatus> {
        self.0.status.borrow()
    }

    async fn deployed_after(
        &self,
        command: fn(oneshot::Sender<u64>) -> Command,
    ) -> Result<(), Fault> {
        let (taken, failed_starts) = oneshot::channel();
        self.0.actor.do_send(command(taken));
        let failed_before = failed_starts.await.unwrap_or_default();
        self.wait(|status| match status.state {
            State::Running => Some(Ok(())),
            state => (state == State::Stopped || status.failed_starts > failed_before)
                .then(|| Err(status.why_down())),
        })
        .await
    }

    async fn wait<T>(&self, mut verdict: impl FnMut(&ToolStatus) -> Option<T>) -> T {
        let mut status = self.0.status.subscribe();
        loop {
            if let Some(verdict) = verdict(&status.borrow_and_update()) {
                return verdict;
            }
            // This handle has a sender, so the channel cannot close.
            status.changed().await.ok();
        }
    }
}
