//! Cancel and credit: two extensions with which the opener of a channel controls its answers.
//!
//! A signal is sent as a channel request of its own, which gets a bare finish. A peer without the
//! extension answers the same way, and ignores the signal.

use bytes::{Buf, BufMut, Bytes};

const CANCEL: u8 = 128;
const CREDIT: u8 = 129;

/// A message from the opener of a channel to its responder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// The answer is no longer wanted. The responder still finishes the channel.
    Cancel,
    /// The opener has room for this many more bytes. Until the first credit there is no limit.
    Credit(u32),
}

impl Signal {
    pub(super) fn encode(self, channel: u32) -> Bytes {
        let mut request = Vec::with_capacity(9);
        request.put_u8(if self == Self::Cancel { CANCEL } else { CREDIT });
        request.put_u32(channel);
        if let Self::Credit(bytes) = self {
            request.put_u32(bytes);
        }
        request.into()
    }

    pub(super) fn decode(mut request: &[u8]) -> Option<(u32, Self)> {
        match request.try_get_u8().ok()? {
            CANCEL => Some((request.try_get_u32().ok()?, Self::Cancel)),
            CREDIT => {
                Some((request.try_get_u32().ok()?, Self::Credit(request.try_get_u32().ok()?)))
            }
            _ => None,
        }
    }
}
