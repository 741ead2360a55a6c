//! Appending to the journal, and keeping it within its bound.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::mem;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::stream::{Stream, unless_missing};
use super::{Author, Line, share};

const SEGMENT_BYTES: u64 = 4 << 20;
pub(super) const SEGMENTS_KEPT: usize = 4;

/// Writes the journal. It blocks, so it belongs on a thread of its own.
#[derive(Debug)]
pub struct Writer {
    actors: Appender,
    calls: Appender,
    output: Appender,
}

impl Writer {
    /// Opens the journal in `state_dir` for appending, and creates its folders if necessary.
    pub fn open(state_dir: &Path) -> io::Result<Self> {
        Self::with_segments_of(SEGMENT_BYTES, state_dir)
    }

    pub(super) fn with_segments_of(bytes: u64, state_dir: &Path) -> io::Result<Self> {
        let open = |author| Appender::open(Stream::new(state_dir, author), bytes);
        Ok(Self {
            actors: open(Author::Actor)?,
            calls: open(Author::Call)?,
            output: open(Author::Output)?,
        })
    }

    /// Appends lines of [JSON](super::Record::to_json), with one write for each segment that they reach.
    pub fn write(&mut self, lines: &[Line]) -> io::Result<()> {
        let from = |author| lines.iter().filter(move |it| it.author == author).map(|it| &*it.text);
        let actors = self.actors.append(from(Author::Actor));
        let calls = self.calls.append(from(Author::Call));
        actors.and(calls).and(self.output.append(from(Author::Output)))
    }
}

#[derive(Debug)]
struct Appender {
    stream: Stream,
    segment_bytes: u64,
    segment: u64,
    file: File,
}

impl Appender {
    fn open(stream: Stream, segment_bytes: u64) -> io::Result<Self> {
        let segment = stream.segments()?.last().copied().unwrap_or(1);
        Ok(Self { file: open_segment(&stream, segment)?, stream, segment_bytes, segment })
    }

    fn append<'a>(&mut self, records: impl Iterator<Item = &'a str>) -> io::Result<()> {
        let mut records = records.peekable();
        if records.peek().is_none() {
            return Ok(());
        }
        let metadata = self.file.metadata()?;
        let mut size = metadata.len();
        let mut lines = Vec::new();
        if metadata.nlink() == 0 {
            // Someone cleared out the logs.
            self.rotate()?;
            size = 0;
        } else if !self.ends_a_line(size)? {
            // A crash or a full disk cut the last line short. End it, so that the next line parses.
            lines.push(b'\n');
        }
        for record in records {
            if size + lines.len() as u64 >= self.segment_bytes {
                self.file.write_all(&mem::take(&mut lines))?;
                self.rotate()?;
                size = 0;
            }
            lines.extend_from_slice(record.as_bytes());
            lines.push(b'\n');
        }
        self.file.write_all(&lines)
    }

    fn ends_a_line(&self, size: u64) -> io::Result<bool> {
        let mut last = [b'\n'];
        self.file.read_at(&mut last, size.saturating_sub(1))?;
        Ok(last == [b'\n'])
    }

    fn rotate(&mut self) -> io::Result<()> {
        self.file = open_segment(&self.stream, self.segment + 1)?;
        self.segment += 1;
        let segments = self.stream.segments()?;
        match segments[..segments.len().saturating_sub(SEGMENTS_KEPT - 1)] {
            [first, ref evicted @ ..] if !evicted.is_empty() => self.evict(evicted, first),
            _ => Ok(()),
        }
    }

    /// Deletes the segments before adding their lines to the first, so that no reader sees a line
    /// twice.
    fn evict(&self, segments: &[u64], first: u64) -> io::Result<()> {
        let read = |path: &Path| unless_missing(fs::read(path)).map(Option::unwrap_or_default);
        let first = self.stream.path(first);
        let mut lines = read(&first)?;
        for path in segments.iter().map(|&segment| self.stream.path(segment)) {
            lines.extend(read(&path)?);
            unless_missing(fs::remove_file(path))?;
        }
        let thinned = first.with_extension("new");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&thinned)?;
        file.write_all(&share::thin(&lines, self.segment_bytes as usize))?;
        fs::rename(thinned, first)
    }
}

fn open_segment(stream: &Stream, segment: u64) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(&stream.folder)?;
    File::options().read(true).append(true).create(true).mode(0o600).open(stream.path(segment))
}
