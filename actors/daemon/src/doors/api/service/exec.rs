//! `containers.exec`, which only the operator may call.

use std::time::Duration;

use futures_util::StreamExt;
use purser_wire::payload::Failure;
use purser_wire::payload::exec::ExecId;
use purser_wire::tags::Channel;
use purser_wire::{Event, Events, Incoming, Inflow};

use super::agents::find;
use super::{Call, disconnected};
use crate::doors::api::methods::{ContainersExec, ExecEvent};
use crate::doors::api::{USAGE, exec_tags};
use crate::fleet::Fleet;
use crate::fleet::exec::{self, Entered};

/// How often to check what a waiting exec is waiting for, and report it to the caller.
const WAIT_REPORTS: Duration = Duration::from_millis(250);

pub(super) async fn answer(
    fleet: &Fleet,
    call: Call<'_>,
    mut events: Events,
) -> Result<(), Failure> {
    let ContainersExec { name, folder } = call.params()?;
    let (agent, tool) = name.split_once('/').map_or((&*name, None), |(a, tool)| (a, Some(tool)));
    let agent = find(fleet, agent).map_err(|error| names_a_tool(fleet, &name).unwrap_or(error))?;
    let id = ExecId(fastrand::u64(..));
    let mut client = None;
    if let Some(tool) = tool.filter(|tool| agent.plan().project_tools().any(|it| it == *tool)) {
        client =
            Some(super::projects::open_client(fleet, &agent, Some(tool.into()), folder).await.0);
    }
    let tool = tool.map(|name| (client.as_ref().map_or(&agent.toolbox, |it| &it.toolbox), name));
    let report_waits = async {
        let mut reported = None;
        loop {
            tokio::time::sleep(WAIT_REPORTS).await;
            let waiting = exec::waiting(&agent, tool).filter(|it| reported.as_ref() != Some(it));
            reported = waiting.clone().or(reported);
            call.respond::<ContainersExec>(waiting.map(ExecEvent::Waiting)).ok();
        }
    };
    let entered = tokio::select! {
        entered = exec::enter(fleet.jobs(), &agent, tool, id) => entered,
        () = disconnected(&mut events) => return Ok(()),
        never = report_waits => never,
    };
    let entered = entered.map_err(|error| {
        Failure::new(if error.is_usage() { USAGE } else { "start" }, format_args!("{name} {error}"))
    })?;
    tracing::info!(parent: entered.run.span(), "the operator runs a command in it");
    call.respond::<ContainersExec>([ExecEvent::Ready(id)])?;
    relay(&entered, events).await;
    Ok(())
}

/// The error for a tool's name that lacks its agent. `None` if no agent has such a tool.
fn names_a_tool(fleet: &Fleet, name: &str) -> Option<Failure> {
    let agent = fleet.agents().into_iter().find(|it| it.plan().tools.contains_key(name))?;
    let text = format!("{name} is a tool; name it with its agent, as in {}/{name}", agent.name);
    Some(Failure::new(USAGE, text))
}

/// Opens each of the caller's channels again on the run, until the caller leaves.
async fn relay(entered: &Entered, mut events: Events) {
    let mut channels = tokio::task::JoinSet::new();
    while let Some(event) = events.next().await {
        while channels.try_join_next().is_some() {}
        if let Event::Opened(Incoming { request, mut responder }) = event
            && let Some((channel @ (Channel::Exec | Channel::ExecInput), body)) =
                exec_tags().split(&request)
        {
            let mut answers = Inflow::new(entered.run.open(channel, &body));
            channels.spawn_local(async move {
                while let Some(answer) = answers.next().await
                    && responder.send_paced(answer).await
                {}
            });
        }
    }
}
