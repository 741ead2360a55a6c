//! Routes each request about a task to the tool that made it, for the client whose call made it.
//!
//! A client knows a task by its server's id. If it has that id from another tool already, the id
//! is [qualified](links::qualify).

use bytes::Bytes;
use purser_mcp::Request;
use purser_mcp::raw::Object;
use purser_mcp::task::{self, Task};
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;

use super::{Endpoint, invalid, links};
use crate::fleet::tool::{Freshness, TaskOwner, Tool};

const MAX_ID: usize = 1024;

impl Endpoint {
    /// Makes a call that may become a task. Its `name` is the tool's own.
    pub(super) async fn call_for_task(&self, tool: &Tool, mut request: Request) -> Answer {
        let owner = self.task_owner(&request);
        if let Some(params) = self.ask_for_required_task(tool, &request.params).await {
            request.params = params;
        }
        let result = tool.request(request, self.inside_caller()).await?;
        let Some(task) = Task::made_by(&result) else { return Ok(result) };
        if task.id.len() > MAX_ID {
            let tool = tool.name();
            let why = format_args!("tool {tool} made a task whose id is over {MAX_ID} bytes long");
            return Err(McpError::internal(why));
        }
        tool.add_task(owner.clone(), &task);
        Ok(self.rename_task(&owner, tool, &task.id, result))
    }

    /// Adds `task` to the parameters if the called tool requires it. A server on an older MCP version
    /// makes a task only when asked to, and a client on a newer one never asks.
    async fn ask_for_required_task(&self, tool: &Tool, params: &Bytes) -> Option<Bytes> {
        let params = Object::parse(params).filter(|it| it.raw("task").is_none())?;
        let name: String = params.get("name")?;
        let tools = tool.list(Exchange::ListTools, Freshness::Announced, self.inside_caller());
        let tools = tools.await.ok()?;
        let listed = Object::parse(tools.named(&name)?.json.get().as_bytes())?;
        let is_required = listed.object("execution")?.get("taskSupport") == Some("required");
        is_required.then(|| params.with("task", &Object::default().to_raw()).to_bytes())
    }

    pub(super) async fn ask_about_task(&self, request: Request) -> Answer {
        let params = Object::parse(&request.params).unwrap_or_default();
        let known: String = params.get(task::ID).ok_or_else(|| invalid("it needs a `taskId`"))?;
        let (id, name) = links::split(&known).map_or((&*known, None), |(id, it)| (id, Some(it)));
        let (owner, exchange) = (self.task_owner(&request), request.exchange);
        let mut holders = self.task_holders(&owner, id).into_iter();
        let tool = holders.find(|tool| name.is_none_or(|name| name == tool.name()));
        let tool = tool.ok_or_else(|| invalid("this client has no task with that `taskId`"))?;
        let (_, _in_use) = self.find(tool.name()).await?;
        let params = params.with(task::ID, id).to_bytes();
        let answer = tool.request(Request { params, ..request }, self.inside_caller()).await;
        let settled = || Task { id: id.into(), ttl: None, is_settled: true };
        let state = match &answer {
            Ok(_) if matches!(exchange, Exchange::TaskResult | Exchange::CancelTask) => {
                Some(settled())
            }
            Ok(state) => Object::parse(state).and_then(|state| Task::read(&state)),
            // The server does not know the task any more.
            Err(error) => (error.code == McpError::INVALID_PARAMS && exchange == Exchange::GetTask)
                .then(settled),
        };
        state.filter(|state| state.id == id).inspect(|state| tool.update_task(state));
        let result = self.claim_links(&tool, answer?);
        Ok(if known == id { result } else { task::with_id(result, &known) })
    }

    /// Asks for each of the client's own tasks. A server's own list would have other clients' too.
    pub(super) async fn list_tasks(&self, request: Request) -> Bytes {
        let (owner, mut states) = (self.task_owner(&request), Vec::new());
        for tool in self.served_tools() {
            for id in tool.tasks_of(&owner) {
                let params = Object::default().with(task::ID, &id).to_bytes();
                let get = Request::plain(Exchange::GetTask, params);
                if let Ok(state) = tool.request(get, self.inside_caller()).await {
                    let state = self.rename_task(&owner, &tool, &id, state);
                    states.extend(Object::parse(&state).map(|state| state.to_raw()));
                }
            }
        }
        Object::default().with("tasks", &states).to_bytes()
    }

    fn task_owner(&self, request: &Request) -> TaskOwner {
        let client = request.caller.as_ref().map_or(0, |caller| caller.options.client);
        TaskOwner { agent: self.agent().clone(), client }
    }

    fn served_tools(&self) -> Vec<Tool> {
        let tools = self.toolbox.get();
        match &self.only {
            Some(only) => tools.find(only).into_iter().flat_map(|it| it.tool.clone()).collect(),
            None => tools.entries().flat_map(|it| it.tool.clone()).collect(),
        }
    }

    /// The tools that have a task of this client with this id, oldest task first.
    fn task_holders(&self, owner: &TaskOwner, id: &str) -> Vec<Tool> {
        let made = |tool: Tool| Some((tool.task_made_at(owner, id)?, tool));
        let mut holders: Vec<_> = self.served_tools().into_iter().filter_map(made).collect();
        holders.sort_by_key(|(made_at, _)| *made_at);
        holders.into_iter().map(|(_, tool)| tool).collect()
    }

    /// Puts the id by which the client knows the task into a result.
    fn rename_task(&self, owner: &TaskOwner, tool: &Tool, id: &str, result: Bytes) -> Bytes {
        if self.task_holders(owner, id).first() == Some(tool) && links::split(id).is_none() {
            return result;
        }
        task::with_id(result, &links::qualify(id, tool.name()))
    }
}
