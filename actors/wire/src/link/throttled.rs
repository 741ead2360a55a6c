//! Limits how many connections of one listener may send a large message at the same time.
//!
//! A [`Share`](crate::Share) counts a message only once it has arrived whole, so without this each
//! connection could hold one more.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use futures_util::StreamExt;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::PollSemaphore;

use super::Link;
use crate::{Frame, holding};

/// A message needs a permit once this much of it has been read.
const LARGE: usize = 1 << 20;

impl Link {
    /// As [`accept_websocket`](Self::accept_websocket), but a large message is read only with one of
    /// `permits`, which it keeps until its payload is dropped.
    pub async fn accept_throttled(stream: UnixStream, permits: Arc<Semaphore>) -> io::Result<Self> {
        let ((reader, writer), message) = (crate::split(stream)?, Arriving::default());
        let permits = PollSemaphore::new(permits);
        let reader = Throttled { reader, permits, message: message.clone() };
        let link = Self::accept_websocket(tokio::io::join(reader, writer)).await?;
        let incoming = link.incoming.map(move |frame| match std::mem::take(&mut *message.lock()) {
            Progress { permit: Some(permit), .. } => {
                Frame { payload: holding(frame.payload, permit), ..frame }
            }
            _ => frame,
        });
        Ok(Self { incoming: incoming.boxed(), ..link })
    }
}

/// The message that a connection is reading.
#[derive(Clone, Default)]
struct Arriving(Arc<Mutex<Progress>>);

#[derive(Default)]
struct Progress {
    bytes_read: usize,
    permit: Option<OwnedSemaphorePermit>,
}

impl Arriving {
    fn lock(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Throttled<R> {
    reader: R,
    permits: PollSemaphore,
    message: Arriving,
}

impl<R: AsyncRead + Unpin> AsyncRead for Throttled<R> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { reader, permits, message } = self.get_mut();
        let (mut message, before) = (message.lock(), buffer.filled().len());
        if message.bytes_read >= LARGE && message.permit.is_none() {
            message.permit = ready!(permits.poll_acquire(cx));
        }
        ready!(Pin::new(reader).poll_read(cx, buffer))?;
        message.bytes_read += buffer.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::time::Duration;

    use super::*;
    use crate::FrameType;

    #[tokio::test(start_paused = true)]
    async fn a_large_message_is_read_only_once_the_one_with_the_permit_is_dropped() {
        let (near, far) = UnixStream::pair().unwrap();
        let (mut peer, mut link) = tokio::try_join!(
            Link::dial_websocket("ws://localhost/", near),
            Link::accept_throttled(far, Semaphore::new(1).into()),
        )
        .unwrap();
        let frame = |size| Frame::new(FrameType::Request, 1, 0, vec![7; size]);
        tokio::spawn(async move {
            for size in [3 * LARGE, 1, 2 * LARGE] {
                peer.send(frame(size)).await.unwrap();
            }
        });
        let first = link.receive().await.unwrap();
        assert!(first == frame(3 * LARGE) && link.receive().await == Some(frame(1)));
        let mut last = pin!(link.receive());
        for _ in 0..100 {
            assert!(tokio::time::timeout(Duration::from_secs(1), &mut last).await.is_err());
        }
        drop(first);
        assert!(last.await == Some(frame(2 * LARGE)));
    }
}
