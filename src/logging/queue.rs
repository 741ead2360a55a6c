//! A bounded queue of lines, and the thread that writes them.
//!
//! The thread that logs a record also formats it. If the writer thread did that, it would occupy a
//! core for a millisecond at a time, and would free each of the record's strings into the heap of
//! the busy thread that logged it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{io, thread};

use purser_daemon::journal::{Author, Level, Line, Record};

/// Roughly the most memory that waiting lines take. Containers' output and call records may fill
/// only half.
const CAPACITY: usize = 8 << 20;
/// The pause after each write. Lines that arrive during it are written together, with no wake-up.
const BATCH_PAUSE: Duration = Duration::from_millis(25);
/// How long an exit waits for a writer that is stuck.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

/// Adding a record takes no lock, since every call on every thread adds one.
#[derive(Clone)]
pub(super) struct Queue {
    items: Sender<Item>,
    shared: Arc<Shared>,
}

enum Item {
    Line(Line),
    /// Dropped once the lines before it are written.
    Flush(Sender<()>),
}

struct Shared {
    format: Box<dyn Fn(&Record) -> String + Send + Sync>,
    bytes: AtomicUsize,
    dropped: AtomicUsize,
}

impl Queue {
    pub(super) fn spawn(
        name: &str,
        format: impl Fn(&Record) -> String + Send + Sync + 'static,
        write: impl FnMut(&[Line]) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let (items, queued) = mpsc::channel();
        let shared = Shared { format: Box::new(format), bytes: 0.into(), dropped: 0.into() };
        let queue = Self { items, shared: shared.into() };
        let shared = queue.shared.clone();
        thread::Builder::new().name(name.into()).spawn(move || shared.serve(&queued, write))?;
        Ok(queue)
    }

    /// Never waits for the writer: a line that does not fit is counted and dropped.
    pub(super) fn push(&self, record: &Record) {
        let limit = if record.author == Author::Actor { CAPACITY } else { CAPACITY / 2 };
        let line = self.shared.line(record);
        let add = |bytes| Some(bytes + weight(&line)).filter(|&bytes| bytes <= limit);
        match self.shared.bytes.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => drop(self.items.send(Item::Line(line))),
            Err(_) => drop(self.shared.dropped.fetch_add(1, Relaxed)),
        }
    }

    /// Waits until everything has been written.
    pub(super) fn flush(&self) {
        let (done, written) = mpsc::channel();
        self.items.send(Item::Flush(done)).ok();
        written.recv_timeout(FLUSH_LIMIT).ok();
    }
}

impl Shared {
    fn line(&self, record: &Record) -> Line {
        Line { author: record.author, text: (self.format)(record) }
    }

    fn serve(&self, queued: &Receiver<Item>, mut write: impl FnMut(&[Line]) -> io::Result<()>) {
        let mut lost = 0;
        while let Ok(first) = queued.recv() {
            let (mut lines, mut flushes) = (Vec::new(), Vec::new());
            for item in [first].into_iter().chain(queued.try_iter()) {
                match item {
                    Item::Line(line) => lines.push(line),
                    Item::Flush(done) => flushes.push(done),
                }
            }
            self.bytes.fetch_sub(lines.iter().map(weight).sum(), Relaxed);
            let count = lines.len();
            lost += self.dropped.swap(0, Relaxed);
            if lost > 0 {
                let message = "dropped lines that came too fast or could not be written";
                let mut notice = Record::new(Level::Warn, "log", message);
                notice.fields.insert("lines".into(), lost.into());
                lines.push(self.line(&notice));
            }
            lost = if write(&lines).is_ok() { 0 } else { lost + count };
            drop((lines, flushes));
            thread::sleep(BATCH_PAUSE);
        }
    }
}

fn weight(line: &Line) -> usize {
    size_of::<Item>() + line.text.capacity()
}
