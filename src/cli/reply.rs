//! Prints a job's reply as it comes.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use purser_daemon::api::methods::JobEvent;
use purser_daemon::api::{RawChunk, Responses};
use purser_wire::payload::agent::Chunk;

use super::{Exited, output};

/// The status of a command that Ctrl-C has ended.
const INTERRUPTED: u8 = 130;

pub(super) struct Reply {
    events: Responses<JobEvent>,
    /// Known once the job is stored.
    id: Option<String>,
}

impl Reply {
    pub(super) fn new(events: Responses<JobEvent>, id: Option<String>) -> Self {
        Self { events, id }
    }

    /// Ctrl-C stops the printing, but the job keeps running.
    pub(super) async fn print(mut self, json: bool) -> Result<()> {
        let mut is_mid_line = false;
        let print = async {
            while json && let Some(chunk) = self.next().await? {
                output::untrusted(&(chunk.get().replace(['\n', '\r'], " ") + "\n"))?;
            }
            while !json && let Some(text) = self.next_text().await? {
                is_mid_line = if text.is_empty() { is_mid_line } else { !text.ends_with('\n') };
                output::untrusted(&text)?;
            }
            Ok(())
        };
        let printed = tokio::select! {
            biased;
            Ok(()) = tokio::signal::ctrl_c() => None,
            printed = print => Some(printed),
        };
        if is_mid_line && io::stdout().is_terminal() {
            output::line("")?;
        }
        printed.unwrap_or_else(|| {
            output::note(match self.id {
                Some(id) => format!(
                    "Job {id} goes on. Follow it with `purser jobs wait {id}`, or end it with `purser jobs cancel {id}`."
                ),
                None => "`purser jobs` shows whether the message was stored.".to_owned(),
            });
            Err(Exited(INTERRUPTED).into())
        })
    }

    /// The next fragment of the agent's text. Notifications, such as what the job is waiting for, go
    /// to standard error.
    pub(super) async fn next_text(&mut self) -> Result<Option<String>> {
        while let Some(chunk) = self.next().await? {
            match serde_json::from_str(chunk.get()) {
                Ok(Chunk::AssistantTextContent { text }) => return Ok(Some(text)),
                Ok(Chunk::Notification { message, .. }) => output::note(message),
                _ => {}
            }
        }
        Ok(None)
    }

    async fn next(&mut self) -> Result<Option<RawChunk>> {
        loop {
            match (self.events.next().await, &self.id) {
                (Ok(Some(JobEvent::Stored(id))), _) => self.id = Some(id),
                (Ok(Some(JobEvent::Chunk(chunk))), _) => return Ok(Some(chunk)),
                (Ok(None), _) => return Ok(None),
                (Err(failure), Some(id)) if failure.kind() == Some("closed") => {
                    return Err(anyhow!("{failure}; once it is up, use `purser jobs wait {id}`"));
                }
                (Err(failure), _) => return Err(failure.into()),
            }
        }
    }
}
