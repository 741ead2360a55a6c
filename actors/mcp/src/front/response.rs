//! The HTTP responses of a front.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use hyper::body::{Frame, SizeHint};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use purser_wire::payload::mcp::McpError;
use tokio::sync::mpsc;
use tokio::task::{spawn_local, yield_now};

use crate::headers::{EVENT_STREAM, JSON};
use crate::jsonrpc;

/// The official clients give up on a stream that is silent for five minutes.
const KEEP_ALIVE: Duration = Duration::from_secs(60);

/// From this size on, a line is sent without being copied, and so stays charged until it is read.
const LARGE: usize = 16 << 10;

/// A larger body is written in pieces of this size, with other clients' work between them.
const PIECE: usize = 512 << 10;

/// A response's body. The default is empty, and `From<Bytes>` makes any other.
#[derive(Default)]
pub struct Body {
    whole: Option<Bytes>,
    stream: Option<LocalBoxStream<'static, Bytes>>,
    /// The length of `stream`, if it is known.
    length: Option<usize>,
}

impl Body {
    /// A body that is sent piece by piece.
    pub fn streaming(pieces: LocalBoxStream<'static, Bytes>) -> Self {
        Self { whole: None, stream: Some(pieces), length: None }
    }

    /// Ends a body that is sent piece by piece when `end` resolves.
    pub fn until(mut self, end: impl Future<Output = ()> + 'static) -> Self {
        self.stream = self.stream.map(|pieces| pieces.take_until(end).boxed_local());
        self
    }

    /// Converts the body for a connection on another thread. The current thread still produces the
    /// pieces, as the other thread reads them.
    pub fn into_send(self) -> SendBody {
        let pieces = self.stream.map(|pieces| {
            let (sender, receiver) = mpsc::channel(1);
            spawn_local(async move {
                let mut pieces = pin!(pieces.take_until(sender.closed()));
                while let Ok(room) = sender.reserve().await
                    && let Some(piece) = pieces.next().await
                {
                    room.send(piece);
                }
            });
            receiver
        });
        SendBody { whole: self.whole, pieces, length: self.length }
    }
}

/// A [`Body`] on its way to another thread.
pub struct SendBody {
    whole: Option<Bytes>,
    pieces: Option<mpsc::Receiver<Bytes>>,
    length: Option<usize>,
}

impl From<SendBody> for Body {
    fn from(SendBody { whole, pieces, length }: SendBody) -> Self {
        let stream = pieces.map(|mut it| stream::poll_fn(move |cx| it.poll_recv(cx)).boxed_local());
        Self { whole, stream, length }
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        let length = bytes.len();
        if length <= PIECE {
            return Self { whole: Some(bytes), ..Self::default() };
        }
        let pieces = stream::iter((0..length).step_by(PIECE)).then(move |start| {
            let piece = bytes.slice(start..length.min(start + PIECE));
            yield_now().map(|()| piece)
        });
        Self { length: Some(length), ..Self::streaming(pieces.boxed_local()) }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let piece = match &mut self.stream {
            Some(stream) => stream.poll_next_unpin(cx),
            None => Poll::Ready(self.whole.take()),
        };
        piece.map(|piece| piece.map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.whole.is_none() && self.stream.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let length = match self.stream {
            Some(_) => self.length,
            None => Some(self.whole.as_ref().map_or(0, Bytes::len)),
        };
        length.map(|length| SizeHint::with_exact(length as u64)).unwrap_or_default()
    }
}

/// A response whose body is a JSON-RPC error, which MCP clients can show.
pub fn refusal(status: StatusCode, message: &str) -> Response<Body> {
    let code =
        if status.is_server_error() { McpError::INTERNAL } else { McpError::INVALID_REQUEST };
    json(status, jsonrpc::encode_error(None, &McpError::new(code, message)))
}

pub(super) fn empty(status: StatusCode) -> Response<Body> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

pub(super) fn json(status: StatusCode, message: Bytes) -> Response<Body> {
    let mut response = empty(status).map(|_| message.into());
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    response
}

/// One event for each line.
pub(super) fn events(lines: LocalBoxStream<'static, Bytes>) -> Response<Body> {
    let events = stream::unfold(lines, async |mut lines| {
        let pieces = match tokio::time::timeout(KEEP_ALIVE, lines.next()).await {
            Ok(line) => event(line?),
            Err(_) => vec![Bytes::from_static(b":\n\n")],
        };
        Some((stream::iter(pieces), lines))
    });
    let mut response = Response::new(Body::streaming(events.flatten().boxed_local()));
    response.headers_mut().insert(CONTENT_TYPE, EVENT_STREAM);
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn event(line: Bytes) -> Vec<Bytes> {
    let is_large = line.len() >= LARGE;
    let pieces = ["event: message\ndata: ".into(), line, "\n".into()];
    if is_large { pieces.into() } else { vec![pieces.concat().into()] }
}
