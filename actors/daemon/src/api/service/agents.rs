//! `agents.*`.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use purser_wire::payload::agent::Message;
use purser_wire::payload::secret::Secret;
use purser_wire::payload::{Failure, outcome};
use purser_wire::{Event, Events, Incoming, Scope};
use secrecy::ExposeSecret;

use super::{Call, left};
use crate::agent::Agent;
use crate::api::methods::*;
use crate::api::{USAGE, mcp_tags};
use crate::daemon::Daemon;
use crate::fault::StopReason;
use crate::gateway::Endpoint;

pub(super) async fn answer(daemon: &Daemon, call: Call<'_>, events: Events) -> Result<(), Failure> {
    match call.method {
        AgentsList::NAME => call.respond::<AgentsList>(daemon.agents().iter().map(Agent::row)),
        AgentsMessage::NAME => {
            let AgentsMessage { agent, text } = call.params()?;
            let agent = find(daemon, &agent)?;
            tokio::select! {
                sent = message(&agent, &text, call.scope) => sent,
                () = left(events) => Ok(()),
            }
        }
        AgentsMcp::NAME => {
            let AgentsMcp { agent } = call.params()?;
            let endpoint = Endpoint::outside(find(daemon, &agent)?, None);
            call.respond::<AgentsMcp>([()])?;
            serve_mcp(endpoint, events).await;
            Ok(())
        }
        AgentsStop::NAME => {
            let AgentsStop { agent } = call.params()?;
            find(daemon, &agent)?.stop(StopReason::Operator, Duration::ZERO).await;
            Ok(())
        }
        AgentsUrl::NAME => {
            let AgentsUrl { agent, renew } = call.params()?;
            let access = daemon.access(&find(daemon, &agent)?.name, renew).await;
            let (url, token) = access.map_err(|error| Failure::new("store", error))?;
            call.respond::<AgentsUrl>([Access {
                url,
                token: Secret::from_text(token.expose_secret()),
            }])
        }
        _ => Err(call.unknown()),
    }
}

async fn message(agent: &Agent, text: &str, scope: &Scope) -> Result<(), Failure> {
    let show = async |chunk: Bytes| {
        scope.respond(outcome::ok(&chunk));
        scope.flushed().await;
    };
    let sent = agent.message(Message::text(uuid::Uuid::new_v4().to_string(), text), show).await;
    sent.map_err(|error| error.into_failure(&agent.name))
}

async fn serve_mcp(endpoint: Endpoint, mut events: Events) {
    let endpoint = Rc::new(endpoint);
    while let Some(event) = events.next().await {
        if let Event::Opened(Incoming { request, responder }) = event
            && let Some((channel, body)) = mcp_tags().split(&request)
        {
            actix::spawn(purser_mcp::remote::answer(endpoint.clone(), channel, body, responder));
        }
    }
}

pub(super) fn find(daemon: &Daemon, name: &str) -> Result<Agent, Failure> {
    daemon.agent(name).ok_or_else(|| {
        let known: Vec<_> = daemon.agents().into_iter().map(|agent| agent.name).collect();
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        Failure::new(USAGE, format_args!("there is no agent {name:?}; the running config has {known}. After adding one, run `purser reload`"))
    })
}
