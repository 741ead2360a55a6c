//! Makes a container ready for an operator's command: started, awake, and with its secrets fed.

use purser_wire::payload::exec::ExecId;
use purser_wire::payload::mcp::McpError;

use crate::fleet::agent::{Agent, InUse};
use crate::fleet::jobs::{Jobs, Turn};
use crate::fleet::toolbox::Toolbox;
use crate::run::fault::{Fault, StopReason};
use crate::run::{Hold, Outcome, Run};

#[derive(Debug, thiserror::Error)]
pub(crate) enum EnterError {
    #[error("has no image, so it has no container; name one of its tools, as AGENT/TOOL")]
    Outside,
    #[error("is not a tool of this agent; `purser ps` lists them")]
    NoTool,
    #[error("did not start: {0}")]
    NotStarted(#[from] Fault),
    #[error("cannot be entered: {0}")]
    Tool(McpError),
    #[error("is on a provider that cannot run commands; upgrade that provider")]
    Unsupported,
}

impl EnterError {
    pub(crate) fn is_usage(&self) -> bool {
        matches!(self, Self::Outside | Self::NoTool)
    }
}

/// While this exists, the container is in use.
pub(crate) struct Entered {
    pub(crate) run: Run,
    _hold: Option<Hold>,
    _turn: Option<Turn>,
    _in_use: Option<InUse>,
}

/// `tool` is a name in the toolbox of the agent, or of one of its clients.
pub(crate) async fn enter(
    jobs: &Jobs,
    agent: &Agent,
    tool: Option<(&Toolbox, &str)>,
    id: ExecId,
) -> Result<Entered, EnterError> {
    match tool {
        Some((toolbox, name)) => enter_tool(agent, toolbox, name, id).await,
        None => enter_agent(jobs, agent, id).await,
    }
}

/// A message ends only when its activity does, so a hold must not share an activity with a message. For
/// an agent with a rotating secret, the hold therefore takes a turn in the job queue. Any other agent
/// runs the command alongside its jobs. If no job is running, a short hold first feeds it the current
/// values.
async fn enter_agent(jobs: &Jobs, agent: &Agent, id: ExecId) -> Result<Entered, EnterError> {
    let rotates = agent.plan().has_rotating_secret();
    let turn = jobs.sole_turn(&agent.name, rotates).await;
    if rotates && turn.is_none() {
        return Err(Fault::from(StopReason::Shutdown).into());
    }
    let (run, in_use) = agent.start().await?;
    let run = run.ok_or(EnterError::Outside)?;
    let hold = if turn.is_some() { Some(hold(&run, id).await?) } else { None };
    run.opened().await.map_err(Fault::at_start)?;
    let mut entered = Entered { run, _hold: hold, _turn: turn, _in_use: Some(in_use) };
    if !rotates && let Some(hold) = entered._hold.take() {
        hold.release().await;
        entered._turn = None;
    }
    Ok(entered)
}

async fn enter_tool(
    agent: &Agent,
    toolbox: &Toolbox,
    name: &str,
    id: ExecId,
) -> Result<Entered, EnterError> {
    let is_known = toolbox.get().services.iter().any(|entry| entry.name == name);
    let needs_run = !is_known && agent.plan().has_per_run_tools();
    let in_use = if needs_run { Some(agent.start_tools().await?) } else { None };
    let tool = toolbox.get().find(name).ok_or(EnterError::NoTool)?.tool.clone()?;
    let run = tool.current_run().await.map_err(EnterError::Tool)?;
    Ok(Entered { _hold: Some(hold(&run, id).await?), run, _turn: None, _in_use: in_use })
}

async fn hold(run: &Run, id: ExecId) -> Result<Hold, EnterError> {
    match run.hold(id).await {
        Ok(hold) => Ok(hold),
        Err(Outcome::Answered(_)) => Err(EnterError::Unsupported),
        Err(Outcome::Refused(why)) => Err(why.into()),
        Err(Outcome::Lost | Outcome::Undelivered) => Err(run.ended().await.at_start().into()),
    }
}

/// What [`enter`] is waiting for, if that is known.
pub(crate) fn waiting(agent: &Agent, tool: Option<(&Toolbox, &str)>) -> Option<String> {
    if let Some((toolbox, tool)) = tool {
        return toolbox.get().find(tool)?.tool.as_ref().ok()?.status().waiting();
    }
    let is_busy = agent.status().run.as_ref().is_some_and(|run| run.status().is_busy);
    let is_behind = is_busy && agent.plan().has_rotating_secret();
    agent.waiting().or(is_behind.then(|| "the work that holds its rotating secret".to_owned()))
}
