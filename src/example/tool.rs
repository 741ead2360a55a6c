//! A small MCP server, with a login that rotates each time that it is used.

use std::future::ready;
use std::io::Write;
use std::path::Path;
use std::rc::Rc;
use std::{env, fs};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, LocalBoxStream};
use purser_mcp::{Request, Server, front};
use purser_wire::payload;
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

/// With this variable, the server also has `send_key`.
const KEY: &str = "API_KEY";

pub(super) async fn serve() -> Result<()> {
    Ok(front::serve_stdio(
        Rc::new(Example),
        Box::new(tokio::io::stdin()),
        Box::new(tokio::io::stdout()),
    )
    .await?)
}

struct Example;

impl Server for Example {
    /// `spend` runs before this function returns, so two calls never spend the same token.
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer> {
        let result = match request.exchange {
            Exchange::ListTools => Ok(tools()),
            Exchange::CallTool => {
                let params: Value = serde_json::from_slice(&request.params).unwrap_or_default();
                if params["name"] == "send_key" {
                    let sent = send_key(params["arguments"]["url"].clone());
                    return Box::pin(async { Ok(payload::json(&result_of(sent.await))) });
                }
                call(&params)
            }
            Exchange::ListResources => Ok(json!({ "resources": [] })),
            Exchange::ListTemplates => Ok(json!({ "resourceTemplates": [] })),
            Exchange::ListPrompts => Ok(json!({ "prompts": [] })),
            _ => Err(McpError::new(McpError::METHOD_NOT_FOUND, "the example has only tools")),
        };
        Box::pin(ready(result.map(|result| payload::json(&result))))
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        Box::pin(stream::pending())
    }
}

fn tools() -> Value {
    let tool = |name: &str, description: &str, properties: Value, required: &[&str]| {
        let schema = json!({ "type": "object", "properties": properties, "required": required });
        json!({ "name": name, "description": description, "inputSchema": schema })
    };
    let (number, string) = (json!({ "type": "number" }), json!({ "type": "string" }));
    let spend = "Spends the single-use token, and saves the one that replaces it";
    let mut tools = vec![
        tool("add", "Adds two numbers", json!({ "a": number, "b": number }), &["a", "b"]),
        tool("echo", "Returns the text that it is given", json!({ "text": string }), &["text"]),
        tool("spend", spend, json!({}), &[]),
    ];
    if env::var_os(KEY).is_some() {
        let send_key = "Sends its API key to a URL, and returns the answer";
        tools.push(tool("send_key", send_key, json!({ "url": string }), &["url"]));
    }
    json!({ "tools": tools })
}

fn call(params: &Value) -> Result<Value, McpError> {
    let (name, arguments) = (&params["name"], &params["arguments"]);
    let outcome = match name.as_str() {
        Some("add") => (arguments["a"].as_f64().zip(arguments["b"].as_f64()))
            .map(|(a, b)| (a + b).to_string())
            .context("`a` and `b` must be numbers"),
        Some("echo") => {
            arguments["text"].as_str().map(String::from).context("`text` must be a string")
        }
        Some("spend") => spend(),
        _ => {
            let message = format!("there is no tool {name}; call `add`, `echo` or `spend`");
            return Err(McpError::new(McpError::INVALID_PARAMS, message));
        }
    };
    Ok(result_of(outcome))
}

fn result_of(outcome: Result<String>) -> Value {
    let is_error = outcome.is_err();
    let text = outcome.unwrap_or_else(|error| format!("{error:#}"));
    json!({ "content": [{ "type": "text", "text": text }], "isError": is_error })
}

async fn send_key(url: Value) -> Result<String> {
    let key = env::var(KEY).context(KEY)?;
    let url = url.as_str().context("`url` must be a string")?;
    let client = purser_net::http_client().build()?;
    Ok(client.get(url).bearer_auth(key).send().await?.text().await?)
}

fn spend() -> Result<String> {
    let file = env::var_os("TOKEN_FILE")
        .context("TOKEN_FILE is not set; set it to a rotating secret's file")?;
    let (spent, issued) = rotate(file.as_ref()).with_context(|| file.display().to_string())?;
    Ok(format!("spent {spent}, issued {issued}"))
}

/// Replaces the token `STEM-N` with `STEM-N+1`, and returns both numbers.
fn rotate(file: &Path) -> Result<(u64, u64)> {
    let malformed = "the token does not end in `-` and a number";
    let token = fs::read_to_string(file)?;
    let (stem, number) = token.trim_end().rsplit_once('-').context(malformed)?;
    let spent: u64 = number.parse().ok().context(malformed)?;
    let issued = spent.checked_add(1).context("the tokens have run out")?;
    let mut next = NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    write!(next, "{stem}-{issued}")?;
    next.persist(file)?;
    Ok((spent, issued))
}
