//! Charges the bytes that bypass a container's link to its memory budget, as the link does with frames.

use bytes::Bytes;
use purser_wire::{Share, Spin, Tap};

#[derive(Clone)]
pub(crate) struct Meter {
    pub(crate) share: Share,
    pub(crate) spin: Spin,
}

impl Tap for Meter {
    async fn admit(&self, piece: Bytes) -> Option<Bytes> {
        self.spin.note_event();
        Some(self.share.wait_for(piece.len()).await.attach(piece))
    }

    fn received(&self, _: Option<&Bytes>) {
        self.spin.note_event();
    }
}
