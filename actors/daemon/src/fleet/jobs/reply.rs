//! The part of a reply that is kept: its start and its end.

use std::collections::VecDeque;

use purser_wire::payload::Failure;
use purser_wire::payload::agent::Chunk;

use crate::base::job::RawChunk;

/// How many bytes of chunks are kept of a reply's start, and again of its end.
const KEPT: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Reply {
    start: Vec<RawChunk>,
    end: VecDeque<RawChunk>,
    /// The sizes of all chunks so far, of those in `end`, and of those that were left out.
    total: usize,
    in_end: usize,
    left_out: usize,
}

impl Reply {
    pub(super) fn push(&mut self, chunk: RawChunk) {
        let size = chunk.get().len();
        self.total += size;
        if self.total <= KEPT {
            return self.start.push(chunk);
        }
        self.in_end += size;
        self.end.push_back(chunk);
        while let Some(oldest) = self.end.pop_front_if(|_| self.in_end > KEPT) {
            self.in_end -= oldest.get().len();
            self.left_out += oldest.get().len();
        }
    }

    /// A notification stands in place of the chunks that were left out.
    pub(super) fn chunks(&self) -> Vec<RawChunk> {
        let gap = (self.left_out > 0).then(|| {
            let size = bytesize::ByteSize(self.left_out as u64);
            note("cut", format_args!("{size} from the middle of this long reply were not kept"))
        });
        self.start.iter().cloned().chain(gap).chain(self.end.iter().cloned()).collect()
    }
}

/// A notification of the daemon's own.
pub(crate) fn note(kind: &str, text: impl std::fmt::Display) -> RawChunk {
    let chunk = Chunk::Notification { is_fatal: false, message: Failure::new(kind, text) };
    serde_json::value::to_raw_value(&chunk).expect("a chunk is JSON").into()
}

/// The agent's text. A notification, which may say that a part is missing, gets a line in brackets.
pub(crate) fn text(chunks: &[RawChunk]) -> String {
    let piece = |chunk: &RawChunk| match serde_json::from_str(chunk.get()).ok()? {
        Chunk::AssistantTextContent { text } => Some(text),
        Chunk::Notification { message, .. } => Some(format!("\n[{message}]\n")),
        Chunk::UserTextContent { .. } | Chunk::Other => None,
    };
    chunks.iter().filter_map(piece).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_reply_keeps_its_start_and_its_end_and_says_what_is_missing() {
        let mut reply = Reply::default();
        let middle = std::iter::repeat_n("x".repeat(KEPT / 4), 12);
        for text in ["first".to_owned()].into_iter().chain(middle).chain(["last".to_owned()]) {
            let chunk = Chunk::AssistantTextContent { text };
            reply.push(serde_json::value::to_raw_value(&chunk).unwrap().into());
        }
        let text = text(&reply.chunks());
        assert!(text.len() <= 2 * KEPT);
        assert_eq!(
            text.replace("xx", ""),
            "first\n[3.0 MiB from the middle of this long reply were not kept]\nlast"
        );
    }
}
