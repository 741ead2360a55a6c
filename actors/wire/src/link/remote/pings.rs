//! A sink of messages that sends pings while its owner has nothing to send.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::{FutureExt, Sink, SinkExt};
use tokio_tungstenite::tungstenite::Message;

use super::LOST_LINK_SILENCE;

const PINGS_PER_SILENCE: u32 = 4;

pub(super) struct Pinging<W>(Arc<Mutex<Shared<W>>>);

struct Shared<W> {
    writer: W,
    /// The owner has started a send and not finished its flush. No ping is sent then: the owner's
    /// bytes already keep the link alive, and a ping would replace the owner's waker.
    is_in_use: bool,
}

impl<W: Sink<Message> + Unpin + Send + 'static> Pinging<W> {
    pub(super) fn start(writer: W) -> Self {
        let shared = Arc::new(Mutex::new(Shared { writer, is_in_use: false }));
        let alive = Arc::downgrade(&shared);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(LOST_LINK_SILENCE / PINGS_PER_SILENCE).await;
                let Some(sink) = alive.upgrade().map(Self) else { return };
                let mut shared = sink.lock();
                if !shared.is_in_use {
                    // Skip a ping that cannot be written now, since the peer still has earlier
                    // bytes to read.
                    shared.writer.send(Message::Ping(Bytes::new())).now_or_never();
                }
            }
        });
        Self(shared)
    }
}

impl<W> Pinging<W> {
    fn lock(&self) -> MutexGuard<'_, Shared<W>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn in_use(&self) -> MutexGuard<'_, Shared<W>> {
        let mut shared = self.lock();
        shared.is_in_use = true;
        shared
    }
}

impl<W: Sink<Message> + Unpin> Sink<Message> for Pinging<W> {
    type Error = W::Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), W::Error>> {
        self.in_use().writer.poll_ready_unpin(cx)
    }

    fn start_send(self: Pin<&mut Self>, message: Message) -> Result<(), W::Error> {
        self.in_use().writer.start_send_unpin(message)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), W::Error>> {
        let mut shared = self.lock();
        let flushed = shared.writer.poll_flush_unpin(cx);
        shared.is_in_use = flushed.is_pending();
        flushed
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), W::Error>> {
        self.in_use().writer.poll_close_unpin(cx)
    }
}
