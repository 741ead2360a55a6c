//! A state folder whose disk is full: the vault's reserve, and what happens when that is used up.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::json;

use crate::harness::{
    FileSystem, Mount, Purser, Running, SMALL_DISK, Signal, assert_says, wait_until,
};

const CONFIG: &str = "
    state_dir = './small-disk/state'
    [tools.stock]
    $TOOL
    secrets.LOGIN = { mode = 'rotating', file = '/login/token' }
    timeout = '15s'
    [tools.native]
    $NATIVE_TOOL
    secrets.LOGIN.mode = 'rotating'
    arguments.secrets.LOGIN = 'rotating'
    [agents.coder]
    $AGENT
    secrets.LOGIN = { mode = 'rotating', file = '/login/token' }
    bind.LOGIN = 'login'
    [agents.a]
    tools = ['stock', 'native']
    bind.LOGIN = 'login'";

/// The size of a value that does not fit once [`Host::use_up_the_reserve`] has run.
const LARGE: usize = 900_000;

const NAMES_THE_DISK: [&str; 3] = ["the disk of the state folder", "small-disk/state", "full"];

/// Fills a disk, and takes whatever is freed on it, as a tool that keeps on writing does.
struct Filler {
    path: PathBuf,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Filler {
    fn start(path: PathBuf) -> Self {
        let (stop, (full, is_full)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let is_stopped = stop.clone();
        let mut file = File::create(&path).unwrap();
        let thread = thread::spawn(move || {
            while !is_stopped.load(Ordering::Relaxed) {
                let error = io::copy(&mut io::repeat(0), &mut file).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::StorageFull);
                // ext4 gives back the blocks that it held for metadata once the data is written.
                file.sync_all().ok();
                full.send(()).ok();
                thread::sleep(Duration::from_millis(5));
            }
        });
        assert_eq!(is_full.iter().take(3).count(), 3);
        Self { path, stop, thread: Some(thread) }
    }

    /// The disk stays full.
    fn stop_writing(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        self.stop_writing();
        fs::remove_file(&self.path).ok();
    }
}

/// A daemon whose disk has been filled since its containers started. Fields are dropped in order.
struct Host {
    filler: Option<Filler>,
    daemon: Running,
    _mount: Mount,
    purser: Purser,
}

impl Host {
    fn start(file_system: FileSystem) -> Self {
        let purser = Purser::new(CONFIG);
        let mount = Mount::new(purser.path(SMALL_DISK), file_system);
        purser.vault_set("login", "t0");
        let daemon = purser.run(&["up"]);
        wait_until("the daemon to answer", || purser.run(&["ps"]).wait().success());
        purser.send("coder", "true").ok();
        purser.running("stock");
        purser.running("native");
        let filler = Some(Filler::start(mount.0.join("filler")));
        Self { filler, daemon, _mount: mount, purser }
    }

    fn use_up_the_reserve(self) -> Self {
        let value = "x".repeat(LARGE / 3);
        let is_refused = |n| {
            let mut set = self.purser.run(&["vault", "set", &format!("key-{n}")]).input(&value);
            !set.wait().success()
        };
        assert!((0..100).any(is_refused), "the store never found the disk full");
        self
    }

    /// Has the agent rotate to a large value, and returns once that waits for the disk. The message
    /// is sent while the store still has room for a job.
    fn with_a_stalled_rotation() -> (Self, Running) {
        let host = Self::start(FileSystem::Tmpfs);
        let pause = "touch /shared/begun; until [ -e /shared/go ]; do sleep 0.02; done";
        let message = host.purser.send("coder", &format!("{pause}; {}", rotate_to_large()));
        host.purser.wait_for_file("shared/begun");
        let host = host.use_up_the_reserve();
        host.purser.write("shared/go", "");
        host.wait_for_log("is not on disk yet");
        (host, message)
    }

    fn wait_for_log(&self, text: &str) {
        wait_until(text, || self.daemon.stderr().contains(text));
    }

    fn assert_lost_and_flagged(&mut self) {
        assert_eq!(self.daemon.wait().code(), Some(1));
        self.filler = None;
        assert_says(&self.purser.run(&["vault", "ls"]).ok(), &["may be spent"]);
    }

