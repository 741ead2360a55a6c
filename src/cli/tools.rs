//! `purser tools`.

use std::path::Path;

use anyhow::{Result, bail};
use purser_daemon::api::UNAVAILABLE;
use purser_mcp::Server;
use purser_mcp::raw::Object;
use purser_wire::tags::Exchange;
use serde_json::value::RawValue;

use super::{daemon, output};

/// How many characters of a tool's description are shown.
const SUMMARY: usize = 100;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The agent
    agent: String,
    /// Print the result of `tools/list`
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(Args { agent, json }: Args, config: Option<&Path>) -> Result<()> {
    let (server, _open) = daemon::connect(config).await?.mcp(agent).await?;
    let answer = server.exchange(Exchange::ListTools, "null".into()).await?;
    // Schemas stay unparsed, so that one that nests too deep does not hide the other tools.
    let list = Object::parse(&answer).unwrap_or_default();
    let tools: Vec<&RawValue> = list.get("tools").unwrap_or_default();
    if json {
        output::untrusted(&(String::from_utf8_lossy(&answer).replace(['\n', '\r'], " ") + "\n"))?;
    } else {
        output::columns(tools.iter().map(|tool| row(tool)))?;
    }
    let missing = list.object("_meta").and_then(|meta| meta.get::<Vec<String>>(UNAVAILABLE));
    let missing = missing.unwrap_or_default();
    if tools.is_empty() && !missing.is_empty() {
        bail!("{}", missing.join("\n"));
    }
    missing.iter().for_each(|why| output::note(format_args!("warning: {why}")));
    Ok(())
}

fn row(tool: &RawValue) -> [String; 2] {
    let tool = Object::parse(tool.get().as_bytes()).unwrap_or_default();
    let [name, description] =
        ["name", "description"].map(|it| tool.get::<String>(it).unwrap_or_default());
    let summary = description.trim().lines().next().unwrap_or_default();
    [name, summary.chars().take(SUMMARY).collect()]
}
