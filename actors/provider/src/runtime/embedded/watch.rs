//! The daemon's side of a launcher.

use std::os::fd::OwnedFd;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use purser_wire::Link;
use purser_wire::payload::Failure;
use purser_wire::payload::run::{Bound, Exit};
use purser_wire::payload::sandbox::Ceiling;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::unix::pipe::Receiver;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::{Instrument, warn, warn_span};

use super::cgroup::Cgroup;
use super::error::{Doing, Error};
use super::message::{self, LaunchRequest, Report};
use super::sockets;
use super::spawner::{Spawned, Spawner};
use crate::runtime::{Handle, Sockets, Started};

/// How much of the end of the proxy's standard error is kept.
const TAIL: usize = 2048;

const KILLED: Exit = Exit::Signal(Signal::KILL.as_raw());

/// Starts a launcher and waits until its container runs.
pub(super) async fn launch(
    spawner: &Spawner,
    request: LaunchRequest,
    unenforced: Vec<Ceiling>,
) -> Result<Started, Failure> {
    let line = message::line(&request).doing("describe the container")?;
    let Spawned { control, link, stderr } =
        spawner.spawn().await.doing("start the container's launcher")?;
    let (reports, mut control) = control.into_split();
    let (started, has_started) = oneshot::channel();
    let reports = BufReader::with_capacity(256, reports).lines();
    let (overfills, overfull) = oneshot::channel();
    let name = request.spec.sandbox.name;
    let span = warn_span!("launcher", actor = "container", run = request.spec.run, name);
    let watcher =
        tokio::spawn(watch(stderr, reports, request.cgroup, overfills, started).instrument(span));

    // A write fails only if the launcher has died, which the watcher reports with the reason.
    let _ = control.write_all(&line).await;
    let pid = has_started.await.map_err(|_| Error::LauncherDied("Purser is stopping".into()))??;
    let _ = control.write_all(b"\n").await;

    let sockets = sockets::receive(&link).doing("take the container's sockets")?;
    let handle = Box::new(Running {
        control: Some(control),
        watcher: Some(watcher),
        sockets,
        overfull: Some(overfull),
    });
    let link = Link::socket(link).doing("open the container's link")?;
    Ok(Started { link, pid: Some(pid), unenforced, handle })
}

struct Running {
    /// Dropping it makes the launcher kill the container.
    control: Option<OwnedWriteHalf>,
    watcher: Option<JoinHandle<Exit>>,
    sockets: Sockets,
    overfull: Option<oneshot::Receiver<Bound>>,
}

impl Handle for Running {
    fn ended(&mut self) -> LocalBoxFuture<'static, Exit> {
        let watcher = self.watcher.take();
        async move { watcher?.await.ok() }.map(|exit| exit.unwrap_or(KILLED)).boxed_local()
    }

    fn overfull(&mut self) -> LocalBoxFuture<'static, Option<Bound>> {
        let overfull = self.overfull.take();
        async { overfull?.await.ok() }.boxed_local()
    }

    fn has_egress(&self) -> bool {
        true
    }

    fn sockets(&mut self) -> Sockets {
        std::mem::take(&mut self.sockets)
    }

    fn kill(&mut self) {
        self.control = None;
    }
}

/// Waits for a launcher to end, and cleans up if it dies. It is a task of its own, so that it runs
/// even if the caller is gone.
async fn watch(
    stderr: Receiver,
    mut reports: Lines<BufReader<OwnedReadHalf>>,
    cgroup: Cgroup,
    overfills: oneshot::Sender<Bound>,
    started: oneshot::Sender<Result<u32, Failure>>,
) -> Exit {
    let output = tokio::spawn(tail(stderr));
    let mut next = async || serde_json::from_str(&reports.next_line().await.ok()??).ok();
    let finish = async |has_reported: bool| {
        if !has_reported {
            let _ = spawn_blocking(move || cgroup.destroy()).await;
        }
        output.await.unwrap_or_default()
    };

    let first = next().await;
    let Some(Report::Started { pid, warnings }) = first else {
        let output = finish(first.is_some()).await;
        let _ = started.send(Err(match first {
            Some(Report::Failed(failure)) => failure,
            _ if output.is_empty() => Error::LauncherDied("it was killed".into()).into(),
            _ => Error::LauncherDied(output).into(),
        }));
        return KILLED;
    };
    for warning in warnings {
        warn!("{warning}");
    }
    // The launcher does not reap PID 1 before we answer, so this pid cannot have been reused.
    let init =
        Pid::from_raw(pid.cast_signed()).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let _ = started.send(Ok(pid));

    let (mut last, mut passed) = (next().await, None);
    if let Some(Report::Overfull { bound, why }) = last {
        warn!("the container is stopped, since {why}");
        let _ = overfills.send(bound);
        (last, passed) = (next().await, Some(bound));
    }
    let exit = match last {
        Some(Report::Ended(exit)) => passed.map_or(exit, Exit::Overfull),
        Some(Report::Failed(ref failure)) => {
            warn!("the container is killed: {failure}");
            KILLED
        }
        _ => {
            warn!("the launcher died, so its container is killed");
            if let Some(init) = init {
                let _ = spawn_blocking(move || kill_and_wait(&init)).await;
            }
            KILLED
        }
    };
    let output = finish(last.is_some()).await;
    if exit != Exit::Status(0) && !output.is_empty() {
        warn!(?output, "the proxy {exit}");
    }
    exit
}

/// A namespace's PID 1 is the last of its processes to end.
fn kill_and_wait(init: &OwnedFd) -> rustix::io::Result<()> {
    pidfd_send_signal(init, Signal::KILL)?;
    retry_on_intr(|| poll(&mut [PollFd::new(init, PollFlags::IN)], None)).map(drop)
}

async fn tail(mut stderr: Receiver) -> String {
    let mut tail = Vec::new();
    while let Ok(1..) = stderr.read_buf(&mut tail).await {
        tail.drain(..tail.len().saturating_sub(TAIL));
    }
    String::from_utf8_lossy(&tail).trim().to_owned()
}
