//! The queue in front of a link's writer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::stream::BoxStream;
use futures_util::{FutureExt, SinkExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::Frame;
use crate::link::FrameSink;

/// The connection is closed if the peer leaves more than this many bytes unread.
const MAX_BACKLOG: usize = 512 << 20;

enum Item {
    Frame(Frame),
    Flush(oneshot::Sender<()>),
}

/// Queues frames without waiting. When the last clone is dropped, the queued frames are written and
/// the link is closed.
#[derive(Clone)]
pub(crate) struct Outbox {
    items: mpsc::UnboundedSender<Item>,
    backlog: Arc<AtomicUsize>,
    closed: CancellationToken,
}

impl Outbox {
    /// Starts the writer. It stops at once when `closed` is cancelled, which also happens if the
    /// backlog overflows.
    pub(crate) fn start(sink: FrameSink, closed: CancellationToken) -> Self {
        let (items, queue) = mpsc::unbounded_channel();
        let backlog = Arc::<AtomicUsize>::default();
        actix::spawn(closed.clone().run_until_cancelled_owned(write(queue, sink, backlog.clone())));
        Self { items, backlog, closed }
    }

    /// After a failed write, frames are discarded. The connection stays open until the reader
    /// reaches its end, because the peer's last frames may not have been read yet.
    pub(crate) fn push(&self, frame: Frame) {
        let weight = frame.weight();
        if self.items.send(Item::Frame(frame)).is_ok()
            && self.backlog.fetch_add(weight, Ordering::Relaxed) > MAX_BACKLOG
        {
            tracing::warn!(
                actor = "connection",
                "closing: the peer has left {} MiB unread",
                MAX_BACKLOG >> 20
            );
            self.closed.cancel();
        }
    }

    /// Delays each incoming frame until everything that was pushed before it arrived has been
    /// written.
    pub(crate) fn pace(self, incoming: BoxStream<'static, Frame>) -> BoxStream<'static, Frame> {
        let in_turn = move |frame| {
            let (done, written) = oneshot::channel();
            self.flush(done);
            written.map(|_| frame)
        };
        incoming.then(in_turn).boxed()
    }

    /// Answers `done` once everything pushed so far has been written, and drops it if that fails.
    pub(crate) fn flush(&self, done: oneshot::Sender<()>) {
        self.items.send(Item::Flush(done)).ok();
    }
}

async fn write(
    mut queue: mpsc::UnboundedReceiver<Item>,
    mut sink: FrameSink,
    backlog: Arc<AtomicUsize>,
) -> std::io::Result<()> {
    let mut flushes = Vec::new();
    while let Some(item) = queue.recv().await {
        match item {
            Item::Frame(frame) => {
                let weight = frame.weight();
                sink.feed(frame).await?;
                backlog.fetch_sub(weight, Ordering::Relaxed);
            }
            Item::Flush(done) => flushes.push(done),
        }
        // Frames that were queued together leave in one write.
        if queue.is_empty() {
            sink.flush().await?;
            for done in flushes.drain(..) {
                done.send(()).ok();
            }
        }
    }
    sink.close().await
}
