//! A minimal MCP server on stdio, so that a benchmark measures the relay and not the tool.

use std::io::{self, BufRead, Write};
use std::process::{Command, Stdio};
use std::{fs, str};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

const TOOLS: [&str; 4] = ["echo", "rotate", "large", "sh"];

fn main() -> Result<()> {
    let (mut output, mut line) = (io::stdout().lock(), Vec::new());
    for request in io::stdin().lock().lines() {
        let request: Value = serde_json::from_str(&request?)?;
        let Some(id) = request.get("id") else { continue };
        let mut response = json!({ "jsonrpc": "2.0", "id": id });
        match answer(request["method"].as_str().unwrap_or_default(), &request["params"]) {
            Ok(result) => response["result"] = result,
            Err(error) => {
                response["error"] = json!({ "code": -32601, "message": error.to_string() })
            }
        }
        line.clear();
        serde_json::to_writer(&mut line, &response)?;
        line.push(b'\n');
        output.write_all(&line)?;
    }
    Ok(())
}

fn answer(method: &str, params: &Value) -> Result<Value> {
    Ok(match method {
        "initialize" => json!({
            "protocolVersion": params["protocolVersion"],
            "capabilities": { "tools": {} },
            "serverInfo": { "name": "echo", "version": "1" },
        }),
        "tools/list" => {
            json!({ "tools": TOOLS.map(|name| json!({ "name": name, "inputSchema": { "type": "object" } })) })
        }
        "tools/call" => {
            let argument = params["arguments"]["text"].as_str().context("no `text`")?;
            let mut result = json!({ "content": [{ "type": "text" }] });
            result["content"][0]["text"] = call(&params["name"], argument)?.into();
            result
        }
        _ => bail!("no method {method}"),
    })
}

fn call(tool: &Value, argument: &str) -> Result<String> {
    Ok(match tool.as_str() {
        Some("echo") => argument.to_owned(),
        Some("large") => "x".repeat(argument.parse()?),
        Some("rotate") => {
            let next = fs::read_to_string(argument)?.parse::<u64>()? + 1;
            fs::write(argument, next.to_string())?;
            "rotated".to_owned()
        }
        Some("sh") => {
            let done = Command::new("sh").args(["-c", argument]).stdin(Stdio::null()).output()?;
            ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
            str::from_utf8(&done.stdout)?.to_owned()
        }
        _ => bail!("no tool {tool}"),
    })
}
