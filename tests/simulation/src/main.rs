//! Runs the real state machines of daemon, provider and proxy together, on a virtual clock. A seed
//! decides a whole history. See `docs/testing.md`.
//!
//! ```text
//!   operator, clients ──► daemon ──► provider ──► proxy ──► program ──► issuer
//!                           │
//!                          disk
//! ```
//!
//! [`daemon`], [`provider`] and [`proxy`] pass the actions of each machine on as events of another.
//! [`world`] models the rest, and [`invariants`] checks what happens. [`logins`] has the histories of
//! a login that the daemon refreshes itself.

#![allow(unreachable_pub, reason = "a test exports nothing")]
#![allow(clippy::unwrap_used, reason = "a panic fails the history")]

mod agenda;
mod daemon;
mod invariants;
mod logins;
mod provider;
mod proxy;
mod world;

use std::{env, panic};

use self::world::World;

const HISTORIES: u64 = 2000;

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, and is {text:?}")))
}

#[test]
fn every_history_keeps_the_invariants() {
    if let Some(seed) = setting("PURSER_SEED") {
        let world = World::new(seed).watched_by(|line| println!("{line}"));
        println!("{:#?}", world.config);
        return world.play();
    }
    for seed in 0..setting("PURSER_HISTORIES").unwrap_or(HISTORIES) {
        let is_kept = panic::catch_unwind(|| World::new(seed).play()).is_ok();
        assert!(is_kept, "to see that history, run this test with PURSER_SEED={seed}");
    }
}

fn trace(seed: u64) -> String {
    let (sender, lines) = std::sync::mpsc::channel();
    World::new(seed).watched_by(move |line| sender.send(line).unwrap()).play();
    lines.iter().collect()
}

#[test]
fn a_seed_replays_its_history_exactly() {
    for seed in 0..30 {
        assert!(trace(seed) == trace(seed), "seed {seed}");
    }
    assert!(trace(0) != trace(1));
}

#[test]
fn the_histories_reach_the_rare_cases() {
    let mut unseen =
        vec!["Slept", "Stop(Idle", "Cycle", "FlagUnsettled", "timer was frozen", "revokes"];
    let has_seen_all = (0..HISTORIES).map(trace).any(|trace| {
        unseen.retain(|case| !trace.contains(case));
        unseen.is_empty()
    });
    assert!(has_seen_all, "no history has {unseen:?}");
}

#[test]
#[should_panic(expected = "invariant: ")]
fn a_disk_that_drops_writes_breaks_an_invariant() {
    for seed in 0..HISTORIES {
        let mut world = World::new(seed);
        world.disk.drops_writes = true;
        world.play();
    }
}
