//! The state machines of daemon, provider and proxy, run together on a virtual clock with delayed
//! frames and crashes. A seed decides everything in a history. See `docs/testing.md`.
//!
//! The machines are the real ones. The shells around them, the programs, the links and the disk are
//! simulated, and [`judge`] checks the invariants.

mod cast;
mod container;
mod daemon;
mod disk;
mod frames;
mod history;
mod judge;
mod plants;
mod provider;
mod stage;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use std::{env, panic, thread};

use self::history::History;

const HISTORIES: u64 = 3000;

/// Each thread stops searching once it has found this many.
const FAILURES: usize = 10;

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, and is {text:?}")))
}

/// What is wrong with this history, if anything. A machine that panics is wrong too.
fn failure(seed: u64) -> Option<String> {
    let violation = panic::catch_unwind(|| History::new(seed, None).play(|_, _| ()));
    violation.map_or(Some("a panic".to_owned()), |violation| Some(format!("{:?}", violation?)))
}

#[test]
fn every_history_keeps_the_invariants() {
    if let Some(seed) = setting("PURSER_SEED") {
        let history = History::new(seed, None);
        println!("{:#?}", history.cast());
        let violation = history.play(|at, event| println!("{:11.6} {event:?}", at.as_secs_f64()));
        return assert_eq!(violation, None);
    }
    let histories = setting("PURSER_HISTORIES").unwrap_or(HISTORIES);
    let (next, began) = (AtomicU64::new(0), Instant::now());
    let search = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let seeds = seeds.take_while(|seed| *seed < histories);
        seeds.filter_map(|seed| Some((seed, failure(seed)?))).take(FAILURES).collect::<Vec<_>>()
    };
    let failures: BTreeMap<_, _> = thread::scope(|scope| {
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let searches: Vec<_> = (0..threads).map(|_| scope.spawn(search)).collect();
        searches.into_iter().flat_map(|search| search.join().unwrap()).collect()
    });
    failures.iter().for_each(|(seed, failure)| println!("seed {seed}: {failure}"));
    if let Some(seed) = failures.keys().next() {
        panic!("replay the first: PURSER_SEED={seed} tests/run --test simulation every_history");
    }
    println!("{histories} histories in {:.1?}", began.elapsed());
}

#[test]
fn a_seed_replays_its_history_exactly() {
    let trace = |seed| {
        let mut trace = Vec::new();
        History::new(seed, None).play(|at, event| trace.push(format!("{at:?} {event:?}")));
        trace
    };
    for seed in 0..50 {
        assert_eq!(trace(seed), trace(seed), "seed {seed}");
    }
    assert_ne!(trace(0), trace(1));
}
