//! Using up what it shares with others.

use std::cell::Cell;
use std::fs::{self, File};

use purser_wire::storage::Space;
use rustix::fs::{FallocateFlags, fallocate};
use serde_json::json;

use super::In::*;
use super::{Setup, World};
use crate::harness::{FileSystem, Mount, Purser, SMALL_DISK, assert_says, wait_for, wait_until};

#[test]
fn its_ceilings_stop_its_forks_its_memory_and_its_root() {
    let hostile = "pids = 32\nmemory = '96MiB'\ndisk = '8MiB'";
    let world = World::start(Setup { hostile, trusted: "pids = 128", ..Setup::default() });
    assert_says(&world.refuses("fork 40", Trusted), &["temporarily unavailable"]);
    assert_says(&world.refuses("allocate 128", Trusted), &["wait status 9"]);
    assert_says(&world.refuses("fill /tmp/large 12", Trusted), &["No space left"]);
}

#[test]
fn a_flood_on_every_stream_holds_up_no_other_and_ends_with_a_restart_that_it_cannot_outlast() {
    let world = World::start(Setup::default());
    let (purser, call) = (&world.purser, |name| world.purser.call("editor", name, json!({})).ok());
    world.meanwhile(|| call("hostile_deep"));
    world.succeeds(Hostile, "stay");
    let container = purser.running("hostile").process();
    let stubborn = wait_for("its process", || {
        container.descendants().into_iter().find(|it| it.file("comm") == "sleep\n")
    });

    call("hostile_flood");
    world.meanwhile(|| purser.logged("lines dropped"));
    let print = json!({ "text": "in the flood" });
    world.meanwhile(|| purser.call("editor", "neighbour_print", print).ok());
    purser.logged("in the flood");
    assert!(stubborn.is_alive());
    world.meanwhile(|| purser.run(&["restart", "hostile"]).ok());
    assert!(!stubborn.is_alive());
    call("hostile_mirror");
}

#[test]
fn if_it_never_reads_only_its_own_calls_fail() {
    let world = World::start(Setup::default());
    let (purser, large) = (&world.purser, json!({ "text": "x".repeat(1 << 20) }).to_string());
    let call = || purser.run(&["call", "editor", "hostile_mirror", "-"]).input(&large);
    call().ok();
    purser.call("editor", "hostile_deaf", json!({})).ok();
    world.configure(Setup { hostile: "timeout = '200ms'", ..Setup::default() });
    purser.run(&["reload"]).ok();
    world.meanwhile(|| call().fails(1, &["tool hostile did not answer within 200ms"]));
    purser.running("hostile").process().kill();
}

#[test]
fn it_is_stopped_at_the_bound_of_its_home_and_of_a_named_volume() {
    let setup = Setup {
        hostile: "disk = '8MiB'",
        volumes: "'data:/data',",
        trusted: "disk = '64MiB'",
        rest: "[volumes.data]\nsize = '2MiB'",
    };
    for (file, size, volume) in [("~/large", 12, "home@editor.hostile"), ("/data/large", 4, "data")]
    {
        let world = World::start(setup);
        world.succeeds(Trusted, "fill ~/large 12");
        world.succeeds(Hostile, &format!("fill {file} 1"));
        let container = world.purser.running("hostile").process();
        world.meanwhile(|| {
            // It may be stopped before it has answered.
            world.begin(Hostile, &format!("fill {file} {size}")).wait();
            wait_until("its container to end", || !container.is_alive());
        });
        world.purser.logged(&format!("the volume {volume} holds"));
        assert_eq!(world.purser.running("trusted").restarts, 0);
    }
}

#[test]
fn files_that_it_hides_are_stopped_at_the_vaults_reserve_and_a_busy_neighbour_is_not() {
    let setup = Setup { volumes: "'data:/data',", trusted: "disk = '64MiB'", ..Setup::default() };
    let mount = Cell::new(None);
    let prepare = |purser: &Purser| {
        mount.set(Some(Mount::new(purser.path(SMALL_DISK), FileSystem::Ext4)));
        let config = purser.read("purser.toml");
        let (before, trusted) = config.split_once("[tools.trusted]").unwrap();
        let trusted = trusted.replacen("volumes = [", "volumes = ['data:/data:ro',", 1);
        let config =
            format!("state_dir = './{SMALL_DISK}/state'\n{before}[tools.trusted]{trusted}");
        purser.write("purser.toml", &config);
    };
    for world in World::under_both_daemons(setup, prepare) {
        let (purser, disk) = (&world.purser, world.purser.path(SMALL_DISK));
        world.succeeds(Trusted, "chatter");
        world.succeeds(Trusted, "hold");
        world.succeeds(Hostile, "fill /data/first 1");
        let ballast = File::create(disk.join("ballast")).unwrap();
        let leave_free = |bytes: u64| {
            ballast.set_len(0).unwrap();
            let length = Space::of(&disk).unwrap().free - bytes;
            fallocate(&ballast, FallocateFlags::empty(), 0, length).unwrap();
        };

        leave_free(1 << 20);
        let rounds = || fs::read(purser.path("shared/rounds")).unwrap_or_default().len();
        let later = rounds() + 8;
        world.meanwhile(|| wait_until("the neighbour to go on", || rounds() > later));

        for way in [
            "message write",
            "message fallocate",
            "message child",
            "mapping fallocate",
            "neighbour write",
        ] {
            ballast.set_len(0).unwrap();
            purser.run(&["restart", "hostile"]).ok();
            world.succeeds(Hostile, "fill /data/first 1");
            leave_free(Space::of(&disk).unwrap().reserve + (8 << 20));
            let stopped = || world.begin(Hostile, &format!("hoard {way}"));
            world.meanwhile(|| stopped().fails(1, &["the vault's reserve"]));
        }
        ballast.set_len(0).unwrap();
        assert_eq!(purser.running("trusted").restarts, 0);
        // The mount keeps the test's folder from being removed with the world.
        drop((world, mount.take()));
        fs::remove_dir_all(disk.parent().unwrap()).unwrap();
    }
}

#[test]
fn it_is_stopped_at_its_databases_size_and_connections() {
    let rest = "[database]\nsize = '16MiB'\nconnections = 2";
    let world = World::start(Setup { rest, ..Setup::default() });
    let why = world.refuses_unlike("sessions 3", Hostile, "sessions 2");
    assert_says(&why, &["`[database] connections`"]);
    let fill = |rows, seconds| {
        format!(
            "sql \"create table t{rows} as select repeat('x', 1000) from generate_series(1, {rows});
            select pg_sleep({seconds})\""
        )
    };
    let why = world.refuses_unlike(&fill(20_000, 600), Hostile, &fill(100, 0));
    assert_says(&why, &["terminating connection"]);
    world.succeeds(Neighbour, &fill(100, 0));
}
