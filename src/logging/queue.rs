//! A bounded queue of records, and the thread that writes them.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, mem, thread};

use purser_daemon::journal::{Author, Level, Record};

/// Roughly the most memory that waiting records take. Output and calls may fill only half.
const CAPACITY: usize = 8 << 20;
/// The pause after each write. Lines that arrive during it are written together, with no wake-up.
const BATCH_PAUSE: Duration = Duration::from_millis(25);
/// How long an exit waits for a writer that is stuck.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(super) struct Queue(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    arrived: Condvar,
    written: Condvar,
}

#[derive(Default)]
struct State {
    records: Vec<Arc<Record>>,
    bytes: usize,
    dropped: usize,
    /// From the arrival of a record until the writer finds nothing more to write.
    is_busy: bool,
}

impl Queue {
    pub(super) fn spawn(
        name: &str,
        write: impl FnMut(&[Arc<Record>]) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let queue = Self::default();
        let writer = queue.clone();
        thread::Builder::new().name(name.into()).spawn(move || writer.serve(write))?;
        Ok(queue)
    }

    /// Never waits for the writer: a record that does not fit is counted and dropped.
    pub(super) fn push(&self, record: Arc<Record>) {
        let limit = if record.author == Author::Actor { CAPACITY } else { CAPACITY / 2 };
        let weight = weight(&record);
        let mut state = self.lock();
        if state.bytes + weight > limit {
            state.dropped += 1;
            return;
        }
        state.bytes += weight;
        state.records.push(record);
        if !mem::replace(&mut state.is_busy, true) {
            drop(state);
            self.0.arrived.notify_one();
        }
    }

    /// Waits until everything has been written.
    pub(super) fn flush(&self) {
        drop(self.0.written.wait_timeout_while(self.lock(), FLUSH_LIMIT, |state| state.is_busy));
    }

    fn serve(&self, mut write: impl FnMut(&[Arc<Record>]) -> io::Result<()>) {
        let mut lost = 0;
        loop {
            let State { mut records, dropped, .. } = self.next_batch();
            let count = records.len();
            lost += dropped;
            if lost > 0 {
                let message = "dropped lines that came too fast or could not be written";
                let mut notice = Record::new(Level::Warn, "log", message);
                notice.fields.insert("lines".into(), lost.into());
                records.push(notice.into());
            }
            lost = if write(&records).is_ok() { 0 } else { lost + count };
            thread::sleep(BATCH_PAUSE);
        }
    }

    fn next_batch(&self) -> State {
        let mut state = self.lock();
        while state.records.is_empty() {
            state.is_busy = false;
            self.0.written.notify_all();
            state = self.0.arrived.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        mem::replace(&mut state, State { is_busy: true, ..State::default() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn weight(record: &Record) -> usize {
    const OVERHEAD: usize = 512;
    let fields = record.fields.values().filter_map(|value| value.as_str());
    OVERHEAD + fields.chain([record.message.as_str()]).map(str::len).sum::<usize>()
}
