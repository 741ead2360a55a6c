//! Starts, reaps, freezes and kills the container's processes.

mod attach;
mod confine;
mod family;
mod launch;
pub(crate) mod relaunch;
mod seccomp;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, fs, io};

use rustix::io::Errno;
use rustix::process::{
    self, DumpableBehavior, Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus,
};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::{Instant, timeout};

pub(crate) use self::attach::{Attached, resize};
pub(crate) use self::confine::Owner;
use self::family::Family;
pub(crate) use self::launch::{Launch, LaunchError, Pipes};

/// How long to wait for SIGKILL or SIGSTOP to take effect. A process that takes longer is blocked
/// in the kernel, and with the signal pending it runs no more of its own code.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(2);

/// How long processes have to save their work and exit after SIGTERM.
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(2);

/// How long to wait for a program's exit after its sockets have closed. They close a moment before
/// the process can be reaped.
pub(crate) const REAP_DELAY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Status(u8),
    Signal(u8),
}

impl Exit {
    pub(crate) const KILLED: Self = Self::Signal(libc::SIGKILL as u8);

    /// The status that a shell would report.
    pub(crate) fn code(self) -> u8 {
        match self {
            Self::Status(status) => status,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

impl From<WaitStatus> for Exit {
    fn from(status: WaitStatus) -> Self {
        match status.terminating_signal() {
            Some(signal) => Self::Signal(signal as u8),
            None => Self::Status(status.exit_status().unwrap_or_default() as u8),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
        }
    }
}

/// The exit of a process or of the whole program. It is set once, and any number of tasks can wait
/// for it.
#[derive(Clone, Default)]
pub(crate) struct ExitWatch(watch::Sender<Option<Exit>>);

impl ExitWatch {
    pub(crate) fn end(&self, exit: Exit) {
        self.0.send_modify(|ended| *ended = ended.or(Some(exit)));
    }

    pub(crate) fn exit(&self) -> Option<Exit> {
        *self.0.borrow()
    }

    pub(crate) async fn ended(&self) -> Exit {
        let mut changes = self.0.subscribe();
        loop {
            match self.exit() {
                Some(exit) => return exit,
                None => drop(changes.changed().await),
            }
        }
    }
}

/// Signals and reaps the container's processes. Only PID 1 can create it, so it never reaches the
/// host's processes.
pub(crate) struct Init {
    children: RefCell<HashMap<Pid, ExitWatch>>,
    child_changed: Notify,
    /// A process that the proxy started has ended by a signal.
    was_killed: Cell<bool>,
    /// Locked while processes have time to exit after SIGTERM.
    grace: Mutex<()>,
}

impl Init {
    /// Protects this process from the program, and starts reaping children.
    ///
    /// A signal from inside the namespace reaches PID 1 only if PID 1 has a handler for it. The
    /// only handler here is for SIGCHLD, and a spurious SIGCHLD is harmless.
    pub(crate) fn claim() -> anyhow::Result<Rc<Self>> {
        anyhow::ensure!(process::getpid().is_init(), "the proxy runs only as PID 1 of a container");
        // This stops a program of the same user from reading the proxy's memory, environment and
        // descriptors.
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        drop_fault_handlers();
        let mut changes = signal(SignalKind::child())?;
        let init = Rc::new(Self {
            children: RefCell::default(),
            child_changed: Notify::new(),
            was_killed: Cell::new(false),
            grace: Mutex::default(),
        });
        let reaper = init.clone();
        actix::spawn(async move {
            while changes.recv().await.is_some() {
                reaper.reap();
                reaper.child_changed.notify_waiters();
            }
        });
        Ok(init)
    }

    /// Call before the next `await` after the spawn, or the child may be reaped as an orphan.
    fn adopt(&self, child: &std::process::Child) -> ExitWatch {
        self.children.borrow_mut().entry(Pid::from_child(child)).or_default().clone()
    }

    /// Reaps the processes that have exited, and returns whether any is left.
    pub(crate) fn reap(&self) -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    if let Some(exit_watch) = self.children.borrow_mut().remove(&pid) {
                        let exit = Exit::from(status);
                        // A shell reports its child's signal as a status above 128.
                        self.was_killed.update(|was_killed| was_killed || exit.code() > 128);
                        exit_watch.end(exit);
                    }
                }
                Ok(None) => return true,
                Err(Errno::INTR) => {}
                Err(_) => return false,
            }
        }
    }

    /// Whether a process that the proxy started has ended by a signal since `forget_kills`.
    pub(crate) fn was_killed(&self) -> bool {
        self.was_killed.get()
    }

    pub(crate) fn forget_kills(&self) {
        self.was_killed.set(false);
    }

    /// Whether any thread is running, or waits for the processor or the disk.
    pub(crate) fn is_running(&self) -> bool {
        // A program that has just answered needs the processor for a moment to go back to sleep.
        std::thread::yield_now();
        any_thread(b"RD", |_| false).unwrap_or(false)
    }

    /// Kills every other process, and waits until they are gone. It first waits for any grace period
    /// after SIGTERM to end: a wrapper exits at once, while its child may still be saving a login.
    pub(crate) async fn kill_all(&self) {
        drop(self.grace.lock().await);
        self.signal_until(Signal::KILL, || !self.reap()).await;
    }

    /// Sends every other process SIGTERM, frozen or not, and kills those that do not exit in time.
    pub(crate) async fn end_all(&self) {
        let grace = self.grace.lock().await;
        self.signal_all(Signal::TERM);
        self.thaw();
        let ended = async {
            while self.reap() {
                self.child_changed.notified().await;
            }
        };
        timeout(TERMINATE_TIMEOUT, ended).await.ok();
        drop(grace);
        self.kill_all().await;
    }

    /// Sends SIGTERM to a command and to all that it has started, and kills those that do not exit in
    /// time. Other processes go on.
    pub(crate) async fn end_family(&self, command: &ExitWatch) {
        self.signal_family(command, Signal::TERM).await;
    }

    /// Like `end_family`, but with SIGHUP, as when a terminal closes. An interactive shell ignores
    /// SIGTERM.
    pub(crate) async fn hang_up(&self, command: &ExitWatch) {
        self.signal_family(command, Signal::HUP).await;
    }

    async fn signal_family(&self, command: &ExitWatch, first: Signal) {
        let is_command = |(_, it): &(&Pid, &ExitWatch)| it.0.same_channel(&command.0);
        let id = self.children.borrow().iter().find(is_command).map(|(id, _)| *id);
        let Some(family) = id.and_then(Family::of) else { return };
        let members = || family.members(self.children.borrow().keys().copied());
        let signal = |signal| {
            for id in members() {
                process::kill_process(id, signal).ok();
            }
        };
        signal(first);
        let start = Instant::now();
        while !members().is_empty() && start.elapsed() < TERMINATE_TIMEOUT + SIGNAL_TIMEOUT {
            if start.elapsed() >= TERMINATE_TIMEOUT {
                signal(Signal::KILL);
            }
            timeout(Duration::from_millis(20), self.child_changed.notified()).await.ok();
        }
    }

    /// Stops every other process, and waits until each of their threads has stopped.
    pub(crate) async fn freeze(&self) {
        // A thread in state D stays in it while it waits for a stopped child of `vfork`. It stops
        // when it leaves the kernel, so it runs none of the program's code either.
        let all_are_still = || any_thread(b"RS", is_stopped_child).is_ok_and(|any| !any);
        self.signal_until(Signal::STOP, all_are_still).await;
    }

    pub(crate) fn thaw(&self) {
        self.signal_all(Signal::CONT);
    }

    async fn signal_until(&self, signal: Signal, done: impl Fn() -> bool) {
        let deadline = Instant::now() + SIGNAL_TIMEOUT;
        while self.signal_all(signal) && Instant::now() < deadline {
            // A process needs the processor to act on a signal, and then takes microseconds.
            for _ in 0..3 {
                std::thread::yield_now();
                if done() {
                    return;
                }
            }
            // Only direct children send SIGCHLD when they stop, so poll as well.
            timeout(Duration::from_millis(1), self.child_changed.notified()).await.ok();
        }
    }

    /// `kill(-1, signal)`. Says whether there was any process to signal.
    fn signal_all(&self, signal: Signal) -> bool {
        process::kill_process_group(Pid::INIT, signal).is_ok()
    }
}

