//! `purser ps`.

use std::path::Path;

use anyhow::Result;
use purser_daemon::api::methods::{AgentsList, ToolsList};
use purser_daemon::api::{AgentRow, Control, ToolRow};
use serde::Serialize;

use super::{daemon, output};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print one JSON object, with one tool row for each container
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub(super) struct Listing {
    agents: Vec<AgentRow>,
    pub(super) tools: Vec<ToolRow>,
}

pub(super) async fn run(Args { json }: Args, config: Option<&Path>) -> Result<()> {
    let listing = Listing::ask(&daemon::connect(config).await?).await?;
    if json { output::json(&listing) } else { listing.print() }
}

impl Listing {
    pub(super) async fn ask(daemon: &Control) -> Result<Self> {
        let (agents, tools) =
            tokio::try_join!(daemon.all(AgentsList {}), daemon.all(ToolsList {}))?;
        Ok(Self { agents, tools })
    }

    /// A shared service appears under each of its agents, with the same run.
    pub(super) fn print(&self) -> Result<()> {
        let mut rows =
            vec![["NAME", "KIND", "STATE", "RESTARTS", "RUN", "PID", ""].map(String::from)];
        for agent in &self.agents {
            rows.push(agent_row(agent));
            rows.extend(branches(
                self.tools.iter().filter(|tool| tool.attached.contains(&agent.name)),
            ));
        }
        let detached = branches(self.tools.iter().filter(|tool| tool.attached.is_empty()));
        if !detached.is_empty() {
            rows.push(["(detached)", "", "", "", "", "", ""].map(String::from));
        }
        output::table(rows.into_iter().chain(detached))
    }
}

type Row = [String; 7];

fn agent_row(AgentRow { name, state, run, pid, outside, waiting, error }: &AgentRow) -> Row {
    let (kind, state) =
        if *outside { ("outside agent", "-".into()) } else { ("agent", state.to_string()) };
    [
        name.to_string(),
        kind.into(),
        state,
        String::new(),
        short(run),
        number(*pid),
        remark(waiting, error),
    ]
}

fn branches<'a>(tools: impl Iterator<Item = &'a ToolRow>) -> Vec<Row> {
    let (mut tools, mut rows) = (tools.peekable(), Vec::new());
    while let Some(ToolRow {
        name, kind, scope, state, restarts, run, pid, waiting, error, ..
    }) = tools.next()
    {
        let name = format!("{} {name}", if tools.peek().is_some() { "├─" } else { "└─" });
        let kind = scope.map_or(kind.clone(), |scope| format!("{kind}, {scope}"));
        rows.push([
            name,
            kind,
            state.to_string(),
            restarts.to_string(),
            short(run),
            number(*pid),
            remark(waiting, error),
        ]);
    }
    rows
}

fn short(run: &Option<String>) -> String {
    run.iter().flat_map(|run| run.chars().take(8)).collect()
}

fn number(pid: Option<u32>) -> String {
    pid.map(|pid| pid.to_string()).unwrap_or_default()
}

fn remark(waiting: &Option<String>, error: &Option<String>) -> String {
    waiting.as_ref().map(|what| format!("waiting for {what}")).or(error.clone()).unwrap_or_default()
}
