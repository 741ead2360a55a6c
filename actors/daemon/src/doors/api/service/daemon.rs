//! `daemon.*`, which only the operator may call, and `events.list`.

use futures_util::future::join_all;
use purser_wire::payload::{Failure, outcome};

use super::agents::find;
use super::{Call, logs};
use crate::base::journal::Author;
use crate::doors::api::USAGE;
use crate::doors::api::methods::*;
use crate::doors::monitor;
use crate::fleet::shutdown::Progress;
use crate::fleet::tool::Tool;
use crate::fleet::{DaemonError, Fleet, METRICS_OWNER};
use crate::run::fault::Fault;

pub(super) async fn answer(fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    match call.method {
        EventsList::NAME => {
            let EventsList { lines } = call.params()?;
            logs::send_last(fleet, call, lines, |record| record.author == Author::Actor).await
        }
        Describe::NAME => {
            let Describe { name } = call.params()?;
            let unknown = || {
                Failure::new(
                    USAGE,
                    format_args!("no tool, and no agent with an image, is named {name:?}"),
                )
            };
            call.respond::<Describe>([fleet.describe(&name).await.ok_or_else(unknown)??])
        }
        Restart::NAME => {
            let Restart { name } = call.params()?;
            call.respond::<Restart>(restart(fleet, &name).await?)
        }
        ShutDown::NAME => shut_down(fleet, call).await,
        DaemonUsage::NAME => call.respond::<DaemonUsage>([monitor::usage(fleet).await]),
        MetricsUrl::NAME => {
            let MetricsUrl { renew } = call.params()?;
            let access = super::access(fleet, METRICS_OWNER, "metrics", renew).await?;
            call.respond::<MetricsUrl>([access])
        }
        Reload::NAME => fleet.reload().await.map_err(|error| {
            let is_usage = matches!(error, DaemonError::Config(_) | DaemonError::NeedsRestart(_));
            Failure::new(if is_usage { USAGE } else { "daemon" }, error)
        }),
        _ => Err(call.unknown()),
    }
}

async fn shut_down(fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    let ShutDown { force } = call.params()?;
    let refusal = |why: String| {
        Failure::new("store", format_args!("{why}. `purser down --force` exits and loses it"))
    };
    if force {
        fleet.shutdown().force();
    } else if let Some(unsaved) = fleet.vault().stalled_writes().await {
        return Err(refusal(format!("the daemon has not stopped, because {unsaved}")));
    }
    let mut progress = fleet.shutdown().request();
    loop {
        let now = progress.borrow_and_update().clone();
        match now {
            Progress::Stalled(unsaved) if !force && fleet.vault().unsaved().await.is_some() => {
                return Err(refusal(format!(
                    "the containers are stopped, but {unsaved}. The daemon exits once it is stored"
                )));
            }
            Progress::Ended(Ok(())) => break call.respond::<ShutDown>([()])?,
            Progress::Ended(Err(why)) => {
                break call.scope.respond(outcome::error(&Failure::new("daemon", why)));
            }
            Progress::NoOutcome | Progress::Stalled(_) => progress.changed().await.ok(),
        };
    }
    call.scope.flushed().await;
    drop(progress);
    // Never finish the scope, so that the client waits until the daemon's exit closes the link.
    std::future::pending().await
}

async fn restart(fleet: &Fleet, name: &str) -> Result<Vec<String>, Failure> {
    let report = |what: String, restarted: Result<(), Fault>| match restarted {
        Ok(()) => Ok(what),
        Err(why) => Err(Failure::new("start", format_args!("{what} did not start: {why}"))),
    };
    let tools: Vec<_> = match name.split_once('/') {
        Some((agent, tool)) => {
            let agent = find(fleet, agent)?.name;
            let is_its = |it: &Tool| it.is_named(tool) && it.assignment().agents.contains(&agent);
            fleet.tools().await.into_iter().filter(is_its).collect()
        }
        None => fleet.tools().await.into_iter().filter(|tool| tool.is_named(name)).collect(),
    };
    if let Some(agent) =
        fleet.agent(name).filter(|agent| tools.is_empty() || !agent.plan().is_outside())
    {
        return Ok(vec![report(format!("agent {name}"), agent.restart().await)?]);
    }
    if tools.is_empty() {
        return Err(Failure::new(
            USAGE,
            format_args!("no agent or running tool is named {name:?}; `purser ps` lists them"),
        ));
    }
    let restarts = tools
        .iter()
        .map(async |tool| report(format!("tool {}", tool.name()), tool.restart().await));
    join_all(restarts).await.into_iter().collect()
}
