//! A two-way byte stream made of two channels, its *halves*. Each end opens one channel and reads
//! the other end's bytes as that channel's answers.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::ready;
use std::io;
use std::pin::{Pin, pin};
use std::task::{self, Context, Poll};

use bytes::Bytes;
use futures_util::future::{BoxFuture, MaybeDone};
use futures_util::{Sink, SinkExt, Stream, StreamExt, sink, stream};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;
use tokio_util::codec::{BytesCodec, FramedWrite};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::{Frame, Link, MAX_PAYLOAD, Replies, Responder, Scope, next_free};

/// How many unread bytes the sender may have outstanding. It may exceed this by one piece.
const WINDOW: usize = 256 << 10;

const READ_SIZE: usize = 32 << 10;

/// Reads the id that both halves of a connection carry after their tag.
pub fn connection_id(body: &[u8]) -> Option<u32> {
    body.try_into().ok().map(u32::from_be_bytes)
}

/// Makes connections: it opens the first half of each, and pairs it with the second.
#[derive(Default)]
pub struct Dialer {
    last_id: Cell<u32>,
    /// The connections whose second half the far end has not opened yet.
    waiting: RefCell<HashMap<u32, oneshot::Sender<Responder>>>,
}

impl Dialer {
    /// Opens a connection. `request` makes the first half's request from the connection's id.
    /// `None` if the far end declines the connection.
    pub async fn connect(
        &self,
        scope: &Scope,
        request: impl FnOnce(u32) -> Bytes,
    ) -> Option<Duplex> {
        let (joined, second_half) = oneshot::channel();
        let id = {
            let mut waiting = self.waiting.borrow_mut();
            waiting.retain(|_, joined| !joined.is_closed());
            let id = next_free(&mut self.last_id.get(), |id| waiting.contains_key(&id));
            waiting.insert(id, joined);
            id
        };
        self.last_id.set(id);
        let mut inflow = Inflow::new(scope.open(request(id)));
        let outflow = tokio::select! {
            outflow = second_half => outflow.ok()?,
            () = inflow.declined() => return None,
        };
        Some(Duplex { inflow, outflow })
    }

    /// Pairs a second half, which the far end opened, with its connection. If the id is unknown or
    /// already paired, the half gets a bare finish.
    pub fn join(&self, id: &[u8], half: Responder) {
        if let Some(joined) = connection_id(id).and_then(|id| self.waiting.borrow_mut().remove(&id))
        {
            joined.send(half).ok();
        }
    }
}

/// The half that this end opened and reads. It grants the sender more credit as it is read.
pub struct Inflow {
    replies: Replies,
    /// A piece to return before the next one from `replies`.
    first: Option<Bytes>,
    uncredited: usize,
}

impl Inflow {
    /// Grants the first credit. Call this right after opening the channel, because the sender has
    /// no limit until then.
    pub fn new(replies: Replies) -> Self {
        replies.credit(WINDOW as u32);
        Self { replies, first: None, uncredited: 0 }
    }

    /// Makes `unread`, the rest of the last piece, the next item of the stream.
    pub fn put_back(&mut self, unread: Bytes) {
        if !unread.is_empty() {
            self.uncredited = self.uncredited.saturating_sub(unread.len());
            self.first = Some(unread);
        }
    }

    /// Resolves if the far end closes the channel without sending anything. Otherwise it never
    /// resolves, and the first piece stays available to read.
    pub async fn declined(&mut self) {
        if self.first.is_none() {
            self.first = self.replies.next().await;
        }
        if self.first.is_some() {
            std::future::pending().await
        }
    }
}

impl Stream for Inflow {
    type Item = Bytes;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        // Asking for the next piece shows that the last one has been dealt with.
        if self.uncredited >= WINDOW / 2 {
            let taken = std::mem::take(&mut self.uncredited);
            self.replies.credit(taken.try_into().unwrap_or(u32::MAX));
        }
        let piece = match self.first.take() {
            None => task::ready!(self.replies.poll_next_unpin(cx)),
            first => first,
        };
        self.uncredited += piece.as_ref().map_or(0, Bytes::len);
        Poll::Ready(piece)
    }
}

/// Watches the bytes of a connection, and can refuse those that this end sends.
pub trait Tap {
    /// Resolves to the piece when it may be sent. `None` ends that direction instead.
    fn admit(&self, piece: Bytes) -> impl Future<Output = Option<Bytes>> {
        ready(Some(piece))
    }

    /// This end has nothing more to send.
    fn sent_all(&self) {}

    /// The far end has sent this piece, or with `None` has closed its side.
    fn received(&self, _piece: Option<&Bytes>) {}
}

impl Tap for () {}

