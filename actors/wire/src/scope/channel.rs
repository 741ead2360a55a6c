//! The two ends of a channel.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::sync::{mpsc, watch};

use super::{ChannelId, Command, IncomingId, Mailbox, Signal};

/// A channel that the peer opened. Dropping it finishes the channel with no answer.
pub struct Incoming {
    /// The channel's tag and what follows it.
    pub request: Bytes,
    pub responder: Responder,
}

/// The combined effect of the signals that the channel's opener has sent so far.
#[derive(Default)]
pub(super) struct Signals {
    cancelled: bool,
    credit: Option<u64>,
}

impl Signals {
    pub(super) fn apply(&mut self, signal: Signal) {
        match signal {
            Signal::Cancel => self.cancelled = true,
            Signal::Credit(bytes) => {
                self.credit = Some(self.credit.unwrap_or(0).saturating_add(bytes.into()))
            }
        }
    }
}

/// Answers a channel that the peer opened. Dropping it finishes the channel.
pub struct Responder {
    pub(super) actor: Mailbox,
    pub(super) id: IncomingId,
    pub(super) number: u32,
    pub(super) signals: watch::Receiver<Signals>,
    pub(super) paced_bytes: u64,
}

impl Responder {
    /// The id that this channel has in [`Event::Signal`](super::Event::Signal).
    pub fn id(&self) -> IncomingId {
        self.id
    }

    /// Sends one answer, and leaves the channel open.
    pub fn send(&self, payload: Bytes) {
        self.actor.send(Command::Reply(self.number, None, payload));
    }

    /// Sends the one answer and the finish.
    pub fn answer(self, payload: Bytes) {
        self.send(payload);
    }

    /// Sends `[tag]body` and the finish, without copying the body.
    pub fn answer_tagged(self, tag: u8, body: Bytes) {
        self.actor.send(Command::Reply(self.number, Some(tag), body));
    }

    /// Sends the one answer and the finish. The future resolves once they are written.
    pub fn answer_flushed(self, payload: Bytes) -> impl Future<Output = ()> + Send + use<> {
        let actor = self.actor.clone();
        self.answer(payload);
        super::flushed(&actor)
    }

    /// Sends one piece of a stream, then waits until it is written and the opener has room for more.
    /// `false` means that the opener cancelled or the scope ended.
    pub async fn send_paced(&mut self, payload: Bytes) -> bool {
        self.paced_bytes += payload.len() as u64;
        self.send(payload);
        super::flushed(&self.actor).await;
        let sent = self.paced_bytes;
        let room = self.signals.wait_for(|signals| {
            signals.cancelled || signals.credit.is_none_or(|total| total > sent)
        });
        let wanted = room.await.is_ok_and(|signals| !signals.cancelled);
        wanted && self.signals.has_changed().is_ok()
    }

    /// Resolves when the opener cancels or the scope ends.
    pub fn cancelled(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut signals = self.signals.clone();
        async move {
            signals.wait_for(|signals| signals.cancelled).await.ok();
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.actor.send(Command::FinishReply(self.number));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unanswered {
    /// The peer finished the channel without answering.
    #[error("the peer does not serve this request")]
    NotServed,
    /// The scope or the connection ended while the channel was open.
    #[error("the connection ended before the answer")]
    Ended,
}

pub(super) enum Reply {
    Payload(Bytes),
    Finish,
}

/// The answers on a channel that this side opened. Dropping it before the finish cancels the channel.
pub struct Replies {
    actor: Mailbox,
    id: ChannelId,
    queue: mpsc::UnboundedReceiver<Reply>,
    finished: bool,
}

impl Replies {
    pub(super) fn new(
        actor: Mailbox,
        id: ChannelId,
        queue: mpsc::UnboundedReceiver<Reply>,
    ) -> Self {
        Self { actor, id, queue, finished: false }
    }

    /// Reads the channel to its finish and returns its first answer.
    pub async fn one(mut self) -> Result<Bytes, Unanswered> {
        let first = self.next().await;
        while self.next().await.is_some() {}
        match (first, self.finished) {
            (_, false) => Err(Unanswered::Ended),
            (None, true) => Err(Unanswered::NotServed),
            (Some(answer), true) => Ok(answer),
        }
    }

    /// Whether the stream ended with the channel's finish, rather than with its scope.
    pub fn finished(&self) -> bool {
        self.finished
    }

    /// Lets the responder send this many more bytes with [`Responder::send_paced`].
    pub fn credit(&self, bytes: u32) {
        self.actor.send(Command::Signal(self.id, Signal::Credit(bytes)));
    }
}

impl Stream for Replies {
    type Item = Bytes;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        Poll::Ready(match ready!(self.queue.poll_recv(cx)) {
            Some(Reply::Payload(payload)) => Some(payload),
            Some(Reply::Finish) => {
                self.finished = true;
                None
            }
            None => None,
        })
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        if !self.finished {
            self.actor.send(Command::Signal(self.id, Signal::Cancel));
        }
    }
}
