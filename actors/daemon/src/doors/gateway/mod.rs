//! An agent's tools as one MCP server, for its own program and for clients outside.

mod agents;
mod links;
mod lists;
mod names;
mod notifications;
mod resources;
mod tasks;

use std::fmt::Display;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use futures_util::{FutureExt, StreamExt};
use purser_mcp::raw::Object;
use purser_mcp::{Quota, Request};
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;

pub use self::lists::UNAVAILABLE;
use crate::base::config::{AgentName, ToolConfig};
use crate::doors::monitor::Call;
use crate::fleet::agent::{Agent, InUse};
use crate::fleet::tool::{Freshness, Session, Tool};
use crate::fleet::toolbox::{self, ToolEntry, Toolbox};

/// The length limit of a name or a URI, which is matched against every list and quoted in errors.
const MAX_NAME: usize = 8 << 10;

#[derive(Clone)]
enum Caller {
    /// The agent's own program.
    Inside(AgentName),
    /// An MCP client outside Purser. Its requests may have to start the agent.
    Outside(Arc<Agent>),
}

#[derive(Clone)]
pub(crate) struct Endpoint {
    caller: Caller,
    toolbox: Toolbox,
    /// Serve only this tool, under its own names.
    only: Option<String>,
    session: Session,
}

impl Endpoint {
    pub(crate) fn inside(agent: AgentName, toolbox: Toolbox) -> Self {
        Self { caller: Caller::Inside(agent), toolbox, only: None, session: Session::default() }
    }

    pub(crate) fn outside(agent: Arc<Agent>, only: Option<String>) -> Self {
        let session = agent.toolbox.get().http_session.clone();
        Self { toolbox: agent.toolbox.clone(), caller: Caller::Outside(agent), only, session }
    }

    /// For a client whose session lasts as long as this endpoint does.
    pub(crate) fn with_own_session(self) -> Self {
        Self { session: Session::default(), ..self }
    }

    /// For a client that has a toolbox of its own.
    pub(crate) fn with_toolbox(self, toolbox: Toolbox) -> Self {
        Self { toolbox, ..self }
    }

    fn agent(&self) -> &AgentName {
        match &self.caller {
            Caller::Inside(name) => name,
            Caller::Outside(agent) => &agent.name,
        }
    }

    fn inside_caller(&self) -> Option<&AgentName> {
        if let Caller::Inside(agent) = &self.caller { Some(agent) } else { None }
    }

    /// Starts the agent, if it has tools that exist only while it has a run.
    async fn start_tools(&self) -> Result<Option<InUse>, McpError> {
        let Caller::Outside(agent) = &self.caller else { return Ok(None) };
        if !agent.plan().has_per_run_tools() {
            return Ok(None);
        }
        let error = |why: &dyn Display| {
            McpError::internal(format_args!("agent {} did not start: {why}", agent.name))
        };
        let started = tokio::time::timeout(ToolConfig::DEFAULT_TIMEOUT, agent.start_tools()).await;
        toolbox::follow_agent(&agent.toolbox, &self.toolbox);
        started.map_err(|elapsed| error(&elapsed))?.map(Some).map_err(|why| error(&why))
    }

    async fn find(&self, name: &str) -> Result<(Tool, Option<InUse>), McpError> {
        let is_service = self.toolbox.get().services.iter().any(|entry| entry.name == name);
        let in_use = if is_service { None } else { self.start_tools().await? };
        let tools = self.toolbox.get();
        let entry = tools.find(name).ok_or_else(|| {
            let known: Vec<_> = tools.entries().map(|entry| entry.name.as_str()).collect();
            let known = if known.is_empty() { "no tools".to_owned() } else { known.join(", ") };
            invalid(format_args!("there is no tool {name:?}; this agent has {known}"))
        })?;
        Ok((attached(entry)?, in_use))
    }

