//! An agent with no model: each line of its message is one request to its tools.

use std::{env, io};

use anyhow::{Context, Result, bail};
use hyper::Uri;
use purser_mcp::Server;
use purser_mcp::client::Client;
use purser_wire::payload;
use purser_wire::tags::Exchange;
use serde_json::{Value, json};

use crate::cli::output;

const USAGE: &str = "I am an example, with no model behind me. Send me lines such as these:
  tools                          lists my tools
  example_add {\"a\": 2, \"b\": 3}   calls one";

enum Request<'a> {
    List,
    Call { name: &'a str, arguments: &'a str },
}

impl<'a> Request<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, arguments) = line.split_once(char::is_whitespace).unwrap_or((line, "{}"));
        let is_call = name.contains('_') && arguments.trim_start().starts_with('{');
        if line == "tools" {
            Some(Self::List)
        } else {
            is_call.then_some(Self::Call { name, arguments })
        }
    }
}

pub(super) async fn answer() -> Result<()> {
    let message = io::read_to_string(io::stdin()).context("cannot read the message")?;
    let lines = message.lines().map(str::trim).filter(|line| !line.is_empty());
    let requests: Option<Vec<_>> = lines.map(Request::parse).collect();
    let Some(requests) = requests.filter(|requests| !requests.is_empty()) else {
        return output::line(USAGE);
    };
    let tools = connect()?;
    for request in requests {
        match request {
            Request::List => list(&tools).await?,
            Request::Call { name, arguments } => call(&tools, name, arguments).await?,
        }
    }
    Ok(())
}

fn connect() -> Result<Client> {
    let url = env::var("PURSER_MCP_URL")
        .context("PURSER_MCP_URL is not set; run this as an agent's `command`")?;
    let malformed = "PURSER_MCP_URL is not of the form http://ADDRESS:PORT/PATH";
    let url: Uri = url.parse().context(malformed)?;
    let address = url.authority().and_then(|it| it.as_str().parse().ok()).context(malformed)?;
    Ok(Client::http(address, url.path()))
}

async fn ask(tools: &Client, exchange: Exchange, params: Value) -> Result<Value> {
    Ok(serde_json::from_slice(&tools.exchange(exchange, payload::json(&params)).await?)?)
}

async fn list(tools: &Client) -> Result<()> {
    let result = ask(tools, Exchange::ListTools, json!({})).await?;
    members(&result["tools"], "name").try_for_each(output::line)
}

async fn call(tools: &Client, name: &str, arguments: &str) -> Result<()> {
    let arguments: Value = serde_json::from_str(arguments)
        .with_context(|| format!("the arguments of {name} are not JSON"))?;
    let params = json!({ "name": name, "arguments": arguments });
    let result =
        ask(tools, Exchange::CallTool, params).await.with_context(|| format!("{name} failed"))?;
    let text = members(&result["content"], "text").collect::<Vec<_>>().join("\n");
    if result["isError"] == true {
        bail!("{name} failed: {text}");
    }
    output::line(text)
}

/// The text under `name` in each item of `list`.
fn members<'a>(list: &'a Value, name: &'a str) -> impl Iterator<Item = &'a str> {
    list.as_array().into_iter().flatten().filter_map(move |item| item[name].as_str())
}
