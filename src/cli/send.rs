//! `purser send`.

use std::io;
use std::path::Path;

use anyhow::{Result, ensure};
use purser_daemon::api::methods::{JobEvent, JobsSubmit};
use purser_wire::MAX_MESSAGE;

use super::reply::Reply;
use super::{UsageError, daemon, input, output};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The agent. It is started if it is not running
    agent: String,
    /// The message [default: standard input]
    text: Option<String>,
    /// Start a new conversation
    #[arg(long)]
    new: bool,
    /// Print the job's id, and do not wait for the reply
    #[arg(long, short, conflicts_with = "json")]
    detach: bool,
    /// Print every chunk of the reply as a line of JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(args: Args, config: Option<&Path>) -> Result<()> {
    let Args { agent, text, new, detach, json } = args;
    let daemon = daemon::connect_for(&agent, config).await?;
    let text = text.map_or_else(|| input::text(io::stdin(), MAX_MESSAGE, "the message"), Ok)?;
    // JSON escapes can make a text six times longer, and the daemon closes the link on an oversized
    // frame.
    let limit = MAX_MESSAGE >> 20;
    ensure!(
        purser_wire::payload::json(&text).len() <= MAX_MESSAGE,
        UsageError(format!("the message, as JSON, is larger than the limit of {limit} MiB"))
    );
    let submit = JobsSubmit { agent, text, new, detach };
    if !detach {
        return Reply::new(daemon.call(submit), None).print(json).await;
    }
    match daemon.one(submit).await? {
        JobEvent::Stored(id) => output::line(id),
        JobEvent::Chunk(_) => anyhow::bail!("the daemon gave no id; restart it"),
    }
}
