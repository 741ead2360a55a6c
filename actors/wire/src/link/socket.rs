//! Frames on a byte stream, each prefixed with its length as a big-endian `u32`.

use std::future::ready;
use std::io;
use std::pin::Pin;
use std::task::{self, Context, Poll};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{Sink, StreamExt, stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::net::UnixStream;
use tokio_util::io::poll_write_buf;

use super::Link;
use crate::frame::HEADER_LEN;
use crate::{Frame, MAX_PAYLOAD, Writer};

/// A payload of at least this size is written directly, because copying it would cost more.
const LARGE: usize = 16 << 10;

impl Link {
    /// The link between a provider and a proxy, on the socket that the proxy inherits.
    pub fn socket(socket: UnixStream) -> io::Result<Self> {
        let (reader, writer) = crate::split(socket)?;
        let messages = stream::unfold(BufReader::new(reader), |mut reader| async {
            Some((read_message(&mut reader).await?, reader))
        });
        Ok(Self {
            incoming: messages.fuse().filter_map(|message| ready(Frame::decode(message))).boxed(),
            outgoing: Box::pin(FrameWriter {
                socket: writer,
                gathered: BytesMut::new(),
                large: Bytes::new(),
            }),
        })
    }
}

/// Each message gets its own allocation. A slice of a shared buffer would keep the whole buffer
/// alive, while [`Link::metered`] would charge only for the slice.
async fn read_message(reader: &mut (impl AsyncRead + Unpin)) -> Option<Bytes> {
    let length = reader.read_u32().await.ok()? as usize;
    let mut message = (length <= HEADER_LEN + MAX_PAYLOAD).then(|| Vec::with_capacity(length))?;
    let mut rest = reader.take(length as u64);
    while rest.limit() > 0 {
        let count = rest.read_buf(&mut message).await.ok().filter(|&count| count > 0)?;
        if count >= LARGE && rest.limit() > 0 {
            // Yield between the pieces of a large frame, so that other links are not delayed.
            tokio::task::yield_now().await;
        }
    }
    Some(message.into())
}

/// Buffers small frames for one write, and writes a large payload without copying it.
struct FrameWriter {
    socket: Writer,
    gathered: BytesMut,
    large: Bytes,
}

impl Sink<Frame> for FrameWriter {
    type Error = io::Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let has_room = self.large.is_empty() && self.gathered.len() < LARGE;
        if has_room { Poll::Ready(Ok(())) } else { self.poll_flush(cx) }
    }

    fn start_send(mut self: Pin<&mut Self>, mut frame: Frame) -> io::Result<()> {
        self.gathered.put_u32(frame.encoded_len().try_into().map_err(io::Error::other)?);
        if frame.payload.len() >= LARGE {
            self.large = std::mem::take(&mut frame.payload);
        }
        frame.encode_into(&mut self.gathered);
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, gathered, large } = self.get_mut();
        let mut unwritten = Buf::chain(gathered, &mut *large);
        while unwritten.has_remaining() {
            if task::ready!(poll_write_buf(Pin::new(&mut *socket), cx, &mut unwritten))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        // Even when it is empty, the old `Bytes` keeps its allocation, which stays charged to a share.
        *large = Bytes::new();
        Poll::Ready(Ok(()))
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        task::ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
