//! The lines on their way into a program's standard input, and the requests that await an answer.
//! It knows where in the byte stream each request began, and so which ones were never read.

use std::collections::{HashMap, VecDeque};

use bytes::{Buf, Bytes};

use crate::jsonrpc::{self, Id};

/// A program that asks and asks, but does not read, goes without the replies past this many bytes.
const MAX_REPLY_BACKLOG: usize = 1 << 20;

/// `W` is whatever waits for a request's answer.
pub(super) struct Ledger<W> {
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
    /// `None` once the caller has been given up on, while the program may still be at work.
    waiter: Option<W>,
    /// The offset of its first byte, once that is written.
    start: Option<u64>,
}

impl<W> Ledger<W> {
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

    /// Withdraws a request that is not yet written, and tells the program of one that is.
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

    /// Who waits for this answer. A program cannot answer what it has not been sent.
    pub(super) fn answered(&mut self, id: &Id) -> Option<W> {
        self.requests.get(id)?.start?;
        self.requests.remove(id)?.waiter
    }

    /// Everyone whom an answer with no readable id may have been for.
    pub(super) fn give_up_on_sent(&mut self) -> impl Iterator<Item = W> {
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

    /// Everyone who still waits, and whether the program read any of their request, given that the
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

    fn three_requests() -> Ledger<u64> {
        let mut ledger = Ledger::new();
        for id in 1..=3 {
            ledger.request(id.into(), format!("line{id}\n").into(), id);
        }
        ledger
    }

    #[test]
    fn a_request_counts_as_read_from_its_first_byte_on() {
        for (unread, second) in [(6, false), (5, true)] {
            let mut ledger = three_requests();
            ledger.wrote(8);
            ledger.wrote(4);
            let mut fates: Vec<_> = ledger.close(unread).collect();
            fates.sort();
            assert_eq!(fates, [(1, true), (2, second), (3, false)]);
        }
    }

    #[test]
    fn a_cancel_withdraws_an_unwritten_request_and_follows_a_half_written_one() {
        let mut ledger = three_requests();
        ledger.wrote(2);
        ledger.cancel(&1.into());
        ledger.cancel(&2.into());
        let cancellation = jsonrpc::encode_cancellation(&1.into());
        assert!(ledger.unwritten().eq([&b"ne1\n"[..], b"line3\n", &cancellation]));
    }

    #[test]
    fn an_answer_to_a_request_that_was_not_sent_reaches_nobody() {
        let mut ledger = three_requests();
        ledger.wrote(6);
        assert_eq!([2, 1, 1].map(|id| ledger.answered(&id.into())), [None, Some(1), None]);
    }

    #[test]
    fn replies_to_a_program_that_does_not_read_are_bounded() {
        let mut ledger = Ledger::<()>::new();
        let reply = Bytes::from(vec![b'x'; MAX_REPLY_BACKLOG / 2]);
        (0..5).for_each(|_| ledger.reply(reply.clone()));
        assert_eq!(ledger.unwritten().count(), 2);
        ledger.wrote(MAX_REPLY_BACKLOG);
        ledger.reply(reply);
        assert_eq!(ledger.unwritten().count(), 1);
    }
}
