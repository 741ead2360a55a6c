//! Frames on a byte stream, each behind its length as a big-endian `u32`.

use std::future::ready;
use std::io;

use bytes::{BufMut, BytesMut};
use futures_util::StreamExt;
use tokio::net::UnixStream;
use tokio_util::codec::{Encoder, FramedWrite, LengthDelimitedCodec};

use super::Link;
use crate::frame::HEADER_LEN;
use crate::{Frame, MAX_PAYLOAD};

impl Link {
    /// The link between a provider and a proxy, on the socket that the proxy inherits.
    pub fn socket(socket: UnixStream) -> Self {
        let (reader, writer) = socket.into_split();
        let incoming = LengthDelimitedCodec::builder()
            .max_frame_length(HEADER_LEN + MAX_PAYLOAD)
            .new_read(reader)
            .scan((), |(), message| ready(message.ok()))
            .filter_map(|message| ready(Frame::decode(message.freeze())));
        Self {
            incoming: incoming.boxed(),
            outgoing: Box::pin(FramedWrite::new(writer, LengthFirst)),
        }
    }
}

struct LengthFirst;

impl Encoder<Frame> for LengthFirst {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame, buffer: &mut BytesMut) -> io::Result<()> {
        buffer.reserve(size_of::<u32>() + frame.encoded_len());
        buffer.put_u32(frame.encoded_len().try_into().map_err(io::Error::other)?);
        frame.encode_into(buffer);
        Ok(())
    }
}
