//! `purser tools`.

use std::path::Path;

use anyhow::{Result, bail};
use purser_daemon::api::UNAVAILABLE;
use purser_mcp::Server;
use purser_wire::tags::Exchange;
use serde_json::Value;

use super::{daemon, output};

/// How much of a description fits beside a name.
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
    let list: Value =
        serde_json::from_slice(&server.exchange(Exchange::ListTools, "null".into()).await?)?;
    let tools = items(&list["tools"]);
    if json {
        output::json(&list)?;
    } else {
        output::table(tools.iter().map(|tool| {
            let summary = text(&tool["description"]).trim().lines().next().unwrap_or_default();
            [text(&tool["name"]).to_owned(), summary.chars().take(SUMMARY).collect()]
        }))?;
    }
    let missing: Vec<_> = items(&list["_meta"][UNAVAILABLE]).iter().map(text).collect();
    if tools.is_empty() && !missing.is_empty() {
        bail!("{}", missing.join("\n"));
    }
    missing.iter().for_each(|why| output::note(format_args!("warning: {why}")));
    Ok(())
}

fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

fn text(string: &Value) -> &str {
    string.as_str().unwrap_or_default()
}
