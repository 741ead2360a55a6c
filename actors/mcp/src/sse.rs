//! Reads `text/event-stream`.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Incoming;

/// An event passed the limit. The stream cannot be read any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an event is larger than the limit of {0} bytes")]
pub struct TooLarge(pub usize);

/// One event that has data.
pub struct Event {
    /// Empty if it has none.
    pub name: Bytes,
    /// Its `data` lines, joined.
    pub data: Bytes,
}

impl Event {
    /// Only such an event holds an MCP message.
    pub fn is_message(&self) -> bool {
        self.name.is_empty() || self.name == "message"
    }
}

/// What a client needs to resume a stream.
#[derive(Clone, Default)]
pub(crate) struct Position {
    /// The id of the last complete event that had one.
    pub(crate) id: Bytes,
    /// How long the server wants a client to wait first.
    pub(crate) retry: Option<Duration>,
}

/// Takes a stream in pieces that are cut anywhere.
#[derive(Default)]
pub struct Parser {
    limit: usize,
    unread: BytesMut,
    /// This much of `unread` is known to hold no line ending.
    scanned: usize,
    /// The last line ended with CR, so an LF that comes next belongs to it.
    after_cr: bool,
    data: Option<BytesMut>,
    name: Bytes,
    id: Option<Bytes>,
    position: Position,
}

impl Parser {
    /// A parser for events with at most `limit` bytes of data.
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Adds a piece. Call [`next_event`](Self::next_event) until it has none before adding more.
    pub fn push(&mut self, piece: &[u8]) {
        self.unread.extend_from_slice(piece);
    }

    /// The next complete event. Events with no data are skipped.
    pub fn next_event(&mut self) -> Result<Option<Event>, TooLarge> {
        while let Some(mut line) = self.next_line() {
            if line.starts_with("\u{feff}".as_bytes()) {
                line.advance(3);
            }
            if !line.is_empty() {
                self.read_field(line);
                self.check(0)?;
                continue;
            }
            if let Some(id) = self.id.take() {
                self.position.id = id;
            }
            let name = std::mem::take(&mut self.name);
            if let Some(data) = self.data.take().filter(|data| !data.is_empty()) {
                return Ok(Some(Event { name, data: data.freeze() }));
            }
        }
        self.check(self.unread.len().saturating_sub("data: ".len())).map(|()| None)
    }

    fn read_field(&mut self, mut line: BytesMut) {
        let field = line.split_to(memchr::memchr(b':', &line).unwrap_or(line.len()));
        line.advance(if line.starts_with(b": ") { 2 } else { line.len().min(1) });
        match (&field[..], &mut self.data) {
            (b"data", None) => self.data = Some(line),
            (b"data", Some(data)) => {
                data.extend_from_slice(b"\n");
                data.extend_from_slice(&line);
            }
            (b"event", _) => self.name = line.freeze(),
            // A copy, so that it does not keep a large event's buffer.
            (b"id", _) => self.id = Some(Bytes::copy_from_slice(&line)),
            (b"retry", _) => {
                let milliseconds = str::from_utf8(&line).ok().and_then(|it| it.parse().ok());
                self.position.retry =
                    milliseconds.map(Duration::from_millis).or(self.position.retry);
            }
            _ => {}
        }
    }

    fn check(&self, coming: usize) -> Result<(), TooLarge> {
        let size = self.data.as_ref().map_or(0, BytesMut::len) + coming;
        if size > self.limit { Err(TooLarge(self.limit)) } else { Ok(()) }
    }

    fn next_line(&mut self) -> Option<BytesMut> {
        if *self.unread.first()? == b'\n' && self.after_cr {
            self.unread.advance(1);
        }
        self.after_cr = false;
        let Some(end) = memchr::memchr2(b'\n', b'\r', &self.unread[self.scanned..]) else {
            self.scanned = self.unread.len();
            return None;
        };
        let line = self.unread.split_to(std::mem::take(&mut self.scanned) + end);
        self.after_cr = self.unread.get_u8() == b'\r';
        Some(line)
    }
}

/// Why a body gave no more events.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An event passed the limit.
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
    /// The connection broke.
    #[error(transparent)]
    Http(#[from] hyper::Error),
}

/// The events of an HTTP body.
pub struct Events {
    body: Incoming,
    parser: Parser,
}

impl Events {
    /// Reads events with at most `limit` bytes of data.
    pub fn new(body: Incoming, limit: usize) -> Self {
        Self { body, parser: Parser::new(limit) }
    }

    /// Reads a stream that continues an earlier one.
    pub(crate) fn after(mut self, position: Position) -> Self {
        self.parser.position = position;
        self
    }

    pub(crate) fn position(&self) -> &Position {
        &self.parser.position
    }

    /// The next event's data, or `None` at the body's end. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        self.find(|_| true).await
    }

    /// As [`next`](Self::next), for the events that hold MCP messages.
    pub(crate) async fn next_message(&mut self) -> Result<Option<Bytes>, Error> {
        self.find(Event::is_message).await
    }

    async fn find(&mut self, is_wanted: fn(&Event) -> bool) -> Result<Option<Bytes>, Error> {
        loop {
            while let Some(event) = self.parser.next_event()? {
                if is_wanted(&event) {
                    return Ok(Some(event.data));
                }
            }
            let Some(frame) = self.body.frame().await else { return Ok(None) };
            if let Some(piece) = frame?.data_ref() {
                self.parser.push(piece);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(stream: &str, piece: usize, limit: usize) -> Result<Vec<Bytes>, TooLarge> {
        let (mut parser, mut events) = (Parser::new(limit), Vec::new());
        for piece in stream.as_bytes().chunks(piece) {
            parser.push(piece);
            while let Some(event) = parser.next_event()? {
                events.push(event.data);
            }
        }
        Ok(events)
    }

    #[test]
    fn events_are_the_same_wherever_the_stream_is_cut() {
        let stream = "\u{feff}data: a\r\ndata:  b\r\n\r\n: comment\n\nid: 1\ndata:\n\n\
                      event: message\rdata:c\rdata\r\rdatabase: no\n\ndata: unfinished\n";
        for piece in 1..=stream.len() {
            assert_eq!(parse(stream, piece, 100).unwrap(), ["a\n b", "c\n"]);
        }
    }

    #[test]
    fn an_event_past_the_limit_is_refused_before_its_end() {
        for piece in [1, 100] {
            assert_eq!(parse("data: 1234\n\n", piece, 4).unwrap(), ["1234"]);
            for stream in ["data: 12345", "data: 12\ndata: 34\n", ": an endless comment"] {
                assert_eq!(parse(stream, piece, 4), Err(TooLarge(4)));
            }
        }
    }
}
