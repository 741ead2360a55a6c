//! Reading the journal, whether or not it is being written.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use super::stream::{Stream, unless_missing};
use super::{Author, Record};

/// Reads the journal, and remembers its position. Its methods block.
#[derive(Debug)]
pub struct Reader {
    cursors: [Cursor; Author::ALL.len()],
}

impl Reader {
    /// Starts at the oldest line that is kept. The journal need not exist yet.
    pub fn new(state_dir: &Path) -> Self {
        let cursor = |author| Cursor {
            stream: Stream::new(state_dir, author),
            segment: 0,
            file: None,
            line: Vec::new(),
        };
        Self { cursors: Author::ALL.map(cursor) }
    }

    /// The `wanted` records among those written since the last call, oldest first.
    pub fn read(&mut self, wanted: impl FnMut(&Record) -> bool) -> io::Result<Vec<Record>> {
        self.read_last(usize::MAX, wanted)
    }

    /// Like [`read`](Self::read), but returns only the last `count` records. It holds at most about
    /// twice that many in memory, however long the journal is.
    pub fn read_last(
        &mut self,
        count: usize,
        mut wanted: impl FnMut(&Record) -> bool,
    ) -> io::Result<Vec<Record>> {
        let trim = |records: &mut Vec<Record>| {
            records.sort_by_key(|record| record.time);
            records.drain(..records.len().saturating_sub(count));
        };
        let mut records = Vec::new();
        for cursor in &mut self.cursors {
            cursor.advance(&mut |record| {
                records.extend(Some(record).filter(&mut wanted));
                if records.len() / 2 > count {
                    trim(&mut records);
                }
            })?;
        }
        trim(&mut records);
        Ok(records)
    }
}

#[derive(Debug)]
struct Cursor {
    stream: Stream,
    segment: u64,
    file: Option<BufReader<File>>,
    /// The start of a line whose end has not been written yet.
    line: Vec<u8>,
}

impl Cursor {
    fn advance(&mut self, found: &mut impl FnMut(Record)) -> io::Result<()> {
        // List the segments before reading, because a segment is complete only once a later one
        // exists.
        let mut later = self.stream.segments()?;
        later.retain(|segment| *segment > self.segment);
        // Open them all now, so that a segment that is evicted during the read can still be read.
        let files = later.iter().map(|&it| unless_missing(File::open(self.stream.path(it))));
        let files = files.collect::<io::Result<Vec<_>>>()?;
        self.drain(found)?;
        for (segment, file) in later.into_iter().zip(files) {
            self.file = file.map(BufReader::new);
            self.segment = segment;
            self.line.clear();
            self.drain(found)?;
        }
        Ok(())
    }

    fn drain(&mut self, found: &mut impl FnMut(Record)) -> io::Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        while file.read_until(b'\n', &mut self.line)? > 0 && self.line.ends_with(b"\n") {
            // A line that does not parse is one that a crash cut short.
            if let Ok(record) = serde_json::from_slice(&self.line) {
                found(record);
            }
            self.line.clear();
        }
        Ok(())
    }
}
