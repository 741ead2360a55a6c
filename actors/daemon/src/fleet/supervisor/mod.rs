//! The Supervisor: it settles attachments, keeps a ServiceTool for each scope key, and retires it.

mod actor;
pub(crate) mod attachments;
mod clients;
mod declarations;
mod requests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use tokio::sync::oneshot;

use self::actor::{Command, SupervisorActor};
use self::attachments::Conflict;
pub(crate) use self::clients::{Client, ClientId};
use crate::base::config::{AgentName, Project, ToolName};
use crate::base::store::Store;
use crate::base::template::Template;
use crate::fleet::plan::Plan;
use crate::fleet::tool::{Tool, ToolFactory};
use crate::fleet::toolbox::{self, Toolbox};
use crate::run::fault::{Cause, Fault, StopReason};

impl From<Conflict> for Fault {
    fn from(conflict: Conflict) -> Self {
        Cause::NotAllowed(conflict.to_string()).into()
    }
}

/// Keeps a client's project open until it is dropped.
pub(crate) struct OpenClient {
    pub(crate) id: ClientId,
    pub(crate) toolbox: Toolbox,
    supervisor: Supervisor,
}

impl Drop for OpenClient {
    fn drop(&mut self) {
        self.supervisor.0.do_send(Command::Close(self.id));
    }
}

#[derive(Clone)]
pub(crate) struct Supervisor(Addr<SupervisorActor>);

impl Supervisor {
    /// `declared` is what each agent's program declared at its last start.
    pub(crate) fn start(
        factory: ToolFactory,
        store: Store,
        declared: BTreeMap<AgentName, Vec<Template>>,
    ) -> Self {
        Self(SupervisorActor::start(factory, store, declared))
    }

    /// Settles every agent's attachments as one step. An agent that is not among these is detached.
    pub(crate) async fn apply(&self, agents: Vec<(Arc<Plan>, Toolbox)>, idle: Duration) {
        self.ask(|done| Command::Apply { agents, idle, done }).await;
    }

    /// Settles one agent's attachments at its start, and stores them. A refusal changes nothing.
    pub(crate) async fn declare(
        &self,
        agent: AgentName,
        services: Vec<Template>,
    ) -> Result<(), Fault> {
        let declared = self.ask(|done| Command::Declare { agent, services, done }).await;
        declared.unwrap_or_else(|| Err(StopReason::Shutdown.into()))
    }

    /// Stops the detached services of config tools that are not in `tools`, without waiting for their
    /// idle time.
    pub(crate) fn retire_all_but(&self, tools: Vec<ToolName>) {
        self.0.do_send(Command::RetireAllBut(tools));
    }

    /// Attaches the client's agent to the services of the client's project, and keeps the services in
    /// `toolbox` up to date.
    pub(crate) async fn open(&self, client: Client, toolbox: Toolbox) -> OpenClient {
        let open = OpenClient {
            id: fastrand::u64(..),
            toolbox: toolbox.clone(),
            supervisor: self.clone(),
        };
        self.ask(|done| Command::Open { id: open.id, client, toolbox, done }).await;
        toolbox::flush(open.toolbox.get().service_tools()).await;
        open
    }

    /// Moves an open client to another project.
    pub(crate) async fn enter(&self, id: ClientId, project: Option<Project>) {
        self.ask(|done| Command::Enter { id, project, done }).await;
        toolbox::flush(self.services().await.iter()).await;
    }

    /// From now on, the agent's own toolbox includes its tools that have `project`, running with no
    /// project folder.
    pub(crate) async fn note_http_client(&self, agent: AgentName, toolbox: &Toolbox) {
        self.ask(|done| Command::HttpClient { agent, done }).await;
        toolbox::flush(toolbox.get().service_tools()).await;
    }

    /// Every service that has not retired.
    pub(crate) async fn services(&self) -> Vec<Tool> {
        self.ask(Command::Services).await.unwrap_or_default()
    }

    /// Stops every service and detaches nothing.
    pub(crate) async fn shut_down(&self) {
        self.ask(Command::ShutDown).await;
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.0.do_send(command(reply));
        answer.await.ok()
    }
}
