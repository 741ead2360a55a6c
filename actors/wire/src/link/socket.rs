//! Frames on a byte stream, each behind its length as a big-endian `u32`.

use std::future::ready;
use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use tokio::io::{AsyncRead, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio_util::codec::{Encoder, FramedWrite};

use super::Link;
use crate::frame::HEADER_LEN;
use crate::{Frame, MAX_PAYLOAD};

/// A buffer that grew past this is let go, so that an idle link stays small.
const LARGE: usize = 1 << 20;

impl Link {
    /// The link between a provider and a proxy, on the socket that the proxy inherits.
    pub fn socket(socket: UnixStream) -> Self {
        let (reader, writer) = socket.into_split();
        let messages = stream::unfold(BufReader::new(reader), |mut reader| async {
            Some((read_message(&mut reader).await?, reader))
        });
        Self {
            incoming: messages.fuse().filter_map(|message| ready(Frame::decode(message))).boxed(),
            outgoing: Box::pin(FramedWrite::new(writer, LengthFirst { has_grown: false })),
        }
    }
}

/// Each message gets memory of its own. A slice of a shared buffer would keep all of that alive,
/// while a meter counted only the slice.
async fn read_message(reader: &mut (impl AsyncRead + Unpin)) -> Option<Bytes> {
    let length = reader.read_u32().await.ok()? as usize;
    let mut message = (length <= HEADER_LEN + MAX_PAYLOAD).then(|| vec![0; length])?;
    reader.read_exact(&mut message).await.ok()?;
    Some(message.into())
}

struct LengthFirst {
    has_grown: bool,
}

impl Encoder<Frame> for LengthFirst {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame, buffer: &mut BytesMut) -> io::Result<()> {
        if buffer.is_empty() && std::mem::take(&mut self.has_grown) {
            *buffer = BytesMut::new();
        }
        self.has_grown |= frame.encoded_len() > LARGE;
        buffer.reserve(size_of::<u32>() + frame.encoded_len());
        buffer.put_u32(frame.encoded_len().try_into().map_err(io::Error::other)?);
        frame.encode_into(buffer);
        Ok(())
    }
}