    fn assert_saved_once_there_is_room(&mut self) {
        assert!(self.daemon.is_running());
        self.filler = None;
        assert!(self.daemon.wait().success(), "{}", self.daemon.stderr());
        assert_eq!(self.purser.vault_get("login").len(), LARGE);
        assert!(!self.purser.run(&["vault", "ls"]).ok().contains("may be spent"));
    }
}

fn rotate_to_large() -> String {
    format!("head -c {LARGE} /dev/zero | tr '\\0' y >/login/next; mv /login/next /login/token")
}

#[test]
fn the_vault_stores_rotations_and_marks_on_a_disk_that_is_kept_full() {
    for file_system in [FileSystem::Tmpfs, FileSystem::Ext4] {
        let Host { purser, daemon, filler, .. } = &mut Host::start(file_system);
        purser.vault_set("other", "value");
        purser.run(&["vault", "rm", "--purge", "other"]).ok();
        // In all, these write several times the size of the reserve.
        for n in 1..=60 {
            let value = format!("t{n}-{}", "x".repeat(100_000));
            purser
                .call("a", "stock_rotate", json!({ "name": "/login/token", "value": value }))
                .ok();
        }
        let _call = purser.send("coder", "touch /shared/in; sleep 600");
        purser.wait_for_file("shared/in");
        daemon.process().kill();
        // Its socket stays open until its last thread has ended.
        daemon.wait();
        // No tool outlives the daemon.
        filler.iter_mut().for_each(Filler::stop_writing);

        assert!(purser.vault_get("login").starts_with("t60-"));
        assert_says(&purser.run(&["vault", "ls"]).ok(), &["may be spent: agent coder"]);
    }
}

#[test]
fn a_volume_with_no_bound_stops_at_the_vaults_reserve_and_a_neighbour_goes_on() {
    let purser = Purser::new(CONFIG);
    let _mount = Mount::new(purser.path(SMALL_DISK), FileSystem::Tmpfs);
    purser.vault_set("login", "t0");
    let mut daemon = purser.run(&["up"]);
    wait_until("the daemon to answer", || purser.run(&["ps"]).wait().success());
    let neighbour = purser.running("stock");

    // Far more than the small disk holds. It has an end, in case the volume is on another disk.
    let fill = "head -c 1073741824 /dev/zero >/workspace/all; sleep 600";
    purser.send("coder", fill).fails(1, &["the vault's reserve", "state_dir"]);
    purser.sh("a", "stock", "echo small >~/note; printf t1 >/login/token").ok();
    assert_eq!(purser.vault_get("login"), "t1");
    assert_eq!(purser.running("stock").run, neighbour.run);
    // The container's own root needs some room to start.
    let all = fs::read_dir(purser.path("small-disk/state/volumes")).unwrap().flatten();
    let all = all.map(|it| it.path().join("workspace@coder/all")).find(|it| it.exists()).unwrap();
    let all = File::options().write(true).open(all).unwrap();
    all.set_len(all.metadata().unwrap().len() - (4 << 20)).unwrap();
    assert_eq!(purser.send("coder", "rm all; echo fine").ok(), "fine");
    purser.run(&["down"]).ok();
    daemon.wait();
}

#[test]
fn a_backup_does_not_hold_the_reserve() {
    let purser = Purser::start("", &[("login", "t0")]);
    purser.run(&["backup", "all.tar"]).ok();
    let size = |name| fs::metadata(purser.path(name)).unwrap().len();
    assert!(size("all.tar") < size(".purser/purser.db") / 10);
}

#[test]
fn a_call_whose_rotation_the_disk_refuses_is_told_so_as_are_ps_and_vault_ls() {
    let host = &mut Host::start(FileSystem::Tmpfs).use_up_the_reserve();
    let error = host.purser.sh("a", "stock", &rotate_to_large()).fails(1, &NAMES_THE_DISK);
    assert!(!error.contains("`timeout`"), "{error}");
    let waiter = host.purser.send("coder", "wc -c </login/token");
    wait_until("a word on the disk", || waiter.stderr().contains(NAMES_THE_DISK[0]));
    for command in [&["ps"][..], &["vault", "ls"], &["vault", "ls", "--json"]] {
        let listing = host.purser.run(command).ok();
        assert_says(&listing, &NAMES_THE_DISK);
        assert!(!listing.contains("held by"), "{listing}");
    }

    host.filler = None;
    assert_eq!(waiter.ok(), LARGE.to_string());
    assert!(!host.purser.run(&["ps"]).ok().contains("disk"));
}

#[test]
fn down_refuses_while_a_rotation_is_not_on_disk_and_the_daemon_goes_on() {
    let (mut host, message) = Host::with_a_stalled_rotation();
    let error = host.purser.run(&["down"]).fails(1, &["has not stopped", "`login`", "--force"]);
    assert_says(&error, &NAMES_THE_DISK);
    assert_says(&message.stderr(), &NAMES_THE_DISK);
    assert_eq!(host.purser.tools("native")[0].state, "running");

    host.filler = None;
    message.ok();
    assert_eq!(host.purser.run(&["down"]).ok(), "the daemon has stopped");
    assert_eq!(host.purser.vault_get("login").len(), LARGE);
}

#[test]
fn a_forced_down_says_what_it_lost_and_fails() {
    let (mut host, _message) = Host::with_a_stalled_rotation();
    host.purser.run(&["down", "--force"]).fails(1, &["`login` is lost", "disk"]);
    host.assert_lost_and_flagged();
}

#[test]
fn a_rotation_that_comes_back_during_the_shutdown_keeps_the_daemon_up_until_it_is_stored() {
    let host = &mut Host::start(FileSystem::Tmpfs).use_up_the_reserve();
    // While this call runs, a native program's values come back only at its stop.
    let _endless = host.purser.sh("a", "native", "touch /shared/in; sleep 600");
    host.purser.wait_for_file("shared/in");
    let rotation = json!({ "name": "LOGIN", "value": "y".repeat(LARGE) }).to_string();
    host.purser.run(&["call", "a", "native_rotate", "-"]).input(&rotation).ok();

    host.purser.run(&["down"]).fails(1, &["containers are stopped", "`login`", "exits once"]);
    host.assert_saved_once_there_is_room();
}

#[test]
fn after_one_signal_the_daemon_waits_for_the_disk_and_a_second_forces_the_exit() {
    for is_forced in [false, true] {
        let (mut host, _message) = Host::with_a_stalled_rotation();
        host.daemon.process().signal(Signal::TERM);
        host.wait_for_log("a second SIGINT or SIGTERM loses it");
        if is_forced {
            host.daemon.process().signal(Signal::INT);
            host.assert_lost_and_flagged();
        } else {
            host.assert_saved_once_there_is_room();
        }
    }
}

#[test]
fn down_fails_if_the_daemon_is_killed_in_its_shutdown() {
    let (host, _message) = Host::with_a_stalled_rotation();
    let down = host.purser.run(&["down", "--force"]);
    host.wait_for_log("shutting down on");
    host.daemon.process().kill();
    down.fails(1, &["died before it had shut down"]);
}
