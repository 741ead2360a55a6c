//! The lines on their way into a program's standard input, and the requests that await an answer.
//! It knows where in the byte stream each request began, and so which ones were never read.

use std::collections::{HashMap, VecDeque};

use bytes::{Buf, Bytes};

use crate::jsonrpc::{self, Id};

/// Past this many unwritten bytes, replies to a program's own requests are dropped.
const MAX_REPLY_BACKLOG: usize = 1 << 20;

/// `W` is whatever waits for a request's answer.
pub(super) struct WriteQueue<W> {
    queue: VecDeque<Queued>,
    requests: HashMap<Id, Request<W>>,
    written: u64,
    reply_backlog: usize,
}

struct Queued {
    unwritten: Bytes,
    kind: Kind,
}

#[derive(PartialEq)]
enum Kind {
    Request(Id),
    Notification,
    Reply,
}

struct Request<W> {
    /// `None` once the caller has got an error, although the program may still answer.
    waiter: Option<W>,
    /// The offset of its first byte, once that is written.
    start: Option<u64>,
}

impl<W> WriteQueue<W> {
    pub(super) fn new() -> Self {
        Self { queue: VecDeque::new(), requests: HashMap::new(), written: 0, reply_backlog: 0 }
    }

    pub(super) fn request(&mut self, id: Id, line: Bytes, waiter: W) {
        self.requests.insert(id.clone(), Request { waiter: Some(waiter), start: None });
        self.queue.push_back(Queued { unwritten: line, kind: Kind::Request(id) });
    }

    pub(super) fn notify(&mut self, line: Bytes) {
        self.queue.push_back(Queued { unwritten: line, kind: Kind::Notification });
    }

    pub(super) fn reply(&mut self, line: Bytes) {
        if self.reply_backlog < MAX_REPLY_BACKLOG {
            self.reply_backlog += line.len();
            self.queue.push_back(Queued { unwritten: line, kind: Kind::Reply });
        }
    }

    /// Withdraws a request that is not yet written, or sends the program a cancellation for one
    /// that is.
    pub(super) fn cancel(&mut self, id: &Id) {
        match self.requests.remove(id).map(|request| request.start) {
            Some(Some(_)) => self.notify(jsonrpc::encode_cancellation(id)),
            Some(None) => {
                let withdrawn = Kind::Request(id.clone());
                self.queue.retain(|queued| queued.kind != withdrawn);
            }
            None => {}
        }
    }

    /// Takes the waiter for an answer. An answer to a request that is not yet written is ignored.
    pub(super) fn answered(&mut self, id: &Id) -> Option<W> {
        self.requests.get(id)?.start?;
        self.requests.remove(id)?.waiter
    }

    /// Takes the waiters of all written requests, for an answer whose id cannot be read.
    pub(super) fn take_sent(&mut self) -> impl Iterator<Item = W> {
        let sent = self.requests.values_mut().filter(|request| request.start.is_some());
        sent.filter_map(|request| request.waiter.take())
    }

    pub(super) fn unwritten(&self) -> impl Iterator<Item = &[u8]> {
        self.queue.iter().map(|queued| &queued.unwritten[..])
    }

    pub(super) fn wrote(&mut self, mut bytes: usize) {
        while bytes > 0
            && let Some(Queued { unwritten, kind }) = self.queue.front_mut()
        {
            let part = bytes.min(unwritten.len());
            match kind {
                Kind::Request(id) => {
                    if let Some(request) = self.requests.get_mut(id) {
                        request.start.get_or_insert(self.written);
                    }
                }
                Kind::Reply => self.reply_backlog -= part,
                Kind::Notification => {}
            }
            unwritten.advance(part);
            if unwritten.is_empty() {
                self.queue.pop_front();
            }
            self.written += part as u64;
            bytes -= part;
        }
    }

    /// Each waiter that is left, and whether the program read any of its request, given that the
    /// last `unread` bytes written will never be read.
    pub(super) fn close(self, unread: u64) -> impl Iterator<Item = (W, bool)> {
        let read = self.written.saturating_sub(unread);
        self.requests.into_values().filter_map(move |request| {
            Some((request.waiter?, request.start.is_some_and(|start| start < read)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_requests() -> WriteQueue<u64> {
        let mut queue = WriteQueue::new();
        for id in 1..=3 {
            queue.request(id.into(), format!("line{id}\n").into(), id);
        }
        queue
    }

    #[test]
    fn a_request_counts_as_read_from_its_first_byte_on() {
        for (unread, second) in [(6, false), (5, true)] {
            let mut queue = three_requests();
            queue.wrote(8);
            queue.wrote(4);
            let mut outcomes: Vec<_> = queue.close(unread).collect();
            outcomes.sort();
            assert_eq!(outcomes, [(1, true), (2, second), (3, false)]);
        }
    }

    #[test]
    fn a_cancel_withdraws_an_unwritten_request_and_follows_a_half_written_one() {
        let mut queue = three_requests();
        queue.wrote(2);
        queue.cancel(&1.into());
        queue.cancel(&2.into());
        let cancellation = jsonrpc::encode_cancellation(&1.into());
        assert!(queue.unwritten().eq([&b"ne1\n"[..], b"line3\n", &cancellation]));
    }

    #[test]
    fn an_answer_to_a_request_that_was_not_sent_reaches_nobody() {
        let mut queue = three_requests();
        queue.wrote(6);
        assert_eq!([2, 1, 1].map(|id| queue.answered(&id.into())), [None, Some(1), None]);
    }

    #[test]
    fn replies_to_a_program_that_does_not_read_are_bounded() {
        let mut queue = WriteQueue::<()>::new();
        let reply = Bytes::from(vec![b'x'; MAX_REPLY_BACKLOG / 2]);
        (0..5).for_each(|_| queue.reply(reply.clone()));
        assert_eq!(queue.unwritten().count(), 2);
        queue.wrote(MAX_REPLY_BACKLOG);
        queue.reply(reply);
        assert_eq!(queue.unwritten().count(), 1);
    }
}
