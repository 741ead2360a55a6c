//! `login.*`, the daemon's part of `purser login`. Only the operator may call these.

use purser_wire::Events;
use purser_wire::payload::Failure;
use purser_wire::payload::redirect::Redirect;
use url::{Position, Url};

use super::{Call, disconnected};
use crate::doors::api::USAGE;
use crate::doors::api::methods::*;
use crate::fleet::Fleet;
use crate::fleet::tool::Tool;

pub(super) async fn answer(fleet: &Fleet, call: Call<'_>, events: Events) -> Result<(), Failure> {
    match call.method {
        LoginChallenges::NAME => {
            let LoginChallenges { tool, server } = call.params()?;
            call.respond::<LoginChallenges>(fleet.challenges().of(tool, server))
        }
        LoginWatch::NAME => {
            let tool = find(fleet, call.params()?).await?;
            let report = async |event| {
                call.respond::<LoginWatch>([event]).ok();
                call.scope.flushed().await;
            };
            tokio::select! {
                why = tool.restart_and_watch(report) => {
                    Err(Failure::new("start", format_args!("tool {} has ended: {why}", tool.name())))
                }
                () = disconnected(events) => Ok(()),
            }
        }
        LoginRedirect::NAME => {
            let LoginRedirect { run: id, url } = call.params()?;
            let url = Url::parse(&url).map_err(|error| Failure::new(USAGE, error))?;
            let redirect = Redirect {
                port: url.port_or_known_default().unwrap_or_default(),
                host: url[Position::BeforeHost..Position::AfterPort].into(),
                target: url[Position::BeforePath..Position::AfterQuery].into(),
            };
            let mut runs = fleet.tools().await.into_iter().filter_map(|it| it.status().run.clone());
            let run = runs.find(|run| run.status().id.as_ref() == Some(&id));
            let run = run.ok_or_else(|| Failure::new("program", "its container has ended"))?;
            call.respond::<LoginRedirect>([run.redirect(&redirect).await?])
        }
        _ => Err(call.unknown()),
    }
}

/// Each container of a tool has its own home folder, and so its own login.
async fn find(fleet: &Fleet, LoginWatch { tool, agent }: LoginWatch) -> Result<Tool, Failure> {
    let agents = |tool: &Tool| tool.assignment().agents;
    let is_meant = |name: &str| agent.as_deref().is_none_or(|agent| agent == name);
    let mut tools = fleet.tools().await;
    tools.retain(|it| it.name() == tool && agents(it).iter().any(|name| is_meant(name)));
    let problem = match tools.first() {
        Some(first) if tools.iter().all(|it| agents(it) == agents(first)) => {
            return Ok(first.clone());
        }
        Some(_) => "has a container for each of several agents; choose one with `--agent`",
        None => "has no container; list it in an agent's `tools`, as a service",
    };
    Err(Failure::new(USAGE, format_args!("tool {tool} {problem}")))
}