/// Both halves of a connection. Dropping it closes the connection, after what was sent.
pub struct Duplex {
    /// The bytes from the far end.
    pub inflow: Inflow,
    /// The bytes to the far end.
    pub outflow: Responder,
}

impl Duplex {
    /// This end as a socket. A shutdown only flushes; drop the socket to close it.
    pub fn into_io(self) -> impl AsyncRead + AsyncWrite + Unpin + Send {
        let reader = StreamReader::new(self.inflow.map(Ok::<_, io::Error>));
        tokio::io::join(reader, Writer(MaybeDone::Done(Some(self.outflow))))
    }

    /// Carries bytes to and from another connection until both directions have ended.
    pub async fn splice(self, other: Self) {
        let sink = sink::unfold(other.outflow, |mut outflow, piece| async move {
            outflow.send_paced(piece).await.then_some(outflow).ok_or(())
        });
        self.relay(other.inflow, sink).await;
    }

    /// Carries bytes to and from a socket until both directions have ended. The end of one
    /// direction is passed on as a half-close.
    pub async fn pump(self, reader: impl AsyncRead, writer: impl AsyncWrite) {
        self.pump_through(reader, writer, &()).await;
    }

    /// As [`pump`](Self::pump), but `tap` sees both directions.
    pub async fn pump_through(
        self,
        reader: impl AsyncRead,
        writer: impl AsyncWrite,
        tap: &impl Tap,
    ) {
        let pieces = ReaderStream::with_capacity(reader, READ_SIZE);
        let pieces = pieces.scan((), |(), piece| async { tap.admit(piece.ok()?).await });
        self.carry(pieces, FramedWrite::new(writer, BytesCodec::new()), tap).await;
    }

    /// As [`pump`](Self::pump), for something that reads and writes whole messages.
    pub async fn relay(self, source: impl Stream<Item = Bytes>, sink: impl Sink<Bytes>) {
        self.carry(source, sink, &()).await;
    }

    async fn carry(
        self,
        source: impl Stream<Item = Bytes>,
        sink: impl Sink<Bytes>,
        tap: &impl Tap,
    ) {
        let Self { mut inflow, mut outflow } = self;
        let inflow = stream::poll_fn(move |cx| {
            let piece = task::ready!(inflow.poll_next_unpin(cx));
            tap.received(piece.as_ref());
            Poll::Ready(piece)
        });
        let mut source = pin!(source.fuse());
        let mut receive = Box::pin(inflow.map(Ok).forward(sink));
        let cancelled = outflow.cancelled();
        let send_all = async {
            while let Some(piece) = source.next().await
                && outflow.send_paced(piece).await
            {}
        };
        let mut send = Box::pin(async {
            tokio::select! {
                biased;
                () = send_all => {}
                () = cancelled => {}
            }
        });
        tokio::select! {
            biased;
            _ = &mut receive => {
                drop(receive);
                return send.await;
            }
            () = &mut send => {}
        }
        drop(send);
        drop(outflow);
        tap.sent_all();
        // Keep reading and discarding: a peer that is blocked in a write would never read the rest.
        let discard = async {
            source.count().await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            _ = receive => {}
            () = discard => {}
        }
    }
}

/// Writes to a half. Each send takes the responder, and returns it once there is room for more.
struct Writer(MaybeDone<BoxFuture<'static, Option<Responder>>>);

impl AsyncWrite for Writer {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        task::ready!(self.as_mut().poll_flush(cx))?;
        let piece = Bytes::copy_from_slice(&bytes[..bytes.len().min(READ_SIZE)]);
        let (written, outflow) = (piece.len(), Pin::new(&mut self.0).take_output().flatten());
        let send = async {
            let mut outflow = outflow?;
            outflow.send_paced(piece).await.then_some(outflow)
        };
        self.0 = MaybeDone::Future(Box::pin(send));
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        task::ready!(Pin::new(&mut self.0).poll(cx));
        let is_open = matches!(self.0, MaybeDone::Done(Some(_)));
        Poll::Ready(is_open.then_some(()).ok_or(io::ErrorKind::BrokenPipe.into()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

impl From<Duplex> for Link {
    /// Makes a link that sends each frame as one answer on a half.
    fn from(Duplex { inflow, outflow }: Duplex) -> Self {
        let outgoing = sink::unfold(outflow, |mut outflow, frame: Frame| async move {
            let sent =
                frame.encoded_len() <= MAX_PAYLOAD && outflow.send_paced(frame.encode()).await;
            sent.then_some(outflow).ok_or(io::ErrorKind::BrokenPipe)
        });
        Self {
            incoming: inflow.filter_map(|message| ready(Frame::decode(message))).boxed(),
            outgoing: Box::pin(outgoing.sink_err_into()),
        }
    }
}
