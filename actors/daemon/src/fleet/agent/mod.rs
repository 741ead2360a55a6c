//! One agent: its run, which starts when it is needed, and its transient tools.

mod actor;
mod deploy;
pub(crate) mod lifecycle;
mod messages;

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Addr;
use futures_util::FutureExt;
use tokio::sync::oneshot;

use self::actor::{AgentActor, Event};
use self::deploy::Deployer;
pub(crate) use self::deploy::ServeTools;
use self::lifecycle::{Lifecycle, Settings};
pub(crate) use self::messages::MessageError;
use crate::base::config::AgentName;
use crate::base::published::{Publisher, Subscriber};
use crate::base::threads::Thread;
use crate::fleet::lifecycle::State;
use crate::fleet::plan::Plan;
use crate::fleet::supervisor::Supervisor;
use crate::fleet::tool::ToolFactory;
use crate::fleet::toolbox::{Toolbox, Tools};
use crate::run::fault::{Fault, StopReason};
use crate::run::{DRAIN, Run};

/// What an agent's actor publishes, and its handles read.
#[derive(Clone)]
pub(crate) struct AgentStatus {
    pub(crate) life: Lifecycle,
    pub(crate) run: Option<Run>,
    plan: Arc<Plan>,
    /// The image that a launch is waiting for.
    fetching: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Agent {
    pub(crate) name: AgentName,
    pub(crate) toolbox: Toolbox,
    pub(crate) thread: Thread,
    actor: Addr<AgentActor>,
    status: Subscriber<AgentStatus>,
}

impl PartialEq for Agent {
    fn eq(&self, other: &Self) -> bool {
        self.actor == other.actor
    }
}

/// While this exists, the agent is not idle.
pub(crate) struct InUse(Addr<AgentActor>);

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.do_send(Event::UseEnded);
    }
}

impl Agent {
    pub(crate) fn new(
        plan: Arc<Plan>,
        factory: ToolFactory,
        supervisor: Supervisor,
        serve_tools: ServeTools,
    ) -> Self {
        let name = plan.name.clone();
        let toolbox = Toolbox::new(Tools::new(&name, factory.launcher.providers.budget()));
        let life = Lifecycle::new(Instant::now(), settings(&plan));
        let publisher = Publisher::new(AgentStatus { life, run: None, plan, fetching: None });
        let (status, thread) = (publisher.subscribe(), factory.threads.of(&name));
        let deployer = Deployer { factory, supervisor, serve_tools, toolbox: toolbox.clone() };
        let actor = thread.start(|_| AgentActor::new(deployer, publisher));
        Self { name, toolbox, thread, actor, status }
    }

    pub(crate) fn status(&self) -> Arc<AgentStatus> {
        self.status.get()
    }

    pub(crate) fn plan(&self) -> Arc<Plan> {
        self.status().plan.clone()
    }

    /// The image or the vault key that the agent is waiting for. During a start, this includes its
    /// tools.
    pub(crate) fn waiting(&self) -> Option<String> {
        let AgentStatus { life, run, fetching, .. } = &*self.status();
        let own = run.as_ref().map_or(fetching.clone(), |run| run.status().waiting.clone());
        if own.is_some() || life.state() != State::Starting {
            return own;
        }
        self.toolbox.get().entries().flat_map(|entry| &entry.tool).find_map(|tool| {
            Some(format!("tool {}, which waits for {}", tool.name(), tool.status().waiting()?))
        })
    }

    /// A run that no longer matches the plan ends when its work is done.
    pub(crate) fn replan(&self, plan: Arc<Plan>) {
        self.actor.do_send(Event::Reload(plan));
    }

    /// Resolves when the agent's actor has handled every event sent so far.
    pub(crate) fn flush(&self) -> impl Future<Output = ()> + use<> {
        let (done, flushed) = oneshot::channel();
        self.actor.do_send(Event::Flush(done));
        flushed.map(drop)
    }

    /// Ends the run, if there is one. The future ends when it and its transient tools are gone.
    /// After a stop for [`StopReason::Removed`] or [`StopReason::Shutdown`] none starts again.
    pub(crate) fn stop(
        &self,
        reason: StopReason,
        drain: Duration,
    ) -> impl Future<Output = ()> + use<> {
        let (done, stopped) = oneshot::channel();
        self.actor.do_send(Event::Stop { reason, drain, done });
        stopped.map(drop)
    }

    /// Replaces the run, and waits until the new one has its id.
    pub(crate) async fn restart(&self) -> Result<(), Fault> {
        self.stop(StopReason::Restart, DRAIN).await;
        let (run, _in_use) = self.start().await?;
        if let Some(run) = run { run.opened().await.map_err(Fault::at_start) } else { Ok(()) }
    }

    /// Starts a run unless there is one, and waits until its tools are in the toolbox.
    pub(crate) async fn start_tools(&self) -> Result<InUse, Fault> {
        let (run, in_use) = self.start().await?;
        let Some(run) = run else { return Ok(in_use) };
        let mut toolbox = self.toolbox.subscribe();
        tokio::select! {
            biased;
            fault = run.ended() => Err(fault.at_start()),
            _ = toolbox.find(|tools| tools.transients.as_ref().map(drop)) => Ok(in_use),
        }
    }

    /// Starts a run unless there is one. An outside agent has no container, and so no `Run`.
    pub(crate) async fn start(&self) -> Result<(Option<Run>, InUse), Fault> {
        let (reply, started) = oneshot::channel();
        self.actor.do_send(Event::Use(reply));
        let in_use = InUse(self.actor.clone());
        Ok((started.await.map_err(|_| StopReason::Removed)??, in_use))
    }
}

fn settings(plan: &Plan) -> Settings {
    Settings { is_outside: plan.is_outside(), idle: plan.idle }
}
