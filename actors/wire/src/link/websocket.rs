//! Frames as binary WebSocket messages.

use std::future::ready;
use std::{io, iter};

use bytes::Bytes;
use futures_util::{Sink, SinkExt, Stream, StreamExt, stream};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::protocol::frame::Frame as Fragment;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::Link;
use crate::frame::HEADER_LEN;
use crate::{Frame, MAX_PAYLOAD};

/// A larger message is sent in fragments. After each partial write, tungstenite moves the unwritten
/// rest of its buffer, which takes quadratic time for one large fragment.
const FRAGMENT: usize = 1 << 20;

/// WebSocket settings that admit the largest frame.
pub fn websocket_config() -> WebSocketConfig {
    let limit = Some(HEADER_LEN + MAX_PAYLOAD);
    WebSocketConfig::default()
        .max_message_size(limit)
        .max_frame_size(limit)
        // Otherwise a peer that pings and never reads could make unsent pongs grow without limit.
        .max_write_buffer_size(2 * MAX_PAYLOAD)
        .read_buffer_size(16 << 10)
}

impl Link {
    /// Makes the opening handshake for `url` on a connection that the caller dialed.
    pub async fn dial_websocket<S>(url: &str, stream: S) -> io::Result<Self>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let handshake =
            tokio_tungstenite::client_async_with_config(url, stream, Some(websocket_config()));
        Ok(Self::websocket(handshake.await.map_err(io::Error::other)?.0))
    }

    /// Answers the opening handshake on a connection that the caller accepted.
    pub async fn accept_websocket<S>(stream: S) -> io::Result<Self>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let handshake =
            tokio_tungstenite::accept_async_with_config(stream, Some(websocket_config()));
        Ok(Self::websocket(handshake.await.map_err(io::Error::other)?))
    }

    /// A link on a WebSocket whose handshake is done.
    pub fn websocket<S>(socket: WebSocketStream<S>) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let (writer, reader) = socket.split();
        Self::of_messages(writer, reader)
    }

    pub(super) fn of_messages(
        writer: impl Sink<Message, Error = Error> + Send + 'static,
        reader: impl Stream<Item = Result<Message, Error>> + Send + 'static,
    ) -> Self {
        let outgoing = writer.sink_map_err(io::Error::other).with_flat_map(frame_fragments);
        Self { incoming: frames(reader).boxed(), outgoing: Box::pin(outgoing) }
    }
}

/// Splits a binary message, which must not be empty, into fragments.
pub fn websocket_fragments<E>(message: Bytes) -> impl Stream<Item = Result<Message, E>> {
    fragments(message.slice(..message.len().min(FRAGMENT)), message)
}

/// Copies only the start of the payload. The rest is sent as slices, which keep the payload charged
/// to its share until the peer has read it.
fn frame_fragments<E>(frame: Frame) -> impl Stream<Item = Result<Message, E>> {
    let start = frame.payload.slice(..frame.payload.len().min(FRAGMENT));
    fragments(Frame { payload: start, ..frame }.encode(), frame.payload)
}

/// Yields `first` as the first fragment, and then the bytes of `whole` from offset [`FRAGMENT`] on.
fn fragments<E>(first: Bytes, whole: Bytes) -> impl Stream<Item = Result<Message, E>> {
    let length = whole.len();
    let first = Fragment::message(first, OpCode::Data(Data::Binary), length <= FRAGMENT);
    let rest = (FRAGMENT..length).step_by(FRAGMENT).map(move |start| {
        let end = length.min(start + FRAGMENT);
        Fragment::message(whole.slice(start..end), OpCode::Data(Data::Continue), end == length)
    });
    stream::iter(iter::once(first).chain(rest).map(|fragment| Ok(Message::Frame(fragment))))
}

pub(super) fn frames(
    messages: impl Stream<Item = Result<Message, Error>>,
) -> impl Stream<Item = Frame> {
    messages.scan((), |(), message| ready(message.ok())).filter_map(|message| {
        ready(match message {
            Message::Binary(message) => Frame::decode(message),
            _ => None,
        })
    })
}