    /// Finds the tool for the merged `name` in `params`, and rewrites `params` with the tool's own
    /// name for it. `list` says whether that is the name of a tool or of a prompt.
    async fn resolve<'a>(
        &self,
        params: Object<'a>,
        list: Exchange,
    ) -> Result<(Tool, Option<InUse>, Object<'a>), McpError> {
        let kind = if list == Exchange::ListTools { "tool" } else { "prompt" };
        let merged: String = params
            .get("name")
            .ok_or_else(|| invalid(format_args!("the request needs the `name` of a {kind}")))?;
        check_length("name", &merged)?;
        let (tool, mut name) = names::split(&merged).ok_or_else(|| {
            invalid(format_args!("there is no {kind} {merged:?}; names have the form TOOL_name"))
        })?;
        let (tool, in_use) = self.find(tool).await?;
        let listing;
        if names::may_be_changed(name) {
            listing = tool.list(list, Freshness::Announced, self.inside_caller()).await?;
            let listed = format!("{}_{name}", tool.name());
            let mut originals = listing.iter().map(|item| item.name.as_str());
            name = originals
                .find(|original| names::merge(tool.name(), original) == listed)
                .unwrap_or(name);
        }
        Ok((tool, in_use, params.with("name", name)))
    }

    async fn call(&self, request: Request) -> Answer {
        let mut call = Call::begin(self.agent().clone(), self.toolbox.get().calls.clone());
        let answer = self.deliver(request, &mut call).await;
        call.end(&answer);
        answer
    }

    async fn deliver(&self, mut request: Request, call: &mut Call) -> Answer {
        let asked = Object::parse(&request.params).unwrap_or_default();
        call.set_name(&asked);
        let takes_tasks = asked.raw("task").is_some()
            || request.caller.as_ref().is_some_and(|it| it.options.capabilities.has_tasks());
        let _permit = self.toolbox.get().load.request()?;
        if let Some(agent) = self.called_agent(&asked) {
            return Box::pin(agents::message(self.agent(), agent, &asked)).await;
        }
        let (tool, _in_use) = match &self.only {
            Some(only) => self.find(only).await?,
            None => {
                let (tool, in_use, renamed) = self.resolve(asked, Exchange::ListTools).await?;
                call.set_name(&renamed);
                // Replace the original parameters to free them, since the request is kept until it is
                // answered.
                let params = self.toolbox.get().quota.requests.count(renamed.to_bytes());
                request.params = params;
                (tool, in_use)
            }
        };
        call.set_tool(&tool);
        self.session.note_call(&tool);
        let result = if takes_tasks {
            Box::pin(self.call_for_task(&tool, request)).await?
        } else {
            tool.request(request, self.inside_caller()).await?
        };
        Ok(self.claim_links(&tool, result))
    }

    async fn get_prompt(&self, request: Request) -> Answer {
        let params = Object::parse(&request.params).unwrap_or_default();
        let (tool, _in_use, params) = self.resolve(params, Exchange::ListPrompts).await?;
        let params = params.to_bytes();
        let result = tool.request(Request { params, ..request }, self.inside_caller()).await?;
        Ok(self.claim_links(&tool, result))
    }

    async fn complete(&self, request: Request) -> Answer {
        let params = Object::parse(&request.params).unwrap_or_default();
        let reference = params.object("ref").unwrap_or_default();
        let (tool, _in_use, reference) = match reference.get::<String>("uri") {
            Some(uri) => {
                let (tool, in_use, own) = self.owner(&uri).await?;
                (tool, in_use, reference.with("uri", own))
            }
            None => self.resolve(reference, Exchange::ListPrompts).await?,
        };
        let params = params.clone().with("ref", &reference.to_raw()).to_bytes();
        tool.request(Request { params, ..request }, self.inside_caller()).await
    }

    async fn answer(self, request: Request) -> Answer {
        use Exchange::*;
        let _permit = match request.exchange {
            // A call takes its permit later, in `deliver`, so that a refusal is logged and counted.
            CallTool => None,
            Watch => Some(self.toolbox.get().load.subscription()?),
            _ => Some(self.toolbox.get().load.request()?),
        };
        match (request.exchange, &self.only) {
            (Describe, _) => Ok(Box::pin(self.describe()).await),
            (ReadResource, _) => Box::pin(self.read(request)).await,
            (Watch, _) => Box::pin(self.watch(request)).await,
            (Subscribe | Unsubscribe, _) => Err(invalid("only the daemon subscribes to a tool")),
            (list @ (ListTools | ListResources | ListTemplates | ListPrompts), only) => {
                let turn = self.toolbox.get().load.turn_to_list();
                let _turn = turn.await;
                match only {
                    Some(only) => Box::pin(self.list_one(only, list)).await,
                    None => Ok(Box::pin(self.list_all(list)).await),
                }
            }
            (CallTool, _) => self.call(request).await,
            (GetTask | UpdateTask | CancelTask | TaskResult, _) => {
                Box::pin(self.ask_about_task(request)).await
            }
            (ListTasks, _) => Ok(Box::pin(self.list_tasks(request)).await),
            (GetPrompt, None) => Box::pin(self.get_prompt(request)).await,
            (Complete, None) => Box::pin(self.complete(request)).await,
            (GetPrompt | Complete, Some(only)) => {
                let (tool, _in_use) = self.find(only).await?;
                tool.request(request, self.inside_caller()).await
            }
        }
    }
}

fn attached(entry: &ToolEntry) -> Result<Tool, McpError> {
    entry.tool.clone().map_err(|why| {
        McpError::internal(format_args!("tool {} is not attached: {why}", entry.name))
    })
}

fn check_length(what: &str, name: &str) -> Result<(), McpError> {
    let limit = MAX_NAME >> 10;
    let too_long = || invalid(format_args!("the {what} is longer than the limit of {limit} KiB"));
    (name.len() <= MAX_NAME).then_some(()).ok_or_else(too_long)
}

fn invalid(why: impl Display) -> McpError {
    McpError::new(McpError::INVALID_PARAMS, why)
}

impl purser_mcp::Server for Endpoint {
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer> {
        self.clone().answer(request).boxed_local()
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        notifications::of(&self.toolbox, self.only.clone()).boxed_local()
    }

    fn quota(&self) -> Quota {
        self.toolbox.get().quota.clone()
    }
}
