//! What `purser mcp` may be given as its standard input and output.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::fs::{OFlags, fcntl_getfl};
use serde_json::{Value, json};

use super::quirky;
use crate::harness::Purser;

/// More than a socket holds, in each direction.
const PINGS: u64 = 500;

fn id(number: u64) -> String {
    format!("{number:04000}")
}

fn pings() -> String {
    let ping = |number| json!({ "jsonrpc": "2.0", "id": id(number), "method": "ping" });
    (0..PINGS).map(|number| format!("{}\n", ping(number))).collect()
}

#[track_caller]
fn assert_all_answered(output: &str) {
    let id_of =
        |line| serde_json::from_str::<Value>(line).unwrap()["id"].as_str().unwrap().to_owned();
    let mut ids: Vec<_> = output.lines().map(id_of).collect();
    ids.sort();
    assert!(ids.into_iter().eq((0..PINGS).map(id)));
}

fn serve(purser: &Purser, input: impl Into<OwnedFd>, output: impl Into<OwnedFd>) {
    let mut command = purser.command(&["-c", "purser.toml", "mcp", "a"]);
    assert!(command.stdin(input.into()).stdout(output.into()).status().unwrap().success());
}

#[test]
fn a_socket_as_node_gives_is_served_to_its_end_and_left_blocking() {
    let purser = Purser::start(&quirky(""), &[]);
    let (editor, server) = UnixStream::pair().unwrap();
    let mut output = String::new();
    thread::scope(|threads| {
        threads.spawn(|| {
            (&editor).write_all(pings().as_bytes()).unwrap();
            editor.shutdown(Shutdown::Write).unwrap();
        });
        threads.spawn(|| (&editor).read_to_string(&mut output).unwrap());
        serve(&purser, server.try_clone().unwrap(), server.try_clone().unwrap());
    });
    assert_all_answered(&output);
    assert!(!fcntl_getfl(&server).unwrap().contains(OFlags::NONBLOCK));
}

#[test]
fn requests_in_a_file_are_answered_into_a_file() {
    let purser = Purser::start(&quirky(""), &[]);
    purser.write("requests", &pings());
    let (requests, answers) = (purser.path("requests"), purser.path("answers"));
    serve(&purser, File::open(requests).unwrap(), File::create(answers).unwrap());
    assert_all_answered(&purser.read("answers"));
}
