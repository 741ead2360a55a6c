//! However a container ends, nothing of it is left.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use futures_util::FutureExt;
use purser_provider::runtime::{Runtime, Started};
use purser_wire::payload::run::Exit;
use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{Rig, STUBBORN, cgroups_of, until};

/// The variable that holds the folder of a daemon that a test has started in order to kill it.
const DAEMON: &str = "PURSER_TEST_DAEMON";

pub(crate) fn run_daemon_if_asked() {
    let Some(folder) = env::var_os(DAEMON) else { return };
    actix_rt::System::new().block_on(async {
        let rig = Rig::on(folder.as_ref(), |_, _| {});
        // Remove the running binary, as an upgrade does.
        fs::remove_file(env::current_exe().unwrap()).unwrap();
        let job = rig.job(STUBBORN);
        let started = job.ready().await;
        rig.write("started", &format!("{} {}\n", started.pid.unwrap(), job.spec.run));
        std::future::pending().await
    })
}

pub(crate) fn pid(started: &Started) -> Pid {
    Pid::from_raw(started.pid.unwrap().cast_signed()).unwrap()
}

fn status(pid: Pid, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
}

pub(crate) fn parent(pid: Pid) -> Pid {
    Pid::from_raw(status(pid, "PPid:").unwrap().parse().unwrap()).unwrap()
}

/// A zombie is in state X while it is being reaped.
fn is_running(pid: Pid) -> bool {
    status(pid, "State:").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

/// The launcher, PID 1 and its children.
fn family(init: Pid) -> Vec<Pid> {
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    let all = names.filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
    let children =
        all.filter(|&pid| status(pid, "PPid:") == Some(init.as_raw_nonzero().to_string()));
    let family: Vec<_> = [parent(init), init].into_iter().chain(children).collect();
    assert!(family.len() >= 3);
    family
}

fn has_loop_device(folder: &Path) -> bool {
    let devices = fs::read_dir("/sys/block").unwrap().flatten();
    let mut files =
        devices.filter_map(|d| fs::read_to_string(d.path().join("loop/backing_file")).ok());
    // The path is relative to a mount that its launcher has left.
    files.any(|file| file.contains(folder.file_name().unwrap().to_str().unwrap()))
}

async fn assert_gone(rig: &Rig, run: &str, family: &[Pid]) {
    assert!(!family[1..].iter().any(|&pid| is_running(pid)));
    until(|| !is_running(family[0])).await;
    assert_eq!(cgroups_of(run), [] as [PathBuf; 0]);
    until(|| !has_loop_device(&rig.path(""))).await;
}

#[actix_rt::test]
async fn the_exit_is_the_proxys_status_or_the_signal_that_it_passes_on() {
    let rig = Rig::new();
    for (status, exit) in [(3, Exit::Status(3)), (137, Exit::Signal(9)), (255, Exit::Status(255))] {
        assert_eq!(rig.job(&format!("sleep 600 & exit {status}")).exit().await, exit);
    }
}

#[actix_rt::test]
async fn kill_ends_every_process_before_ended_resolves() {
    let rig = Rig::new();
    let job = rig.job(STUBBORN);
    let mut started = job.ready().await;
    let family = family(pid(&started));
    assert_eq!(has_loop_device(&rig.path("")), crate::rig::is_root());
    started.handle.kill();
    assert_eq!(started.handle.ended().await, Exit::Signal(9));
    assert_gone(&rig, &job.spec.run, &family).await;
}

#[actix_rt::test]
async fn dropping_the_handle_or_the_start_leaves_nothing() {
    let rig = Rig::new();
    let job = rig.job(STUBBORN);
    let started = job.ready().await;
    let family = family(pid(&started));
    drop(started);
    until(|| !is_running(family[0])).await;
    assert_gone(&rig, &job.spec.run, &family).await;

    let abandoned = rig.job(STUBBORN).named("witness", "/v");
    let mut start = rig.runtime.start(abandoned.spec.clone());
    // Once the launcher has made the volume, it is in the middle of its work.
    let witness = rig.path("project/.purser/volumes/local/witness");
    until(|| witness.exists() || (&mut start).now_or_never().is_some()).await;
    drop(start);
    until(|| cgroups_of(&abandoned.spec.run).is_empty() && !has_loop_device(&rig.path(""))).await;
}

#[actix_rt::test]
async fn a_killed_launcher_takes_its_container_along() {
    let rig = Rig::new();
    let job = rig.job(STUBBORN);
    let mut started = job.ready().await;
    let family = family(pid(&started));
    kill_process(family[0], Signal::KILL).unwrap();
    assert_eq!(started.handle.ended().await, Exit::Signal(9));
    assert_gone(&rig, &job.spec.run, &family).await;
}

#[actix_rt::test]
async fn a_killed_spawner_ends_no_container_and_is_replaced() {
    let rig = Rig::new();
    let mut started = rig.job(STUBBORN).ready().await;
    let spawner = parent(parent(pid(&started)));
    assert_eq!(status(spawner, "Name:").unwrap(), "purser-spawner");
    kill_process(spawner, Signal::KILL).unwrap();
    until(|| !is_running(spawner)).await;

    assert_eq!(rig.job("echo next").lines().await, ["next"]);
    assert!(is_running(pid(&started)));
    started.handle.kill();
    assert_eq!(started.handle.ended().await, Exit::Signal(9));
}

/// Kills a daemon that runs one container, and returns that run and its processes.
async fn kill_a_daemon(rig: &Rig, with_its_launcher: bool) -> (String, Vec<Pid>) {
    // Copied by another process: a file that one of our threads has open for writing cannot be run.
    let binary = rig.path("daemon");
    assert!(
        Command::new("cp")
            .arg(env::current_exe().unwrap())
            .arg(&binary)
            .status()
            .unwrap()
            .success()
    );
    let mut daemon =
        Command::new(binary).env(DAEMON, rig.path("")).stdin(Stdio::null()).spawn().unwrap();
    until(|| fs::read_to_string(rig.path("started")).is_ok_and(|line| line.ends_with('\n'))).await;
    let line = rig.read("started");
    let (init, run) = line.trim().split_once(' ').unwrap();
    let family = family(Pid::from_raw(init.parse().unwrap()).unwrap());

    if with_its_launcher {
        kill_process(Pid::from_child(&daemon), Signal::STOP).unwrap();
        until(|| status(Pid::from_child(&daemon), "State:").unwrap().starts_with('T')).await;
        kill_process(family[0], Signal::KILL).unwrap();
    }
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    until(|| !family.iter().any(|&pid| is_running(pid))).await;
    (run.to_owned(), family)
}

#[actix_rt::test]
async fn a_killed_daemon_leaves_nothing() {
    let rig = Rig::new();
    let (run, family) = kill_a_daemon(&rig, false).await;
    assert_gone(&rig, &run, &family).await;
}

#[actix_rt::test]
async fn the_next_daemon_sweeps_what_a_killed_launcher_left_and_only_that() {
    let (rig, neighbour) = (Rig::new(), Rig::new());
    let bystander = neighbour.job(STUBBORN).ready().await;
    let (run, family) = kill_a_daemon(&rig, true).await;
    assert_eq!(cgroups_of(&run).is_empty(), rig.runtime.unenforced().len() == 3);

    Rig::on(&rig.path(""), |_, _| {});
    assert_gone(&rig, &run, &family).await;
    assert!(is_running(pid(&bystander)));
}
