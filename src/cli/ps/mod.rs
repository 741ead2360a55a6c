//! `purser ps`.

mod watch;

use std::path::Path;

use anyhow::Result;
use purser_daemon::api::methods::{AgentsList, ToolsList, VaultList};
use purser_daemon::api::{AgentRow, Control, ToolRow};
use serde::Serialize;

use super::{daemon, diff, output};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print one JSON object, with one tool row for each container
    #[arg(long)]
    json: bool,
    /// Refresh every second, and also show calls, memory and who holds each vault key
    #[arg(short, long)]
    watch: bool,
}

#[derive(Serialize)]
pub(super) struct Listing {
    agents: Vec<AgentRow>,
    pub(super) tools: Vec<ToolRow>,
    /// A line for each login that its issuer refuses.
    refused: Vec<String>,
}

pub(super) async fn run(Args { json, watch }: Args, config: Option<&Path>) -> Result<()> {
    let daemon = daemon::connect(config).await?;
    if watch {
        return watch::run(&daemon, json).await;
    }
    let listing = Listing::fetch(&daemon).await?;
    if json { output::json(&listing) } else { listing.print() }
}

impl Listing {
    pub(super) async fn fetch(daemon: &Control) -> Result<Self> {
        let (agents, tools) =
            tokio::try_join!(daemon.all(AgentsList {}), daemon.all(ToolsList {}))?;
        let refused = daemon.all(VaultList {}).await?.iter().flat_map(|it| it.refusals()).collect();
        Ok(Self { agents, tools, refused })
    }

    pub(super) fn print(&self) -> Result<()> {
        let heading = ["NAME", "KIND", "STATE", "RESTARTS", "RUN", "PID", ""];
        output::table(heading, self.tree().into_iter().map(|(_, row)| row))?;
        self.refused.iter().try_for_each(output::line)
    }

    /// A shared service appears under each of its agents, with the same run.
    fn tree(&self) -> Vec<(Subject<'_>, Row)> {
        let mut rows = Vec::new();
        for agent in &self.agents {
            let subject =
                Subject { agent: Some(&agent.name), tool: None, run: agent.run.as_deref() };
            rows.push((subject, agent_row(agent)));
            let tools = self.tools.iter().filter(|tool| tool.attached.contains(&agent.name));
            rows.extend(tool_rows(subject.agent, tools));
        }
        let detached = tool_rows(None, self.tools.iter().filter(|tool| tool.attached.is_empty()));
        if !detached.is_empty() {
            rows.push((
                Subject::default(),
                ["(detached)", "", "", "", "", "", ""].map(String::from),
            ));
        }
        rows.extend(detached);
        rows
    }
}

type Row = [String; 7];

/// The agent, the tool and the run that a row describes.
#[derive(Clone, Copy, Default)]
struct Subject<'a> {
    agent: Option<&'a str>,
    tool: Option<&'a str>,
    run: Option<&'a str>,
}

fn agent_row(agent: &AgentRow) -> Row {
    let AgentRow { name, state, run, pid, outside, waiting, error, readable_secrets, jobs, .. } =
        agent;
    let (kind, state) =
        if *outside { ("outside agent", "-".into()) } else { ("agent", state.to_string()) };
    let jobs = match jobs {
        0 => String::new(),
        1 => "1 unfinished job".into(),
        _ => format!("{jobs} unfinished jobs"),
    };
    let remarks = [remark(waiting, error, readable_secrets), jobs];
    [
        name.to_string(),
        kind.into(),
        state,
        String::new(),
        short(run),
        number(*pid),
        Vec::from_iter(remarks.into_iter().filter(|it| !it.is_empty())).join("; "),
    ]
}

fn tool_rows<'a>(
    agent: Option<&'a str>,
    tools: impl Iterator<Item = &'a ToolRow>,
) -> Vec<(Subject<'a>, Row)> {
    let (mut tools, mut rows) = (tools.peekable(), Vec::new());
    while let Some(
        tool @ ToolRow {
            name,
            kind,
            scope,
            project,
            state,
            restarts,
            run,
            pid,
            waiting,
            error,
            readable_secrets,
            ..
        },
    ) = tools.next()
    {
        let subject = Subject { agent, tool: Some(name), run: run.as_deref() };
        let place = project.as_ref().map(|path| format!(" in {path}")).unwrap_or_default();
        let name = format!("{} {name}{place}", if tools.peek().is_some() { "├─" } else { "└─" });
        let kind = scope.map_or(kind.clone(), |scope| format!("{kind}, {scope}"));
        let remarks = [Some(remark(waiting, error, readable_secrets)), diff::withheld(tool)];
        let row = [
            name,
            kind,
            state.to_string(),
            restarts.to_string(),
            short(run),
            number(*pid),
            Vec::from_iter(remarks.into_iter().flatten().filter(|it| !it.is_empty())).join("; "),
        ];
        rows.push((subject, row));
    }
    rows
}

fn short(run: &Option<String>) -> String {
    run.iter().flat_map(|run| run.chars().take(8)).collect()
}

fn number(pid: Option<u32>) -> String {
    pid.map(|pid| pid.to_string()).unwrap_or_default()
}

fn remark(waiting: &Option<String>, error: &Option<String>, readable: &[String]) -> String {
    let waiting = waiting.as_ref().map(|what| format!("waiting for {what}"));
    let readable = (!readable.is_empty()).then(|| format!("can read {}", readable.join(", ")));
    waiting.or(error.clone()).or(readable).unwrap_or_default()
}
