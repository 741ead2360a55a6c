//! Sending an agent a message, and following it to the end of its loop.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use purser_mcp::raw::Object;
use purser_wire::payload::Failure;
use purser_wire::payload::agent::{Fate, Message};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::Agent;
use super::lifecycle::Redelivery;
use crate::run::fault::{Fault, StopReason};
use crate::run::{Fragment, Outcome, Pending, Progress, Work};

/// How long a proxy has to end a message's processes. That includes a wait for a token refresh.
const INTERRUPT_TIME: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub(crate) enum MessageError {
    #[error("has no image, so it takes no messages; it stands for an MCP client elsewhere")]
    Outside,
    #[error("did not start: {0}")]
    NotStarted(Fault),
    #[error("was not given the message: {0}")]
    Undelivered(Fault),
    #[error("did not take the message")]
    Withdrawn,
    #[error("ended before it was done with the message: {0}")]
    Lost(Fault),
    #[error("failed: {0}")]
    Failed(Fault),
}

impl Agent {
    /// Sends a message, and passes the chunks of the reply to `show`. A stop cancels `show`, so it must
    /// pass its chunk on before it awaits anything.
    ///
    /// `interrupt` gets a receiver that fires when the message is sent to the container. If `interrupt`
    /// returns, the message is withdrawn or its processes are ended.
    pub(crate) async fn message(
        &self,
        message: Message,
        show: impl AsyncFn(Bytes),
        interrupt: impl AsyncFnOnce(oneshot::Receiver<()>),
    ) -> Result<(), MessageError> {
        let (progress, mut reports) = mpsc::unbounded_channel();
        let (sent, is_sent) = oneshot::channel();
        let (ended, has_ended) = oneshot::channel::<()>();
        let delivery = async {
            let _ended = ended;
            self.deliver(message.into(), progress, interrupt(is_sent).shared()).await
        };
        let reply = async {
            let (mut sent, mut fatal, mut has_ended) = (Some(sent), None, has_ended.fuse());
            loop {
                tokio::select! {
                    biased;
                    report = reports.recv() => match report {
                        None => return fatal,
                        Some(Progress::Sent) => drop(sent.take().map(|it| it.send(()))),
                        Some(Progress::Chunk(Fragment { chunk, stopping })) => match check_chunk(&chunk) {
                            Some(Err(failure)) => fatal = Some(failure),
                            Some(Ok(())) => tokio::select! {
                                biased;
                                () = show(chunk) => {}
                                () = stopping.cancelled() => {}
                            },
                            None => {}
                        },
                    },
                    _ = &mut has_ended => reports.close(),
                }
            }
        };
        match tokio::join!(delivery, reply) {
            (_, Some(failure)) => Err(MessageError::Failed(Fault::reported(failure))),
            (delivered, None) => delivered,
        }
    }

    async fn deliver(
        &self,
        message: Arc<Message>,
        progress: mpsc::UnboundedSender<Progress>,
        interrupted: impl Future<Output = ()> + Clone,
    ) -> Result<(), MessageError> {
        let mut runs_tried = 0;
        loop {
            let (run, _in_use) = tokio::select! {
                biased;
                () = interrupted.clone() => return Err(MessageError::Withdrawn),
                started = self.start() => started.map_err(MessageError::NotStarted)?,
            };
            let run = run.ok_or(MessageError::Outside)?;
            let work = Work::Message { message: message.clone(), progress: progress.clone() };
            let why = match self.outcome(run.submit(work), interrupted.clone()).await {
                Outcome::Answered(fate) => {
                    return match Fate::decode(&fate) {
                        Some(Fate::Delivered) => Ok(()),
                        Some(Fate::Failed(it)) => Err(MessageError::Failed(Fault::reported(it))),
                        Some(Fate::Dequeued) | None => Err(MessageError::Withdrawn),
                    };
                }
                Outcome::Refused(why) => return Err(MessageError::Undelivered(why)),
                Outcome::Lost => return Err(MessageError::Lost(run.ended().await)),
                Outcome::Undelivered => tokio::select! {
                    () = interrupted.clone() => return Err(MessageError::Withdrawn),
                    why = run.ended() => why,
                },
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

    /// Waits for the message's outcome. If it is interrupted and cannot be ended on its own, as in a
    /// native program's loop, the whole run is replaced.
    async fn outcome(&self, pending: Pending, interrupted: impl Future<Output = ()>) -> Outcome {
        let interrupt = pending.interrupter();
        let mut outcome = pin!(pending.outcome());
        let end = async {
            interrupted.await;
            if timeout(INTERRUPT_TIME, interrupt).await != Ok(true) {
                self.stop(StopReason::Restart, Duration::ZERO).await;
            }
        };
        tokio::select! {
            biased;
            outcome = &mut outcome => outcome,
            () = end => outcome.await,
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