/// Removes Rust's handlers for SIGSEGV and SIGBUS. They run on a small stack, which the program
/// could overflow by sending many of those signals.
#[expect(unsafe_code)]
fn drop_fault_handlers() {
    for fault in [libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: the default action runs no code here. A real fault still ends the process.
        unsafe { libc::signal(fault, libc::SIG_DFL) };
    }
}

/// Whether a thread of another process, unless `skips` picks that process, is in one of `states`.
fn any_thread(states: &[u8], skips: fn(Pid) -> bool) -> io::Result<bool> {
    for process in fs::read_dir("/proc")? {
        let process = process?;
        let pid = process.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if pid.is_none_or(|pid| pid.is_init() || skips(pid)) {
            continue;
        }
        // A process or thread that cannot be read has exited in the meantime.
        for thread in fs::read_dir(process.path().join("task")).into_iter().flatten().flatten() {
            // The state comes after the id and a short name, so 64 bytes include it. Only numbers
            // come after the state.
            let mut start = [0; 64];
            let read =
                File::open(thread.path().join("stat")).and_then(|mut it| it.read(&mut start));
            if read.is_ok_and(|length| is_in(states, &start[..length])) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The kernel reports a child once all its threads have stopped, so they need not be read one by
/// one.
fn is_stopped_child(pid: Pid) -> bool {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    matches!(process::waitid(WaitId::Pid(pid), options), Ok(Some(_)))
}

/// Reads the state in a `stat` file, which follows a name that may hold anything.
fn is_in(states: &[u8], stat: &[u8]) -> bool {
    let after_name = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    after_name.get(1).is_some_and(|state| states.contains(state))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_cannot_pass_for_stopped_by_its_name() {
        assert!(is_in(b"RS", b"7 (a) T (b) R 1 7"));
        assert!(!is_in(b"RS", b"7 (a) R (b) T 1 7"));
    }
}
