//! `purser send`.

use std::io;
use std::path::Path;

use anyhow::{Result, ensure};
use purser_daemon::api::Control;
use purser_daemon::api::methods::AgentsMessage;
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::agent::Chunk;

use super::{UsageError, daemon, input, output};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The agent. It is started if it is not running
    agent: String,
    /// The message [default: standard input]
    text: Option<String>,
    /// Print every chunk of the reply as a line of JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(Args { agent, text, json }: Args, config: Option<&Path>) -> Result<()> {
    let daemon = daemon::connect(config).await?;
    let text = text.map_or_else(|| input::text(io::stdin(), MAX_MESSAGE, "the message"), Ok)?;
    // JSON escapes can make a text six times longer, and the daemon closes the link on an oversized
    // frame.
    let limit = MAX_MESSAGE >> 20;
    ensure!(
        purser_wire::payload::json(&text).len() <= MAX_MESSAGE,
        UsageError(format!("the message, as JSON, is larger than the limit of {limit} MiB"))
    );
    let message = AgentsMessage { agent, text };
    if json {
        let mut chunks = daemon.call(message);
        while let Some(chunk) = chunks.next().await? {
            output::untrusted(&(chunk.get().replace(['\n', '\r'], " ") + "\n"))?;
        }
        return Ok(());
    }
    let mut is_mid_line = false;
    let sent = reply(&daemon, message, |text| {
        is_mid_line = if text.is_empty() { is_mid_line } else { !text.ends_with('\n') };
        output::untrusted(text)
    });
    let sent = sent.await;
    if is_mid_line && io::IsTerminal::is_terminal(&io::stdout()) {
        output::line("")?;
    }
    sent
}

/// Passes each fragment of the reply to `show`. Notifications, such as what the message is waiting
/// for, go to standard error.
pub(super) async fn reply(
    daemon: &Control,
    message: AgentsMessage,
    mut show: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let mut chunks = daemon.call(message);
    while let Some(chunk) = chunks.next().await? {
        match serde_json::from_str(chunk.get()) {
            Ok(Chunk::AssistantTextContent { text }) => show(&text)?,
            Ok(Chunk::Notification { message, .. }) => output::note(message),
            _ => {}
        }
    }
    Ok(())
}
