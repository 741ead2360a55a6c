//! The Supervisor: it settles attachments, keeps a ServiceTool for each scope key, and retires it.

mod actor;
pub(crate) mod attachments;
mod wishes;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use tokio::sync::oneshot;

use self::actor::{Command, SupervisorActor};
pub(crate) use self::attachments::Conflict;
use crate::config::AgentName;
use crate::daemon::Shared;
use crate::fault::{Fault, StopReason};
use crate::plan::Plan;
use crate::template::Template;
use crate::tool::Tool;
use crate::toolbox::Toolbox;

#[derive(Clone)]
pub(crate) struct Supervisor(Addr<SupervisorActor>);

impl Supervisor {
    /// `declared` is what each agent's program declared at its last start.
    pub(crate) fn start(shared: Rc<Shared>, declared: BTreeMap<AgentName, Vec<Template>>) -> Self {
        Self(SupervisorActor::start(shared, declared))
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
