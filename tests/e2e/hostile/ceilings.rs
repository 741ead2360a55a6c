//! Using up what it shares with others.

use serde_json::json;

use super::In::*;
use super::{Setup, World};
use crate::harness::{assert_says, wait_for, wait_until};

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
