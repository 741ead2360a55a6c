//! The framing of MCP on stdio: one message a line.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use purser_wire::MAX_MESSAGE;
use tokio::io::AsyncRead;
use tokio_util::codec::{Decoder, FramedRead};

/// A buffer that grew past this is freed with its line, so that an idle reader stays small.
const LARGE: usize = 64 << 10;
/// The least free space in the buffer before a read. Earlier lines may have left only a few bytes.
const LEAST_READ: usize = 4 << 10;
/// How much is kept of a line that is too long.
const HEAD: usize = 1024;

#[derive(Debug, PartialEq)]
pub(crate) enum Line {
    /// Without its line ending, and not blank.
    Whole(Bytes),
    /// The start of a line that has just passed the limit. The rest is skipped as it comes.
    TooLong(Bytes),
}

pub(crate) fn lines<R: AsyncRead>(input: R) -> FramedRead<R, Splitter> {
    FramedRead::new(input, Splitter { limit: MAX_MESSAGE, scanned: 0, skipping: false })
}

pub(crate) struct Splitter {
    limit: usize,
    /// This much of the buffer is known to hold no newline.
    scanned: usize,
    skipping: bool,
}

impl Decoder for Splitter {
    type Item = Line;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Line>> {
        loop {
            let end = memchr::memchr(b'\n', &buffer[self.scanned..]).map(|end| self.scanned + end);
            let length = end.unwrap_or(buffer.len());
            if end.is_none() && length <= self.limit && !self.skipping {
                self.scanned = length;
                buffer.reserve(LEAST_READ);
                return Ok(None);
            }
            self.scanned = 0;
            let line = buffer.split_to(length).freeze();
            buffer.advance(end.map_or(0, |_| 1));
            if length > LARGE {
                *buffer = BytesMut::from(&buffer[..]);
            }
            if std::mem::replace(&mut self.skipping, end.is_none()) {
                if end.is_none() {
                    buffer.reserve(LARGE);
                    return Ok(None);
                }
            } else if length > self.limit {
                return Ok(Some(Line::TooLong(Bytes::copy_from_slice(&line[..HEAD.min(length)]))));
            } else if !line.trim_ascii().is_empty() {
                let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
                return Ok(Some(Line::Whole(line.slice_ref(text.trim_ascii_end()))));
            }
        }
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Line>> {
        buffer.extend_from_slice(b"\n");
        self.decode(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(input: &str, piece: usize) -> Vec<Line> {
        let mut splitter = Splitter { limit: 8, scanned: 0, skipping: false };
        let (mut buffer, mut lines) = (BytesMut::new(), Vec::new());
        for piece in input.as_bytes().chunks(piece) {
            buffer.extend_from_slice(piece);
            lines.extend(std::iter::from_fn(|| splitter.decode(&mut buffer).unwrap()));
            assert!(buffer.len() <= 8);
        }
        lines.extend(std::iter::from_fn(|| splitter.decode_eof(&mut buffer).unwrap()));
        lines
    }

    #[test]
    fn lines_are_the_same_wherever_the_input_is_cut() {
        let input = "\u{feff}a\r\n\n12345678\n123456789 and much more\nlast";
        for piece in 1..=input.len() {
            let whole = |text: &'static str| Line::Whole(text.into());
            let mut lines = split(input, piece);
            assert!(matches!(lines.remove(2), Line::TooLong(head) if head.starts_with(b"1234")));
            assert_eq!(lines, [whole("a"), whole("12345678"), whole("last")]);
        }
    }
}
