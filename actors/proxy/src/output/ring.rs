//! The program's last lines.

use std::collections::VecDeque;

use purser_wire::payload::output::MAX_LINE;

const MAX_LINES: usize = 2000;
const MAX_BYTES: usize = 256 << 10;

/// A line of bounded length, without its newline.
#[derive(Default)]
pub(super) struct Line {
    pub(super) bytes: Vec<u8>,
    pub(super) cut: bool,
}

impl Line {
    fn extend(&mut self, bytes: &[u8]) {
        let room = MAX_LINE - self.bytes.len();
        self.bytes.extend(&bytes[..bytes.len().min(room)]);
        self.cut |= bytes.len() > room;
    }
}

/// Lines are numbered from the start of the output. When it is full, the oldest are dropped.
#[derive(Default)]
pub(super) struct Ring {
    lines: VecDeque<Line>,
    bytes: usize,
    first: u64,
}

impl Ring {
    /// Adds bytes of a stream. `unfinished` keeps its last line until the newline comes.
    pub(super) fn write(&mut self, unfinished: &mut Line, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            unfinished.extend(piece.strip_suffix(b"\n").unwrap_or(piece));
            if piece.ends_with(b"\n") {
                self.push(std::mem::take(unfinished));
            }
        }
    }

    /// Adds the unfinished line of a stream that has ended.
    pub(super) fn close(&mut self, unfinished: Line) {
        if !unfinished.bytes.is_empty() {
            self.push(unfinished);
        }
    }

    fn push(&mut self, mut line: Line) {
        line.bytes.pop_if(|byte| *byte == b'\r');
        self.bytes += line.bytes.len();
        self.lines.push_back(line);
        while self.lines.len() > MAX_LINES || self.bytes > MAX_BYTES {
            self.bytes -= self.lines.pop_front().map_or(0, |line| line.bytes.len());
            self.first += 1;
        }
    }

    /// The number of the next line.
    pub(super) fn end(&self) -> u64 {
        self.first + self.lines.len() as u64
    }

    /// How many lines from line `number` on have been dropped, and the lines that remain.
    pub(super) fn since(&self, number: u64) -> (u64, impl Iterator<Item = &Line>) {
        let read = number.saturating_sub(self.first) as usize;
        (self.first.saturating_sub(number), self.lines.iter().skip(read))
    }

    pub(super) fn rewrite(&mut self, rewrite: impl Fn(&Line) -> String) {
        for line in &mut self.lines {
            *line = Line { bytes: rewrite(line).into(), cut: false };
        }
        self.bytes = self.lines.iter().map(|line| line.bytes.len()).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_joined_across_reads_and_a_long_one_is_cut() {
        let (mut ring, mut unfinished) = (Ring::default(), Line::default());
        for bytes in [b"a".as_slice(), b"b\r\n", &[b'x'; 3 * MAX_LINE], b"\nlast"] {
            ring.write(&mut unfinished, bytes);
        }
        ring.close(unfinished);
        let lines: Vec<_> = ring.since(0).1.map(|line| (line.bytes.len(), line.cut)).collect();
        assert_eq!(lines, [(2, false), (MAX_LINE, true), (4, false)]);
    }

    #[test]
    fn a_reader_that_fell_behind_learns_how_many_lines_it_lost() {
        let mut ring = Ring::default();
        ring.write(&mut Line::default(), &b"x\n".repeat(MAX_LINES + 10));
        let (lost, left) = ring.since(3);
        assert_eq!((lost, left.count()), (7, MAX_LINES));
    }
}
