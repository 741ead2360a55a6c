//! Keeps a thread awake between frames that follow each other closely.
//!
//! Waking a core that has gone to sleep takes longer than all that Purser does for a small call or
//! a query. So during a burst the thread keeps checking for its next event, and lets any other
//! process run first. A single call is not a burst, and costs no extra processor time.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::{FutureExt, SinkExt, StreamExt};
use tokio::sync::Notify;
use tokio::task::{JoinSet, yield_now};

use super::Link;
use crate::Frame;

/// A burst is this many events in a row, each within `BURST_GAP` of the last.
const BURST: u32 = 12;
const BURST_GAP: Duration = Duration::from_millis(1);

/// How long the thread stays awake after an event of a burst.
const WINDOW: Duration = Duration::from_micros(100);

/// The scheduler runs a waking thread ahead of a busy process, but not a spinning thread. So after
/// another process has kept the core for `BUSY`, there is no spinning for `REST`.
const BUSY: Duration = Duration::from_millis(1);
const REST: Duration = Duration::from_millis(250);

/// A frame of this size ends a burst. Copying such frames keeps every core busy, so a thread that
/// spins between them only takes time from the others.
const LARGE: usize = 64 << 10;

/// Keeps one thread spinning during bursts. Clones share the same state.
#[derive(Clone)]
pub struct Spin {
    events: Arc<Events>,
    _task: Arc<JoinSet<()>>,
}

#[derive(Default)]
struct Events {
    count: AtomicU32,
    had_large: AtomicBool,
    happened: Notify,
}

impl Spin {
    pub fn start() -> Self {
        let (events, mut task) = (Arc::<Events>::default(), JoinSet::new());
        task.spawn(spin(events.clone()));
        Self { events, _task: task.into() }
    }

    pub fn note_event(&self) {
        self.events.count.fetch_add(1, Relaxed);
        self.events.happened.notify_one();
    }

    fn note_frame(&self, frame: &Frame) {
        if frame.payload.len() >= LARGE {
            self.events.had_large.store(true, Relaxed);
        }
        self.note_event();
    }
}

impl Link {
    /// Tells `spin` of each frame, in either direction.
    pub fn spinning(self, spin: &Spin) -> Self {
        let (reading, writing) = (spin.clone(), spin.clone());
        let outgoing = self.outgoing.with(move |frame| {
            writing.note_frame(&frame);
            ready(Ok(frame))
        });
        let incoming = self.incoming.inspect(move |frame| reading.note_frame(frame));
        Self { incoming: incoming.boxed(), outgoing: Box::pin(outgoing) }
    }
}

async fn spin(events: Arc<Events>) {
    let mut pace = Pace::new(Instant::now());
    loop {
        events.happened.notified().await;
        let mut seen = events.count.load(Relaxed);
        pace.event(Instant::now(), events.had_large.swap(false, Relaxed));
        while pace.should_spin(Instant::now()) {
            // The runtime polls its sockets without waiting, and runs the tasks that are ready.
            yield_now().await;
            let (count, now) = (events.count.load(Relaxed), Instant::now());
            if std::mem::replace(&mut seen, count) != count {
                events.happened.notified().now_or_never();
                pace.event(now, events.had_large.swap(false, Relaxed));
            } else {
                std::thread::yield_now();
                pace.yielded(now, Instant::now());
            }
        }
    }
}

struct Pace {
    last_event: Instant,
    in_a_row: u32,
    rests_until: Instant,
}

impl Pace {
    fn new(now: Instant) -> Self {
        Self { last_event: now, in_a_row: 0, rests_until: now }
    }

    fn event(&mut self, now: Instant, is_large: bool) {
        let continues = now - self.last_event < BURST_GAP && !is_large;
        self.in_a_row = if continues { self.in_a_row.saturating_add(1) } else { 1 };
        self.last_event = now;
    }

    fn yielded(&mut self, from: Instant, until: Instant) {
        if until - from >= BUSY {
            self.rests_until = until + REST;
        }
    }

    fn should_spin(&self, now: Instant) -> bool {
        self.in_a_row >= BURST && now - self.last_event < WINDOW && now >= self.rests_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reports events that are `gap` apart, and returns the time of the last.
    fn events(pace: &mut Pace, count: u32, gap: Duration) -> Instant {
        (0..count).for_each(|_| pace.event(pace.last_event + gap, false));
        pace.last_event
    }

    #[test]
    fn only_a_burst_keeps_the_thread_awake_and_only_briefly() {
        let mut pace = Pace::new(Instant::now());
        for (count, gap, spins) in
            [(100, BURST_GAP, false), (BURST - 2, WINDOW, false), (1, WINDOW, true)]
        {
            let now = events(&mut pace, count, gap);
            assert_eq!([now, now + WINDOW].map(|now| pace.should_spin(now)), [spins, false]);
        }
    }

    #[test]
    fn a_large_frame_ends_a_burst() {
        let mut pace = Pace::new(Instant::now());
        let now = events(&mut pace, BURST, WINDOW);
        assert!(pace.should_spin(now));
        pace.event(now, true);
        assert!(!pace.should_spin(now));
    }

    #[test]
    fn a_busy_core_stops_the_spinning_for_a_while() {
        let mut pace = Pace::new(Instant::now());
        let start = events(&mut pace, BURST, WINDOW);
        pace.yielded(start, start + BUSY);
        for (count, spins) in [(REST.div_duration_f32(WINDOW) as u32, false), (BURST, true)] {
            let now = events(&mut pace, count, WINDOW);
            assert_eq!(pace.should_spin(now), spins);
        }
    }
}
