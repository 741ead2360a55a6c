//! `agents.*` and `agents_templates.*`.

use std::rc::Rc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use indexmap::IndexMap;
use purser_mcp::remote::ChannelServer;
use purser_wire::payload::Failure;
use purser_wire::{Event, Events, Incoming};

use super::{Call, logs, projects};
use crate::base::job::Prompt;
use crate::base::journal::Record;
use crate::doors::api::account::Authority;
use crate::doors::api::methods::*;
use crate::doors::api::{AgentRow, TemplateRow, USAGE, mcp_tags};
use crate::doors::gateway::Endpoint;
use crate::fleet::Fleet;
use crate::fleet::agent::Agent;
use crate::fleet::jobs::Submission;
use crate::fleet::toolbox::follow_agent;
use crate::run::fault::StopReason;

/// The size limit of a tool's message.
const MAX_TEXT: usize = 1 << 20;

pub(super) async fn answer(fleet: &Fleet, call: Call<'_>, events: Events) -> Result<(), Failure> {
    let row = |agent: &Agent| AgentRow::new(agent, fleet.jobs());
    match call.method {
        AgentsList::NAME => call.respond::<AgentsList>(
            fleet.agents().iter().filter(|agent| reaches(call, agent)).map(row),
        ),
        AgentsGet::NAME => {
            let AgentsGet { agent } = call.params()?;
            call.respond::<AgentsGet>([row(&reach(fleet, call, &agent)?)])
        }
        AgentsLogs::NAME => {
            let AgentsLogs { agent, lines } = call.params()?;
            reach(fleet, call, &agent)?;
            // Leave out the output of the agent's tools.
            let is_its_own = move |record: &Record| {
                record.tool.is_none() && record.agent.as_ref() == Some(&agent)
            };
            logs::send_last(fleet, call, lines, is_its_own).await
        }
        TemplatesList::NAME => call.respond::<TemplatesList>(
            templates(fleet).filter(|row| call.require(&row.name).is_ok()),
        ),
        TemplatesGet::NAME => {
            let TemplatesGet { template } = call.params()?;
            call.require(&template)?;
            call.respond::<TemplatesGet>([templates(fleet)
                .find(|row| row.name == template)
                .ok_or_else(Failure::missing)?])
        }
        AgentsMessage::NAME => message(fleet, call).await,
        AgentsMcp::NAME => mcp(fleet, call, events).await,
        AgentsStop::NAME => {
            let AgentsStop { agent } = call.params()?;
            let agent = reach(fleet, call, &agent)?;
            call.audit(&agent.name);
            let cancelled = fleet.jobs().cancel_queued(&agent.name, StopReason::Asked);
            agent.stop(StopReason::Asked, Duration::ZERO).await;
            Ok(cancelled.await?)
        }
        AgentsUrl::NAME => {
            let AgentsUrl { agent, renew } = call.params()?;
            let (agent, path) = (find(fleet, &agent)?, format!("agents/{agent}/mcp"));
            call.respond::<AgentsUrl>([super::access(fleet, &agent.name, &path, renew).await?])
        }
        _ => Err(call.unknown()),
    }
}

/// Does not wait for the reply. A tool may be handling a call from this same agent, and waiting
/// would then deadlock.
async fn message(fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    let AgentsMessage { agent, text, new } = call.params()?;
    let agent = reach(fleet, call, &agent)?;
    if text.len() > MAX_TEXT {
        return Err(Failure::new(
            USAGE,
            format_args!("a tool's message may have {} MiB at most", MAX_TEXT >> 20),
        ));
    }
    call.audit(&agent.name);
    let sender = match call.authority {
        Authority::Tool { name, .. } => format!("tool {name}"),
        Authority::Operator => "operator".to_owned(),
    };
    let prompt = Prompt { text: text.into(), is_new: new };
    let submission = Submission { prompt, sender, once: None };
    let (id, follower) = fleet.jobs().submit(&agent.name, submission).await?;
    let admission = call.admission.clone();
    actix::spawn(follower.end().map(|_| drop(admission)));
    call.respond::<AgentsMessage>([StoredJob { id }])
}

