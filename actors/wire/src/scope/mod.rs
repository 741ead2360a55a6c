//! One open scope: its main stream and its channels.

mod actor;
mod channel;
mod signal;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::Stream;
use tokio::sync::{mpsc, oneshot};

pub use self::actor::MAX_CHANNELS;
pub(crate) use self::actor::{Command, Mailbox, ScopeActor, Side, Unstarted};
pub use self::channel::{Incoming, Replies, Responder, Unanswered};
pub use self::signal::Signal;

/// A channel that this side opened. Unlike its number on the wire, it is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(u64);

/// A channel that the peer opened. Unlike its number on the wire, it is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IncomingId(u64);

pub enum Event {
    /// An item of the main stream. Only a client gets these.
    Response(Bytes),
    Opened(Incoming),
    /// The peer sent a signal about one of its open channels.
    Signal(IncomingId, Signal),
    /// An answer on a channel from [`Scope::open_in_order`].
    Reply(ChannelId, Bytes),
    /// The finish of a channel from [`Scope::open_in_order`].
    ReplyFinished(ChannelId),
    /// The server finished the scope. Only a client gets this, and nothing follows it. If the
    /// events end without it, the connection was lost.
    Finished,
}

/// A scope's events, in the order of their frames. It ends when the scope does.
pub struct Events(mpsc::UnboundedReceiver<Event>);

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_recv(cx)
    }
}

impl Events {
    /// The next item of the main stream, or `None` at the scope's end. Channels that the peer opens
    /// meanwhile get a bare finish.
    pub async fn next_response(&mut self) -> Option<Bytes> {
        loop {
            if let Event::Response(payload) = self.0.recv().await? {
                return Some(payload);
            }
        }
    }
}

/// Sends on a scope. What is sent through a scope and its [`Responder`]s leaves in that order, and
/// what is sent after the scope's end is dropped.
///
/// Dropping the last clone finishes the scope on a server, and abandons it on a client.
#[derive(Clone)]
pub struct Scope(Arc<Handle>);

struct Handle {
    actor: Mailbox,
    channels_opened: AtomicU64,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.actor.send(Command::End);
    }
}

impl Scope {
    /// Sends an item of the main stream. Only a server may.
    pub fn respond(&self, payload: Bytes) {
        self.0.actor.send(Command::Respond(payload));
    }

    /// Ends the scope now, as dropping its last clone would.
    pub fn finish(&self) {
        self.0.actor.send(Command::End);
    }

    /// Opens a channel whose answers come on a queue of their own.
    pub fn open(&self, request: Bytes) -> Replies {
        let (sender, receiver) = mpsc::unbounded_channel();
        let id = self.next_channel();
        self.0.actor.send(Command::Open { id, tag: None, request, replies: Some(sender) });
        Replies::new(self.0.actor.clone(), id, receiver)
    }

    /// Opens a channel whose answers come among the scope's [`Events`], for an owner that must know
    /// their order relative to the main stream.
    pub fn open_in_order(&self, request: Bytes) -> ChannelId {
        let id = self.next_channel();
        self.0.actor.send(Command::Open { id, tag: None, request, replies: None });
        id
    }

    /// As [`open_in_order`](Self::open_in_order), with the request `[tag]body`, without copying the
    /// body.
    pub fn open_tagged(&self, tag: u8, body: Bytes) -> ChannelId {
        let id = self.next_channel();
        self.0.actor.send(Command::Open { id, tag: Some(tag), request: body, replies: None });
        id
    }

    /// Sends a signal about a channel that this side opened, if that channel is still open.
    pub fn signal(&self, channel: ChannelId, signal: Signal) {
        self.0.actor.send(Command::Signal(channel, signal));
    }

    /// Resolves once everything sent before this call is written to the link, or the link is
    /// closed. A producer that awaits this between items cannot send faster than the peer reads.
    pub fn flushed(&self) -> impl Future<Output = ()> + Send + use<> {
        flushed(&self.0.actor)
    }

    fn next_channel(&self) -> ChannelId {
        ChannelId(self.0.channels_opened.fetch_add(1, Ordering::Relaxed))
    }
}

fn flushed(actor: &Mailbox) -> impl Future<Output = ()> + Send + use<> {
    let (done, written) = oneshot::channel();
    actor.send(Command::Flush(done));
    async {
        written.await.ok();
    }
}

/// Returns the first number after `last` that is not taken. Numbers are not reused at once, so that
/// a late signal for a closed channel does not reach a new channel with the same number.
pub fn next_free(last: &mut u32, taken: impl Fn(u32) -> bool) -> u32 {
    loop {
        *last = last.wrapping_add(1);
        if !taken(*last) {
            return *last;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::next_free;

    #[test]
    fn numbers_wrap_around_and_skip_those_still_open() {
        let mut last = u32::MAX;
        assert_eq!(next_free(&mut last, |number| number < 2), 2);
    }
}
