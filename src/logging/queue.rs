//! A bounded queue of records, and the thread that writes them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{io, thread};

use purser_daemon::journal::{Author, Level, Record};

/// Roughly the most memory that waiting records take. Output and calls may fill only half.
const CAPACITY: usize = 8 << 20;
/// The pause after each write. Lines that arrive during it are written together, with no wake-up.
const BATCH_PAUSE: Duration = Duration::from_millis(25);
/// How long an exit waits for a writer that is stuck.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

/// Adding a record takes no lock, since every call on every thread adds one.
#[derive(Clone)]
pub(super) struct Queue {
    items: Sender<Item>,
    counts: Arc<Counts>,
}

enum Item {
    /// With its weight.
    Record(Arc<Record>, usize),
    /// Dropped once the records before it are written.
    Flush(Sender<()>),
}

#[derive(Default)]
struct Counts {
    bytes: AtomicUsize,
    dropped: AtomicUsize,
}

impl Queue {
    pub(super) fn spawn(
        name: &str,
        write: impl FnMut(&[Arc<Record>]) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let ((items, queued), counts) = (mpsc::channel(), Arc::<Counts>::default());
        let queue = Self { items, counts: counts.clone() };
        thread::Builder::new().name(name.into()).spawn(move || serve(&queued, &counts, write))?;
        Ok(queue)
    }

    /// Never waits for the writer: a record that does not fit is counted and dropped.
    pub(super) fn push(&self, record: Arc<Record>) {
        let limit = if record.author == Author::Actor { CAPACITY } else { CAPACITY / 2 };
        let weight = weight(&record);
        let add = |bytes| Some(bytes + weight).filter(|&bytes| bytes <= limit);
        match self.counts.bytes.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => drop(self.items.send(Item::Record(record, weight))),
            Err(_) => drop(self.counts.dropped.fetch_add(1, Relaxed)),
        }
    }

    /// Waits until everything has been written.
    pub(super) fn flush(&self) {
        let (done, written) = mpsc::channel();
        self.items.send(Item::Flush(done)).ok();
        written.recv_timeout(FLUSH_LIMIT).ok();
    }
}

fn serve(
    queued: &Receiver<Item>,
    counts: &Counts,
    mut write: impl FnMut(&[Arc<Record>]) -> io::Result<()>,
) {
    let mut lost = 0;
    while let Ok(first) = queued.recv() {
        let (mut records, mut bytes, mut flushes) = (Vec::new(), 0, Vec::new());
        for item in [first].into_iter().chain(queued.try_iter()) {
            match item {
                Item::Record(record, weight) => {
                    records.push(record);
                    bytes += weight;
                }
                Item::Flush(done) => flushes.push(done),
            }
        }
        counts.bytes.fetch_sub(bytes, Relaxed);
        let count = records.len();
        lost += counts.dropped.swap(0, Relaxed);
        if lost > 0 {
            let message = "dropped lines that came too fast or could not be written";
            let mut notice = Record::new(Level::Warn, "log", message);
            notice.fields.insert("lines".into(), lost.into());
            records.push(notice.into());
        }
        lost = if write(&records).is_ok() { 0 } else { lost + count };
        drop((records, flushes));
        thread::sleep(BATCH_PAUSE);
    }
}

fn weight(record: &Record) -> usize {
    const OVERHEAD: usize = 512;
    let fields = record.fields.values().filter_map(|value| value.as_str());
    OVERHEAD + fields.chain([record.message.as_str()]).map(str::len).sum::<usize>()
}
