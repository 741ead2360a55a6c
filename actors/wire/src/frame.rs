//! A frame: a nine-byte header and a payload.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};

use crate::holding;
use crate::payload::tagged;

/// The largest MCP message, agent message or secret feed that is carried.
pub const MAX_MESSAGE: usize = 64 << 20;

/// The largest payload of a frame: a message, and room for the tags and envelopes around it.
pub const MAX_PAYLOAD: usize = MAX_MESSAGE + (64 << 10);

pub(crate) const HEADER_LEN: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum FrameType {
    /// The credential of the side that connected. It is the first frame, and is sent once.
    Authorization = 0,
    /// The client opens a scope.
    Request = 1,
    /// One item of a scope's main stream.
    Response = 2,
    /// The server ends a scope.
    ResponseFinish = 3,
    /// Either side opens a channel.
    ChannelRequest = 4,
    /// One item of a channel's answer.
    ChannelResponse = 5,
    /// The responder ends a channel.
    ChannelResponseFinish = 6,
}

impl FrameType {
    const ALL: [Self; 7] = [
        Self::Authorization,
        Self::Request,
        Self::Response,
        Self::ResponseFinish,
        Self::ChannelRequest,
        Self::ChannelResponse,
        Self::ChannelResponseFinish,
    ];
}

#[derive(Clone, PartialEq, Eq)]
pub struct Frame {
    pub frame_type: FrameType,
    /// The client's number for the scope.
    pub scope: u32,
    /// The opener's number for the channel; 0 where there is none.
    pub channel: u32,
    /// Everything after the header.
    pub payload: Bytes,
    /// The payload's first byte, if it is not yet in `payload`. A large body then need not be copied
    /// to put a tag in front of it. No frame that is received has one.
    pub(crate) tag: Option<u8>,
}

impl Frame {
    pub fn new(frame_type: FrameType, scope: u32, channel: u32, payload: impl Into<Bytes>) -> Self {
        Self { frame_type, scope, channel, payload: payload.into(), tag: None }
    }

    /// Returns `None` if the message is shorter than a header or has an unknown type. The caller
    /// should ignore such a message.
    pub fn decode(mut message: Bytes) -> Option<Self> {
        let frame_type = *FrameType::ALL.get(usize::from(message.try_get_u8().ok()?))?;
        let scope = message.try_get_u32().ok()?;
        let channel = message.try_get_u32().ok()?;
        Some(Self::new(frame_type, scope, channel, message))
    }

    pub fn encode(&self) -> Bytes {
        let mut message = Vec::with_capacity(self.encoded_len());
        self.encode_into(&mut message);
        message.into()
    }

    pub(crate) fn encode_into(&self, message: &mut impl BufMut) {
        message.put_u8(self.frame_type as u8);
        message.put_u32(self.scope);
        message.put_u32(self.channel);
        message.put_slice(self.tag.as_slice());
        message.put_slice(&self.payload);
    }

    pub(crate) fn encoded_len(&self) -> usize {
        HEADER_LEN + self.tag.as_slice().len() + self.payload.len()
    }

    /// The frame as its receiver gets it.
    pub(crate) fn joined(self) -> Self {
        let Some(tag) = self.tag else { return self };
        Self { payload: holding(tagged(tag, &self.payload), self.payload), tag: None, ..self }
    }

    /// Roughly the memory that the frame occupies in a queue, so that empty frames count too.
    pub(crate) fn weight(&self) -> usize {
        self.payload.len() + 256
    }
}

// Payloads carry secrets, so only their length is shown.
impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { frame_type, scope, channel, payload, .. } = self;
        write!(f, "{frame_type:?}(scope {scope}, channel {channel}, {} bytes)", payload.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_header_is_type_then_scope_then_channel_big_endian() {
        let info = Frame::new(FrameType::Request, 7, 0, vec![20]);
        assert_eq!(info.encode()[..], [1, 0, 0, 0, 7, 0, 0, 0, 0, 0x14]);
    }

    #[test]
    fn debug_output_leaves_the_payload_out() {
        let feed = Frame::new(FrameType::ChannelRequest, 1, 2, "hunter2");
        assert_eq!(format!("{feed:?}"), "ChannelRequest(scope 1, channel 2, 7 bytes)");
    }

    proptest! {
        #[test]
        fn a_message_is_a_frame_exactly_when_it_has_a_header_of_a_known_type(first in 0u8..10, rest: Vec<u8>) {
            let message = Bytes::from([vec![first], rest].concat());
            let expected = (message.len() >= HEADER_LEN && first <= 6).then(|| message.clone());
            prop_assert_eq!(Frame::decode(message).map(|frame| frame.encode()), expected);
        }
    }
}
