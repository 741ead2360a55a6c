//! Commands that a test starts, and the host's view of any process.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{assert_says, wait_for, wait_until};

/// A running command whose output can be read at any time. Dropping it kills the command.
#[must_use]
pub(crate) struct Running {
    line: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    #[track_caller]
    pub(crate) fn spawn(mut command: Command) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command.stdin(Stdio::piped());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let child =
            command.spawn().unwrap_or_else(|error| panic!("{line}: {error}; run tests/run"));
        Self { line, child, stdout, stderr }
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn process(&self) -> Process {
        Process::of(self.child.id()).expect("it has not been waited for")
    }

    pub(crate) fn write(&mut self, text: &str) {
        self.child.stdin.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub(crate) fn input(mut self, text: &str) -> Self {
        self.write(text);
        self
    }

    pub(crate) fn end_input(mut self) -> Self {
        self.child.stdin = None;
        self
    }

    pub(crate) fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into()
    }

    pub(crate) fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into()
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Closes the command's input, and waits for it to exit.
    #[track_caller]
    pub(crate) fn wait(&mut self) -> ExitStatus {
        self.child.stdin = None;
        wait_for(&self.line, || self.child.try_wait().unwrap())
    }

    /// Waits for the command to succeed, and returns its standard output without the final newline.
    #[track_caller]
    pub(crate) fn ok(mut self) -> String {
        self.exits_with(0);
        let output = self.stdout();
        output.strip_suffix('\n').unwrap_or(&output).to_owned()
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Waits for the command to fail with one error that contains all of `parts`, and returns its
    /// standard error.
    #[track_caller]
    pub(crate) fn fails(mut self, status: i32, parts: &[&str]) -> String {
        self.exits_with(status);
        let error = self.stderr();
        assert_says(&error, parts);
        assert_eq!(error.lines().filter(|line| line.starts_with("error:")).count(), 1, "{error}");
        error
    }

    #[track_caller]
    fn exits_with(&mut self, expected: i32) {
        let status = self.wait().code();
        assert_eq!(status, Some(expected), "{}\n{}{}", self.line, self.stdout(), self.stderr());
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// Writes an executable script, using a child process. If this process opened the file for writing,
/// a concurrent test's fork could inherit the descriptor, and running the script would fail with
/// ETXTBSY.
pub(crate) fn install_script(path: &Path, script: &str) {
    let mut install = Command::new("sh");
    install.args(["-ec", r#"mkdir -p "${0%/*}"; cat >"$0"; chmod 755 "$0""#]).arg(path);
    Running::spawn(install).input(&format!("#!/bin/sh\n{script}\n")).ok();
}

/// A process. Its start time distinguishes it from a later process with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process {
    pid: u32,
    started: u64,
}

struct Stat {
    state: char,
    parent: u32,
    started: u64,
}

fn stat(pid: u32) -> Option<Stat> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
    let (state, parent) = (fields[0].parse().ok()?, fields[1].parse().ok()?);
    Some(Stat { state, parent, started: fields[19].parse().ok()? })
}

impl Process {
    pub(crate) fn of(pid: u32) -> Option<Self> {
        Some(Self { pid, started: stat(pid)?.started })
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        entries.filter_map(|entry| Self::of(entry.file_name().to_str()?.parse().ok()?))
    }

    /// Reads one of the process's files in `/proc`. The result is empty once the process is gone.
    pub(crate) fn file(self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }

    pub(crate) fn path(self, name: &str) -> String {
        format!("/proc/{}/{name}", self.pid)
    }

    pub(crate) fn is_alive(self) -> bool {
        stat(self.pid).is_some_and(|now| now.started == self.started && now.state != 'Z')
    }

    pub(crate) fn parent(self) -> Option<Self> {
        Self::of(stat(self.pid)?.parent)
    }

    pub(crate) fn descriptors(self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().count()
    }

    /// Sets both its soft and its hard limit.
    pub(crate) fn limit_descriptors(self, count: u64) {
        let limit = Rlimit { current: Some(count), maximum: Some(count) };
        prlimit(Pid::from_raw(self.pid.cast_signed()), Resource::Nofile, limit).unwrap();
    }

    /// `false` if it had ended already.
    pub(crate) fn try_kill(self) -> bool {
        self.try_signal(Signal::KILL)
    }

    fn try_signal(self, signal: Signal) -> bool {
        let pid = Pid::from_raw(self.pid.cast_signed()).unwrap();
        self.is_alive() && kill_process(pid, signal).is_ok()
    }

    /// The process's descendants, with children before grandchildren.
    pub(crate) fn descendants(self) -> Vec<Self> {
        let all: Vec<_> = Self::all().filter_map(|it| Some((stat(it.pid)?.parent, it))).collect();
        let (mut family, mut next) = (vec![self], 0);
        while let Some(&Self { pid, .. }) = family.get(next) {
            family.extend(all.iter().filter(|(parent, _)| *parent == pid).map(|(_, child)| child));
            next += 1;
        }
        family.split_off(1)
    }

    #[track_caller]
    pub(crate) fn signal(self, signal: Signal) {
        assert!(self.try_signal(signal), "{self:?} has ended");
    }

    #[track_caller]
    pub(crate) fn kill(self) {
        self.signal(Signal::KILL);
        wait_until("a killed process to end", || !self.is_alive());
    }
}
