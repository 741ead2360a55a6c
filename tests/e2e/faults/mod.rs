//! Faults on the real binary, under load. `tests/faults` runs many.
//!
//! `PURSER_FAULTS` is their number and `PURSER_SEED` chooses them. Timing is the machine's own,
//! so a seed repeats the faults and not the history.

mod brokered;
mod fault;
mod jobs;
mod load;
mod logins;
mod world;

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Instant;
use std::{env, iter, thread};

use fastrand::Rng;

use self::fault::Fault::{self, *};
use self::world::World;
use crate::harness::wait_until;

/// What the allocator may keep: some free heap for each thread.
const SLACK_KIBIBYTES: usize = 16 << 10;

/// For files that are opened at their first use, such as the journal's. A container takes more.
const SLACK_DESCRIPTORS: usize = 3;

#[test]
fn on_one_machine_no_fault_loses_what_was_acknowledged_or_leaves_anything_behind() {
    if let Some(folders) = rerun_with_own_mounts() {
        return folders.close().unwrap();
    }
    let kinds = [KillProgram, KillProxy, KillLauncher, KillPostgres, FillDisk, StallReader];
    endure(World::on_one_machine(), &kinds, total() - total() / 10);
}

#[test]
fn with_a_remote_provider_no_fault_loses_what_was_acknowledged_or_leaves_anything_behind() {
    endure(World::with_a_provider(), &[KillProvider, KillProgram, KillProxy], total() / 10);
}

fn total() -> usize {
    count_from("PURSER_FAULTS", 15)
}

fn count_from(variable: &str, default: usize) -> usize {
    env::var(variable).map_or(default, |count| count.parse().unwrap())
}

fn seeded() -> Rng {
    let seed = env::var("PURSER_SEED").map_or_else(|_| fastrand::u64(..), |it| it.parse().unwrap());
    println!("PURSER_SEED={seed}");
    Rng::with_seed(seed)
}

/// The first half of the faults kill the daemon too. One daemon lives through the rest, and must
/// hold no more after the last quarter than before it.
fn endure(mut world: World, kinds: &[Fault], count: usize) {
    let (mut rng, mut tally) = (seeded(), BTreeMap::<_, usize>::new());
    let mut inflict = |world: &mut World, kinds: &[Fault], count| {
        let mut dealer = rng.fork();
        let decks = iter::repeat_with(|| {
            let mut deck = kinds.to_vec();
            // The first is sure to come in a run too short for a whole deck.
            dealer.shuffle(&mut deck[1..]);
            deck
        });
        for fault in decks.flatten().take(count) {
            *tally.entry(fault).or_default() += 1;
            eprintln!("{fault:?}");
            fault.inflict(world, &mut rng);
            world.await_progress(Instant::now());
            assert_eq!(world.issuer.reused(), [""; 0], "tokens were used again after {fault:?}");
        }
        world.pause();
    };

    inflict(&mut world, &[kinds, &[KillDaemon]].concat(), count - count / 4 * 2);
    world.resume();
    inflict(&mut world, kinds, count / 4);
    let before = world.footprint();
    world.resume();
    inflict(&mut world, kinds, count / 4);
    wait_until(&format!("descriptors to be as in {before:?}"), || {
        world.footprint().descriptors <= before.descriptors + SLACK_DESCRIPTORS
    });
    let after = world.footprint();

    let (rotations, spent) = (world.audit(), world.issuer.spent());
    println!("{count} faults: {tally:?}\n{before:?}, then {after:?}");
    println!("{rotations} acknowledged rotations, and {spent} tokens spent at the issuer");
    assert!(after.kibibytes < before.kibibytes + SLACK_KIBIBYTES, "its memory grew");
}

/// Runs the present test again in a mount namespace of its own, unless this is that run.
/// Returns the folder that held its temporary files.
fn rerun_with_own_mounts() -> Option<tempfile::TempDir> {
    const MARK: &str = "PURSER_TEST_HAS_OWN_MOUNTS";
    env::var_os(MARK).is_none().then(|| {
        let folder = tempfile::tempdir().unwrap();
        let output = Command::new("unshare")
            .arg("--mount")
            .arg(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .envs([(MARK, "yes".as_ref()), ("TMPDIR", folder.path())])
            .output()
            .unwrap();
        let [report, errors] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        assert!(output.status.success() && report.contains("1 passed"), "{report}{errors}");
        println!("{report}");
        folder
    })
}
