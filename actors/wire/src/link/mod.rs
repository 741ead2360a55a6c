//! The three carriers of frames: memory, an inherited socket, and WebSocket.

mod authorization;
mod remote;
mod socket;
mod websocket;

use std::io;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Sink, SinkExt, StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::PollSender;

pub use self::authorization::AuthorizationError;
pub use self::remote::{LOST_LINK_SILENCE, MAX_CREDENTIAL, trim_credential};
pub use self::websocket::{websocket_config, websocket_fragments};
use crate::{Frame, MAX_PAYLOAD};

pub(crate) type FrameSink = Pin<Box<dyn Sink<Frame, Error = io::Error> + Send>>;

const FRAMES_IN_MEMORY: usize = 256;

/// How much of what a metered peer sent may be held at once.
const METER: usize = 2 * MAX_PAYLOAD;

/// Counts what one link has read and is still in memory.
pub struct Meter(Arc<Semaphore>);

impl Default for Meter {
    fn default() -> Self {
        Self(Semaphore::new(METER).into())
    }
}

impl Meter {
    /// Lets the link be read to its end, for when the peer is dead and can add nothing.
    pub fn lift(&self) {
        self.0.close();
    }
}

/// A two-way carrier of frames. A read error ends it, just as a close does.
pub struct Link {
    pub(crate) incoming: BoxStream<'static, Frame>,
    pub(crate) outgoing: FrameSink,
}

impl Link {
    /// Both ends of an in-memory link.
    pub fn pair() -> (Self, Self) {
        let end = |sender, mut receiver: mpsc::Receiver<Frame>| Self {
            incoming: stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed(),
            outgoing: Box::pin(
                PollSender::new(sender).sink_map_err(|_| io::ErrorKind::BrokenPipe.into()),
            ),
        };
        let (to_right, from_left) = mpsc::channel(FRAMES_IN_MEMORY);
        let (to_left, from_right) = mpsc::channel(FRAMES_IN_MEMORY);
        (end(to_right, from_right), end(to_left, from_left))
    }

    /// Stops reading from an untrusted peer while too much of what it sent is still in memory.
    ///
    /// A payload counts until its last clone or slice is dropped, however far it has been relayed,
    /// so back-pressure reaches from the final consumer to the sender. Copy what is kept for long.
    pub fn metered(self) -> Self {
        self.metered_by(&Meter::default())
    }

    /// As [`metered`](Self::metered), with a meter that can be lifted.
    pub fn metered_by(self, meter: &Meter) -> Self {
        struct Held(
            Bytes,
            #[expect(dead_code, reason = "released by its drop")] Option<OwnedSemaphorePermit>,
        );
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        let meter = meter.0.clone();
        let incoming = self.incoming.then(move |frame| {
            let permit = meter.clone().acquire_many_owned(frame.weight().min(METER) as u32);
            async move {
                Frame {
                    payload: Bytes::from_owner(Held(frame.payload, permit.await.ok())),
                    ..frame
                }
            }
        });
        Self { incoming: incoming.boxed(), outgoing: self.outgoing }
    }

    /// Sends one frame, with no actor in between.
    pub async fn send(&mut self, frame: Frame) -> io::Result<()> {
        self.outgoing.send(frame).await
    }

    /// Receives one frame, with no actor in between. `None` when the link has ended.
    pub async fn receive(&mut self) -> Option<Frame> {
        self.incoming.next().await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::FrameType;

    #[actix_rt::test]
    async fn a_metered_link_reads_on_only_when_earlier_payloads_are_dropped() {
        let (mut peer, link) = Link::pair();
        let mut link = link.metered();
        let large = Bytes::from(vec![0; METER / 2 - 1024]);
        for _ in 0..3 {
            peer.send(Frame::new(FrameType::Response, 1, 0, large.clone())).await.unwrap();
        }
        let slice_of_first = link.receive().await.unwrap().payload.slice(..1);
        let _second = link.receive().await.unwrap();
        assert!(link.receive().now_or_never().is_none());
        drop(slice_of_first);
        assert!(link.receive().await.is_some());
    }
}
