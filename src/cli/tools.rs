//! `purser tools`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
use indexmap::IndexMap;
use purser_daemon::api::UNAVAILABLE;
use purser_daemon::api::methods::ToolsList;
use purser_mcp::Server;
use purser_mcp::raw::Object;
use purser_wire::tags::Exchange;
use serde_json::value::RawValue;

use super::{daemon, diff, output, project};

/// How many characters of a tool's description are shown.
const SUMMARY: usize = 100;

/// The member of `_meta` that has the estimated tokens of each tool's list.
const TOKENS: &str = "purser/estimatedTokens";

/// The usual rule of thumb. Each model has its own tokenizer.
const BYTES_PER_TOKEN: usize = 4;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The agent
    agent: String,
    /// Print the result of `tools/list`, with each list's estimated tokens in its `_meta`
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(Args { agent, json }: Args, config: Option<&Path>) -> Result<()> {
    let daemon = daemon::connect(config).await?;
    let mcp = project::tools_here(&daemon, agent.clone()).await?;
    let answer = mcp.server.exchange(Exchange::ListTools, "null".into()).await?;
    // Schemas stay unparsed, so that one that nests too deep does not hide the other tools.
    let list = Object::parse(&answer).unwrap_or_default();
    let tools: Vec<&RawValue> = list.get("tools").unwrap_or_default();
    let tools: Vec<_> = tools.iter().filter_map(|it| Object::parse(it.get().as_bytes())).collect();
    let mut costs = IndexMap::<String, usize>::new();
    for tool in &tools {
        let name: String = tool.get("name").unwrap_or_default();
        *costs.entry(name.split('_').next().unwrap_or_default().into()).or_default() +=
            tokens(tool);
    }
    if json {
        let costs = costs.iter().fold(Object::default(), |all, (tool, it)| all.with(tool, it));
        let meta = list.object("_meta").unwrap_or_default().with(TOKENS, &costs.to_raw()).to_raw();
        let list = list.clone().with("_meta", &meta).to_raw();
        output::untrusted(&(list.get().replace(['\n', '\r'], " ") + "\n"))?;
    } else {
        output::columns(tools.iter().map(row))?;
        if !costs.is_empty() {
            let each: Vec<_> = costs.iter().map(|(tool, cost)| format!("{tool} {cost}")).collect();
            let (all, each) = (costs.values().sum::<usize>(), each.join(", "));
            output::note(format_args!(
                "Estimated tokens in a model's context: {all} in all ({each})"
            ));
        }
    }
    let rows = daemon.all(ToolsList {}).await?;
    let rows = rows.iter().filter(|row| row.attached.iter().any(|it| **it == *agent));
    let withheld: BTreeSet<_> = rows.filter_map(diff::withheld).collect();
    withheld.iter().for_each(|what| output::note(format_args!("warning: {what}")));
    let missing = list.object("_meta").and_then(|meta| meta.get::<Vec<String>>(UNAVAILABLE));
    let missing = missing.unwrap_or_default();
    if tools.is_empty() && !missing.is_empty() {
        bail!("{}", missing.join("\n"));
    }
    missing.iter().for_each(|why| output::note(format_args!("warning: {why}")));
    Ok(())
}

/// Estimates the tokens in those members of a tool that clients show to a model.
fn tokens(tool: &Object) -> usize {
    let shown = ["name", "description", "inputSchema"].into_iter().filter_map(|it| tool.raw(it));
    shown.map(|value| value.get().len()).sum::<usize>().div_ceil(BYTES_PER_TOKEN)
}

fn row(tool: &Object) -> [String; 3] {
    let [name, description] =
        ["name", "description"].map(|it| tool.get::<String>(it).unwrap_or_default());
    let summary = description.trim().lines().next().unwrap_or_default();
    [name, format!("~{} tokens", tokens(tool)), summary.chars().take(SUMMARY).collect()]
}
