//! Runs one of PostgreSQL's programs as a child of the daemon.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStderr, Command};

/// How much of the end of its standard error is kept, to say why it failed.
const TAIL: usize = 1 << 10;

/// How long to keep reading standard error after the exit. The program's children may hold the pipe
/// open.
const STDERR_WAIT: Duration = Duration::from_millis(100);

/// A child process. Dropping it sends SIGQUIT.
pub(super) struct Process {
    child: Child,
    stderr: ChildStderr,
    tail: Vec<u8>,
}

impl Process {
    pub(super) fn spawn(mut command: Command) -> io::Result<Self> {
        let program = command.as_std().get_program().display().to_string();
        let spawned =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| io::Error::other(format!("{program}: {error}")))?;
        let stderr = child.stderr.take().expect("it is piped");
        Ok(Self { child, stderr, tail: Vec::new() })
    }

    /// Runs a program that is meant to end.
    pub(super) async fn run(command: Command) -> io::Result<()> {
        let mut process = Self::spawn(command)?;
        let status = process.wait().await?;
        if status.success() { Ok(()) } else { Err(process.failure(status)) }
    }

    pub(super) async fn wait(&mut self) -> io::Result<ExitStatus> {
        let status = tokio::select! {
            status = self.child.wait() => status,
            () = keep_tail(&mut self.stderr, &mut self.tail) => self.child.wait().await,
        };
        tokio::time::timeout(STDERR_WAIT, keep_tail(&mut self.stderr, &mut self.tail)).await.ok();
        status
    }

    /// Does nothing once the child has been reaped, because its pid may have been reused.
    pub(super) fn signal(&self, signal: Signal) {
        if let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process(pid, signal).ok();
        }
    }

    pub(super) fn failure(&self, status: ExitStatus) -> io::Error {
        io::Error::other(format!("{} ({status})", String::from_utf8_lossy(&self.tail).trim()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::QUIT);
    }
}

async fn keep_tail(stderr: &mut ChildStderr, tail: &mut Vec<u8>) {
    let mut piece = [0; TAIL];
    while let Ok(length @ 1..) = stderr.read(&mut piece).await {
        tail.extend(&piece[..length]);
        tail.drain(..tail.len().saturating_sub(TAIL));
    }
}
