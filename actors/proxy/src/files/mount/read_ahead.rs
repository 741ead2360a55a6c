//! Keeps several large reads under way for a file that is read from start to end. The kernel's own
//! read-ahead is two of 128 KiB, which leaves the link idle for most of each round trip.

use std::collections::BTreeMap;

use bytes::Bytes;
use purser_wire::Replies;
use purser_wire::payload::fuse::op::{Handle, Op};

use super::cache::Stamp;
use super::remote::{self, Peer};

const CHUNK: u64 = 512 << 10;
const CHUNKS_AHEAD: u64 = 4;

enum Chunk {
    Asked(Replies),
    Here(Bytes),
}

#[derive(Default)]
pub(super) struct ReadAhead {
    /// Where the last read ended, and how many bytes were read in sequence before it.
    end: u64,
    streak: u64,
    since: Option<Stamp>,
    chunks: BTreeMap<u64, Chunk>,
}

impl ReadAhead {
    /// The pieces that make up the range, if all of it is in chunks.
    pub(super) fn read(
        &mut self,
        peer: &Peer,
        handle: Handle,
        offset: u64,
        length: u64,
    ) -> Option<Vec<Bytes>> {
        // Reads that the kernel sends together may come out of order.
        let follows = offset.abs_diff(self.end) <= CHUNK / 2 && offset != 0;
        (self.end, self.streak) = (offset + length, if follows { self.streak + length } else { 0 });
        let now = Stamp::now();
        if !follows || !self.since.is_some_and(|since| since.is_fresh(now)) {
            (self.since, self.streak) = (Some(now), 0);
            self.chunks.clear();
        }
        if self.streak < CHUNK {
            return None;
        }

        let first = offset / CHUNK;
        self.chunks = self.chunks.split_off(&first.saturating_sub(1));
        for index in first..=first + CHUNKS_AHEAD {
            if let std::collections::btree_map::Entry::Vacant(place) = self.chunks.entry(index) {
                let op = Op::Read { handle, offset: index * CHUNK, length: CHUNK as u32 };
                place.insert(Chunk::Asked(peer.start(&op)));
            }
        }
        let piece = |index| {
            let data = match self.chunks.remove(&index)? {
                Chunk::Asked(replies) => peer.finish(replies).and_then(remote::data).ok()?,
                Chunk::Here(data) => data,
            };
            self.chunks.insert(index, Chunk::Here(data.clone()));
            let start = index * CHUNK;
            let (from, to) = (offset.saturating_sub(start), (offset + length - start).min(CHUNK));
            // A read at the file's end is never cached, since the file may have grown.
            (to <= data.len() as u64).then(|| data.slice(from as usize..to as usize))
        };
        (first..(offset + length).div_ceil(CHUNK)).map(piece).collect()
    }
}
