//! One agent: its run, which starts when it is needed, and its transient tools.

mod actor;
mod declared;
mod deploy;
mod messages;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use tokio::sync::{oneshot, watch};

use self::actor::{AgentActor, Command};
pub(crate) use self::declared::{DeclarationError, check_declared};
use self::deploy::Deployment;
pub(crate) use self::messages::MessageError;
use crate::api::{AgentRow, State};
use crate::config::AgentName;
use crate::daemon::Shared;
use crate::fault::{Fault, StopReason};
use crate::plan::Plan;
use crate::run::{DRAIN, Run};
use crate::supervisor::Supervisor;
use crate::toolbox::Toolbox;

struct AgentStatus {
    plan: Arc<Plan>,
    state: State,
    run: Option<Run>,
    /// What a start is waiting for before there is a run.
    preparing: Option<String>,
    /// Why the last run ended, until the next begins.
    fault: Option<Fault>,
}

/// The handle of one agent.
#[derive(Clone)]
pub(crate) struct Agent {
    pub(crate) name: AgentName,
    pub(crate) toolbox: Toolbox,
    actor: Addr<AgentActor>,
    status: watch::Receiver<AgentStatus>,
}

/// Keeps a run from counting as idle.
pub(crate) struct InUse(Addr<AgentActor>);

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.do_send(Command::Unused);
    }
}

impl Agent {
    pub(crate) fn new(shared: Rc<Shared>, supervisor: Supervisor, plan: Arc<Plan>) -> Self {
        let (name, toolbox) = (plan.name.clone(), Toolbox::default());
        let stopped = AgentStatus {
            plan: plan.clone(),
            state: State::Stopped,
            run: None,
            preparing: None,
            fault: None,
        };
        let (publisher, status) = watch::channel(stopped);
        let actor = AgentActor::start(
            Deployment { shared, supervisor, plan, toolbox: toolbox.clone() },
            publisher,
        );
        Self { name, toolbox, actor, status }
    }

    pub(crate) fn plan(&self) -> Arc<Plan> {
        self.status.borrow().plan.clone()
    }

    /// A run that no longer matches the plan ends when its work is done.
    pub(crate) fn replan(&self, plan: Arc<Plan>) {
        self.actor.do_send(Command::Replan(plan));
    }

    /// Ends the run, if there is one. The future says when it and its transient tools are gone.
    /// After a stop for [`StopReason::Removed`] or [`StopReason::Shutdown`] none starts again.
    pub(crate) fn stop(
        &self,
        reason: StopReason,
        drain: Duration,
    ) -> impl Future<Output = ()> + use<> {
        let (done, stopped) = oneshot::channel();
        self.actor.do_send(Command::Stop { reason, drain, done });
        async {
            stopped.await.ok();
        }
    }

    /// Starts a run unless there is one. An outside agent's has no container.
    async fn start(&self) -> Result<(Option<Run>, InUse), Fault> {
        let (reply, started) = oneshot::channel();
        self.actor.do_send(Command::Use(reply));
        let in_use = InUse(self.actor.clone());
        Ok((started.await.map_err(|_| StopReason::Removed)??, in_use))
    }

    /// Replaces the run, and waits until the new one has its id.
    pub(crate) async fn restart(&self) -> Result<(), Fault> {
        self.stop(StopReason::Restart, DRAIN).await;
        let (run, _in_use) = self.start().await?;
        if let Some(run) = run { run.opened().await.map_err(Fault::at_start) } else { Ok(()) }
    }

    /// Makes sure that the toolbox has the tools that come with a run, starting one if need be.
    pub(crate) async fn lend_tools(&self) -> Result<InUse, Fault> {
        let (run, in_use) = self.start().await?;
        let Some(run) = run else { return Ok(in_use) };
        let mut toolbox = self.toolbox.subscribe();
        tokio::select! {
            biased;
            fault = run.ended() => Err(fault.at_start()),
            _ = toolbox.wait_for(|tools| tools.transients.is_some()) => Ok(in_use),
        }
    }

    fn is_busy(&self) -> bool {
        self.status.borrow().run.as_ref().is_some_and(|run| run.status().is_busy)
    }

    /// The image or the key that it, or a tool that its start depends on, is waiting for.
    fn waiting(&self) -> Option<String> {
        let status = self.status.borrow();
        let own = status
            .run
            .as_ref()
            .map_or(status.preparing.clone(), |run| run.status().waiting.clone());
        own.or_else(|| {
            let tools = self.toolbox.borrow();
            let mut tools = tools
                .slots()
                .flat_map(|slot| &slot.tool)
                .filter(|_| status.state == State::Starting);
            tools.find_map(|tool| {
                Some(format!("tool {}, which waits for {}", tool.name(), tool.waiting()?))
            })
        })
    }

    pub(crate) fn row(&self) -> AgentRow {
        let waiting = self.waiting();
        let status = self.status.borrow();
        let run = status.run.as_ref().map(Run::status);
        AgentRow {
            name: self.name.clone(),
            state: status.state,
            run: run.as_ref().and_then(|run| run.id.clone()),
            pid: run.as_ref().and_then(|run| run.pid),
            outside: status.plan.config.container.is_none(),
            waiting,
            error: status.fault.as_ref().and_then(Fault::as_error),
        }
    }
}
