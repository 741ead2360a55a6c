//! Links, which carry frames in memory, on an inherited socket or over WebSocket.

mod authorization;
mod remote;
mod socket;
mod spin;
mod throttled;
mod websocket;

use std::io;
use std::pin::Pin;

use futures_util::stream::BoxStream;
use futures_util::{Sink, SinkExt, StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::sync::PollSender;

pub use self::authorization::AuthorizationError;
pub use self::remote::{LOST_LINK_SILENCE, MAX_CREDENTIAL, trim_credential};
pub use self::spin::Spin;
pub use self::websocket::{websocket_config, websocket_fragments};
use crate::{Frame, Share};

pub(crate) type FrameSink = Pin<Box<dyn Sink<Frame, Error = io::Error> + Send>>;

const FRAMES_IN_MEMORY: usize = 256;

/// A two-way carrier of frames. A read error ends it, just as a close does.
pub struct Link {
    pub(crate) incoming: BoxStream<'static, Frame>,
    pub(crate) outgoing: FrameSink,
}

impl Link {
    /// Both ends of an in-memory link.
    pub fn pair() -> (Self, Self) {
        let end = |sender, mut receiver: mpsc::Receiver<Frame>| Self {
            incoming: stream::poll_fn(move |cx| receiver.poll_recv(cx)).map(Frame::joined).boxed(),
            outgoing: Box::pin(
                PollSender::new(sender).sink_map_err(|_| io::ErrorKind::BrokenPipe.into()),
            ),
        };
        let (to_right, from_left) = mpsc::channel(FRAMES_IN_MEMORY);
        let (to_left, from_right) = mpsc::channel(FRAMES_IN_MEMORY);
        (end(to_right, from_right), end(to_left, from_left))
    }

    /// Charges each payload to `share`, and stops reading while that is full.
    ///
    /// A payload counts until its last clone or slice is dropped, however far it has been relayed.
    /// So back-pressure reaches from the final consumer to the sender. Copy a payload that is to be
    /// kept for long.
    pub fn metered(self, share: Share) -> Self {
        let incoming = stream::unfold((self.incoming, share), async |(mut frames, share)| {
            let frame = frames.next().await?;
            let charge = share.wait_for(frame.payload.len()).await;
            Some((Frame { payload: charge.attach(frame.payload), ..frame }, (frames, share)))
        });
        Self { incoming: incoming.fuse().boxed(), outgoing: self.outgoing }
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
    use crate::{Budget, FrameType, MAX_PAYLOAD};

    #[actix_rt::test]
    async fn a_metered_link_reads_on_only_when_earlier_payloads_are_dropped() {
        let (mut peer, link) = Link::pair();
        let mut link = link.metered(Budget::default().share("frames"));
        let large = bytes::Bytes::from(vec![0; MAX_PAYLOAD]);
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
