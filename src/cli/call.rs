//! `purser call`.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use purser_mcp::Server;
use purser_mcp::raw::Object;
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::bounded::Bounded;
use purser_wire::tags::Exchange;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::daemon::Address;
use super::{UsageError, input, output, project};
use crate::config::Search;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The agent whose tool it is
    agent: String,
    /// A name that `purser tools AGENT` lists
    tool: String,
    /// The arguments, as a JSON object; `-` reads them from standard input
    #[arg(value_name = "JSON", default_value = "{}")]
    arguments: String,
    /// Print the whole result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CallResult {
    #[serde(default)]
    content: Vec<Bounded>,
    structured_content: Option<Box<RawValue>>,
    is_error: Option<bool>,
}

impl CallResult {
    fn read(result: &[u8]) -> Result<Self> {
        serde_json::from_slice(result).context("the tool's answer is not the result of a call")
    }

    /// The text of each content block, or a placeholder for a block that has none.
    fn text(&self) -> String {
        let block = |Bounded(block): &Bounded| match block["text"]
            .as_str()
            .or(block["resource"]["text"].as_str())
        {
            Some(text) => text.to_owned(),
            None => {
                format!("[{}: use --json to get it]", block["type"].as_str().unwrap_or("block"))
            }
        };
        let structured = self
            .structured_content
            .iter()
            .filter(|_| self.content.is_empty())
            .map(ToString::to_string);
        let lines = self.content.iter().map(block).chain(structured);
        lines.map(|text| if text.ends_with('\n') { text } else { text + "\n" }).collect()
    }
}

pub(super) async fn run(
    Args { agent, tool, mut arguments, json }: Args,
    config: Option<&Path>,
) -> Result<()> {
    if arguments == "-" {
        arguments = input::text(io::stdin(), MAX_MESSAGE, "the JSON")?;
    }
    let advice = r#"the arguments must be one JSON object, as in '{"text": "hi"}'"#;
    let arguments: &RawValue = serde_json::from_str(&arguments)
        .map_err(|error| UsageError(format!("{advice}: {error}")))?;
    ensure!(arguments.get().starts_with('{'), UsageError(advice.to_owned()));

    let daemon = Address::of(config, Search::Everywhere)?.for_agent(&agent).connect().await?;
    let tools = project::tools_here(&daemon, agent).await?;
    let params = Object::default().with("name", &tool).with("arguments", arguments);
    let answer = tools.server.exchange(Exchange::CallTool, params.to_bytes()).await?;
    let result = CallResult::read(&answer)?;
    output::untrusted(&if json {
        format!("{}\n", String::from_utf8_lossy(&answer))
    } else {
        result.text()
    })?;
    ensure!(result.is_error != Some(true), "{tool} reported an error");
    Ok(())
}
