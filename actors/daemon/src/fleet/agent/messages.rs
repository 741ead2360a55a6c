//! Sending an agent a message, and following it to the end of its loop.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use purser_mcp::raw::Object;
use purser_wire::payload::agent::{Chunk, Fate, Message};
use purser_wire::payload::{Failure, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, interval_at};

use super::Agent;
use super::lifecycle::Redelivery;
use crate::run::fault::Fault;
use crate::run::{Fragment, Outcome, Run, Work};

/// How often a waiting message checks what it is waiting for.
const WAIT_REPORTS: Duration = Duration::from_millis(250);

/// What a message waits for when a stock agent is still handling an earlier one. That continues
/// even if its sender has disconnected.
const EARLIER: &str = "an earlier message to finish; to end that, use `purser stop`";

#[derive(Debug, thiserror::Error)]
pub(crate) enum MessageError {
    #[error("has no image, so it takes no messages; it stands for an MCP client elsewhere")]
    Outside,
    #[error("did not start: {0}")]
    NotStarted(Fault),
    #[error("was not given the message: {0}")]
    Undelivered(Fault),
    #[error("ended before it was done with the message: {0}")]
    Lost(Fault),
    #[error("failed: {0}")]
    Failed(Fault),
}

impl Agent {
    /// Sends a message, and passes the chunks of the reply to `show`. There is no time limit. While
    /// the message waits, a notification chunk says what it is waiting for. Dropping the future
    /// withdraws a message that still waits, but not one that the program has taken.
    ///
    /// `show` must pass its chunk on before it awaits anything, because a stop cancels that wait.
    pub(crate) async fn message(
        &self,
        message: Message,
        show: impl AsyncFn(Bytes),
    ) -> Result<(), MessageError> {
        let is_busy = |run: &Run| run.status().is_busy;
        let is_behind = !self.plan().is_native() && self.status().run.as_ref().is_some_and(is_busy);
        let (sender, mut chunks) = mpsc::unbounded_channel();
        let mut delivery = pin!(self.deliver(message, sender));
        let mut reports = interval_at(Instant::now() + WAIT_REPORTS, WAIT_REPORTS);
        let (mut reported, mut has_begun, mut fatal) = (None, false, None);
        let mut delivered = None;
        loop {
            tokio::select! {
                biased;
                chunk = chunks.recv() => {
                    let Some(Fragment { chunk, stopping }) = chunk else { break };
                    has_begun = true;
                    match check_chunk(&chunk) {
                        Some(Err(failure)) => fatal = Some(failure),
                        Some(Ok(())) => tokio::select! {
                            biased;
                            () = show(chunk) => {}
                            () = stopping.cancelled() => {}
                        },
                        None => {}
                    }
                }
                result = &mut delivery, if delivered.is_none() => {
                    delivered = Some(result);
                    chunks.close();
                }
                _ = reports.tick() => {
                    let waiting = self.waiting().or_else(|| (is_behind && !has_begun).then(|| EARLIER.to_owned()));
                    if let Some(waiting) = waiting.filter(|waiting| reported.as_ref() != Some(waiting)) {
                        let message = Failure::new("waiting", format_args!("waiting for {waiting}"));
                        show(json(&Chunk::Notification { is_fatal: false, message })).await;
                        reported = Some(waiting);
                    }
                }
            }
        }
        fatal
            .map(|failure| Err(MessageError::Failed(Fault::reported(failure))))
            .or(delivered)
            .unwrap_or(Ok(()))
    }

    async fn deliver(
        &self,
        message: Message,
        chunks: mpsc::UnboundedSender<Fragment>,
    ) -> Result<(), MessageError> {
        if self.plan().is_outside() {
            return Err(MessageError::Outside);
        }
        let mut runs_tried = 0;
        loop {
            let (run, _in_use) = self.start().await.map_err(MessageError::NotStarted)?;
            let run = run.ok_or(MessageError::Outside)?;
            let work = Work::Message { message: message.clone(), chunks: chunks.clone() };
            let why = match run.submit(work).outcome().await {
                Outcome::Answered(fate) => {
                    let failure = match Fate::decode(&fate) {
                        Some(Fate::Delivered) => return Ok(()),
                        Some(Fate::Failed(failure)) => failure,
                        Some(Fate::Dequeued) | None => {
                            Failure::new("agent", "the program did not take the message")
                        }
                    };
                    return Err(MessageError::Failed(Fault::reported(failure)));
                }
                Outcome::Refused(why) => return Err(MessageError::Undelivered(why)),
                Outcome::Lost => return Err(MessageError::Lost(run.ended().await)),
                Outcome::Undelivered => run.ended().await,
            };
            runs_tried += 1;
            let had_opened = run.status().is_open;
            match Redelivery::after(&why, had_opened, runs_tried) {
                Redelivery::Retry => {}
                Redelivery::NotStarted => return Err(MessageError::NotStarted(why.at_start())),
                Redelivery::GiveUp => return Err(MessageError::Undelivered(why)),
            }
        }
    }
}

/// `None` if this is not a chunk, and an error if it is a fatal notification.
fn check_chunk(chunk: &[u8]) -> Option<Result<(), Failure>> {
    let chunk = Object::parse(chunk)?;
    if chunk.get::<String>("type")? != "notification" || chunk.get("is_fatal") != Some(true) {
        return Some(Ok(()));
    }
    Some(Err(Failure::decode(chunk.raw("message")?.get().as_bytes())))
}
