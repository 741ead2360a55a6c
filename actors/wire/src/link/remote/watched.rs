//! A byte stream whose read fails if no byte arrives for [`LOST_LINK_SILENCE`].

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::LOST_LINK_SILENCE;

pub(super) struct Watched<S> {
    stream: S,
    /// The deadline for the next byte. It applies only while `is_waiting` is set.
    silence: Pin<Box<Sleep>>,
    is_waiting: bool,
    pub(super) reads_bytewise: bool,
}

impl<S> Watched<S> {
    pub(super) fn new(stream: S) -> Self {
        let silence = Box::pin(sleep(LOST_LINK_SILENCE));
        Self { stream, silence, is_waiting: false, reads_bytewise: false }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, silence, is_waiting, reads_bytewise } = self.get_mut();
        let read = if *reads_bytewise {
            let mut one = ReadBuf::new(buffer.initialize_unfilled_to(buffer.remaining().min(1)));
            let read = Pin::new(stream).poll_read(cx, &mut one);
            let count = one.filled().len();
            buffer.advance(count);
            read
        } else {
            Pin::new(stream).poll_read(cx, buffer)
        };
        let was_waiting = std::mem::replace(is_waiting, read.is_pending());
        if read.is_ready() {
            return read;
        }
        if !was_waiting {
            silence.as_mut().reset(Instant::now() + LOST_LINK_SILENCE);
        }
        ready!(silence.as_mut().poll(cx));
        let seconds = LOST_LINK_SILENCE.as_secs();
        tracing::warn!(actor = "connection", "closing: the peer has been silent for {seconds} s");
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
