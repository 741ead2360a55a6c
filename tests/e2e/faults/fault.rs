//! What can be done to a running Purser.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Instant;

use fastrand::Rng;
use serde_json::json;

use super::world::World;
use crate::harness::{Process, Signal, wait_for, wait_until};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    KillProgram,
    KillProxy,
    KillLauncher,
    KillProvider,
    KillPostgres,
    KillDaemon,
    FillDisk,
    StallReader,
}

impl Fault {
    pub(super) fn inflict(self, world: &mut World, rng: &mut Rng) {
        match self {
            Self::KillProgram => kill(|| proxy(world, rng)?.descendants().first().copied()),
            Self::KillProxy => kill(|| proxy(world, rng)),
            Self::KillLauncher => kill(|| proxy(world, rng)?.parent()),
            Self::KillPostgres => kill(|| {
                let server = world.daemon.postmaster();
                if rng.bool() { Some(server) } else { rng.choice(server.descendants()) }
            }),
            Self::KillProvider => {
                let provider = world.provider.as_mut().expect("this world has a provider");
                provider.down(Signal::KILL);
                provider.provide();
            }
            Self::KillDaemon => {
                world.daemon.down(Signal::KILL);
                world.daemon.up();
            }
            Self::FillDisk => fill_disk(world),
            Self::StallReader => stall_reader(world),
        }
    }
}

/// A process that ends by itself first does not count.
fn kill(mut choose: impl FnMut() -> Option<Process>) {
    wait_until("a process to kill", || choose().is_some_and(Process::try_kill));
}

fn proxy(world: &World, rng: &mut Rng) -> Option<Process> {
    let listing = world.daemon.ps();
    let tools = listing.tools.iter().filter_map(|tool| tool.pid);
    let pids: Vec<_> = tools.chain(listing.agents.iter().filter_map(|agent| agent.pid)).collect();
    Process::of(rng.choice(pids)?)
}

/// Keeps the state's disk full until the vault has found it so.
fn fill_disk(world: &World) {
    let path = world.daemon.path(".purser/filler");
    let mut filler = File::create(&path).unwrap();
    let value = "x".repeat(1 << 20);
    wait_until("the vault to find the disk full", || {
        let full = io::copy(&mut io::repeat(0), &mut filler).unwrap_err();
        assert_eq!(full.kind(), io::ErrorKind::StorageFull);
        let mut set = world.daemon.run(&["vault", "add", "ballast"]).input(&value);
        !set.wait().success()
    });
    drop(filler);
    fs::remove_file(path).unwrap();
    world.daemon.run(&["vault", "rm", "--purge", "ballast"]).wait();
}

/// Asks for more than the sockets hold and reads none of it, while the others must be served.
fn stall_reader(world: &World) {
    let access = world.daemon.access("reader");
    let (address, path) = access.url.trim_start_matches("http://").split_once('/').unwrap();
    let params = json!({ "name": "box_sh", "arguments": { "command": "head -c 1M /dev/zero" } });
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    let request = format!(
        "POST /{path} HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {}\r\n\
        Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{call}",
        access.token,
        call.to_string().len(),
    );
    let mut socket = TcpStream::connect(address).unwrap();
    socket.write_all(request.as_bytes()).unwrap();
    socket.set_nonblocking(true).unwrap();
    let mut status = [0; 12];
    wait_for("the answer to start", || socket.peek(&mut status).ok());
    assert_eq!(&status, b"HTTP/1.1 200");

    let follower = world.daemon.run(&["logs", "-f"]);
    wait_until("the log to be followed", || !follower.stdout().is_empty());
    follower.process().signal(Signal::STOP);
    world.await_progress(Instant::now());
}