fn templates(fleet: &Fleet) -> impl Iterator<Item = TemplateRow> {
    let mut templates = IndexMap::<_, Vec<_>>::new();
    for agent in fleet.agents() {
        let name = agent.plan().config.template.clone().unwrap_or_else(|| agent.name.to_string());
        templates.entry(name).or_default().push(agent.name);
    }
    templates.into_iter().map(|(name, agents)| TemplateRow { name, agents })
}

fn reaches(call: Call, agent: &Agent) -> bool {
    call.authority.reaches_agent(&agent.name, agent.plan().config.template.as_deref())
}

/// Finds an agent that the caller has a grant for. A tool gets the same error whether the agent is
/// missing or not granted.
fn reach(fleet: &Fleet, call: Call, name: &str) -> Result<Agent, Failure> {
    if call.authority.is_operator() {
        return find(fleet, name);
    }
    fleet.agent(name).filter(|agent| reaches(call, agent)).ok_or_else(Failure::denied)
}

/// Refuses a tool that the agent cannot have. An agent with a container may declare more tools when it
/// runs, so it may name any.
fn check_tool(agent: &Agent, tool: &str) -> Result<(), Failure> {
    let plan = agent.plan();
    let is_listed = plan.config.tools.iter().any(|name| &**name == tool);
    if is_listed && !plan.tools.contains_key(tool) {
        let text = format!("tool {tool} is disabled; run `purser enable {tool}`");
        return Err(Failure::new(USAGE, text));
    }
    if is_listed || !plan.is_outside() || agent.toolbox.get().find(tool).is_some() {
        return Ok(());
    }
    let name = &agent.name;
    Err(Failure::new(
        USAGE,
        format_args!(
            "agent {name} has no tool {tool:?}; add it to the agent's `tools`, and run `purser reload`"
        ),
    ))
}

/// Serves a client until it disconnects. Its project is open for that long.
async fn mcp(fleet: &Fleet, call: Call<'_>, events: Events) -> Result<(), Failure> {
    let AgentsMcp { agent, tool, folder } = call.params()?;
    let agent = find(fleet, &agent)?;
    tool.iter().try_for_each(|tool| check_tool(&agent, tool))?;
    let (agents, mut changes) = (agent.toolbox.clone(), agent.toolbox.subscribe());
    let (client, no_project) = projects::open_client(fleet, &agent, tool.clone(), folder).await;
    call.respond::<AgentsMcp>([no_project])?;

    let thread = agent.thread.clone();
    let endpoint = Endpoint::outside(agent.into(), tool)
        .with_own_session()
        .with_toolbox(client.toolbox.clone());
    let follow = async {
        while changes.next().await.is_some() {
            follow_agent(&agents, &client.toolbox);
        }
    };
    tokio::select! {
        () = thread.run(async || serve_mcp(endpoint, events).await) => Ok(()),
        () = follow => Ok(()),
    }
}

async fn serve_mcp(endpoint: Endpoint, mut events: Events) {
    let server = ChannelServer::new(Rc::new(endpoint));
    while let Some(event) = events.next().await {
        if let Event::Opened(Incoming { request, responder }) = event
            && let Some((channel, body)) = mcp_tags().split(&request)
        {
            actix::spawn(server.clone().answer(channel, body, responder));
        }
    }
}

pub(super) fn find(fleet: &Fleet, name: &str) -> Result<Agent, Failure> {
    fleet.agent(name).ok_or_else(|| {
        let known: Vec<_> = fleet.agents().into_iter().map(|agent| agent.name).collect();
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        Failure::new(USAGE, format_args!("there is no agent {name:?}; the running config has {known}. After adding one, run `purser reload`"))
    })
}
