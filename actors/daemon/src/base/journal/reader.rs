//! Reading the journal, whether or not it is being written.

use std::fs::File;
use std::io::{self, Read};
use std::mem;
use std::path::Path;

use memchr::{memmem, memrchr, memrchr_iter};

use super::stream::{Stream, unless_missing};
use super::{Author, Record};

/// Reads the journal, and remembers its position. Its methods block.
#[derive(Debug)]
pub struct Reader {
    cursors: [Cursor; Author::ALL.len()],
    name: Option<String>,
}

impl Reader {
    /// Starts at the oldest line that is kept. The journal need not exist yet.
    pub fn new(state_dir: &Path) -> Self {
        let cursor =
            |author| Cursor { stream: Stream::new(state_dir, author), segment: 0, open: None };
        Self { cursors: Author::ALL.map(cursor), name: None }
    }

    /// With a name, the reader returns only the records whose [`Record::names`] include it.
    pub fn about(self, name: Option<String>) -> Self {
        Self { name, ..self }
    }

    /// The `wanted` records among those written since the last call, oldest first.
    pub fn read(&mut self, mut wanted: impl FnMut(&Record) -> bool) -> io::Result<Vec<Record>> {
        self.read_last(usize::MAX, |record| Some(record).filter(&mut wanted))
    }

    /// Like [`read`](Self::read), but maps the records with `pick`, and returns the last `count` for
    /// which it returned `Some`. Older lines are not parsed.
    pub fn read_last<T>(
        &mut self,
        count: usize,
        mut pick: impl FnMut(Record) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let name = self.name.as_deref();
        // Searching a line is far quicker than parsing it.
        let as_json = serde_json::to_string(name.unwrap_or_default())?;
        let mention = memmem::Finder::new(&as_json[1..as_json.len() - 1]);
        let mut pick = |line: &[u8]| {
            mention.find(line)?;
            // A line that does not parse is one that a crash cut short.
            let record = serde_json::from_slice::<Record>(line).ok()?;
            let is_about = name.is_none_or(|name| record.names().any(|it| it == name));
            is_about.then_some(record.time).and_then(|time| Some((time, pick(record)?)))
        };
        let mut picked = Vec::new();
        for cursor in &mut self.cursors {
            picked.extend(cursor.advance(count, &mut pick)?.into_iter().rev());
        }
        picked.sort_by_key(|(time, _)| *time);
        let older = picked.len().saturating_sub(count);
        Ok(picked.into_iter().skip(older).map(|(_, item)| item).collect())
    }
}

#[derive(Debug)]
struct Cursor {
    stream: Stream,
    /// The number of the newest segment that has been seen.
    segment: u64,
    open: Option<Segment>,
}

impl Cursor {
    /// Moves to the stream's end. Returns the last `count` results of `pick` on the new lines, newest
    /// first.
    fn advance<T>(
        &mut self,
        count: usize,
        mut pick: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        // List the segments before reading, because a segment is complete only once a later one
        // exists.
        let mut later = self.stream.segments()?;
        later.retain(|segment| *segment > self.segment);
        // Open them all now, so that a segment that is evicted during the read can still be read.
        let mut unread = Vec::from_iter(self.open.take());
        for segment in later {
            let file = unless_missing(File::open(self.stream.path(segment)))?;
            unread.extend(file.map(|file| Segment { file, unfinished: Vec::new() }));
            self.segment = segment;
        }
        let mut picked = Vec::new();
        for segment in unread.iter_mut().rev() {
            let lines = segment.new_lines()?;
            let wanted = count - picked.len();
            picked.extend(last_first(&lines).filter_map(&mut pick).take(wanted));
            if picked.len() == count {
                break;
            }
        }
        self.open = unread.pop();
        Ok(picked)
    }
}

#[derive(Debug)]
struct Segment {
    file: File,
    /// The start of a line whose end has not been written yet.
    unfinished: Vec<u8>,
}

impl Segment {
    fn new_lines(&mut self) -> io::Result<Vec<u8>> {
        let mut lines = mem::take(&mut self.unfinished);
        self.file.read_to_end(&mut lines)?;
        self.unfinished = lines.split_off(memrchr(b'\n', &lines).map_or(0, |at| at + 1));
        Ok(lines)
    }
}

fn last_first(lines: &[u8]) -> impl Iterator<Item = &[u8]> {
    let starts = memrchr_iter(b'\n', lines).map(|at| at + 1).chain([0]);
    starts.scan(lines.len(), |end, start| Some(&lines[start..mem::replace(end, start)])).skip(1)
}
