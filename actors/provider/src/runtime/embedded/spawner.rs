//! The daemon's side of the process that forks its launchers.
//!
//! Running the binary again for each launcher would take milliseconds, and leave each with its own
//! copy of the binary's relocated data.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream as StdUnixStream;
use std::process::Stdio;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Receiver;
use tokio::process::Command;

use super::message::SPAWNER;
use super::{descriptors, launcher};

/// Its process starts with the first launcher, and ends when this is dropped.
#[derive(Debug, Default)]
pub(super) struct Spawner(Mutex<Option<Arc<UnixStream>>>);

/// Our ends of a new launcher's descriptors.
pub(super) struct Spawned {
    pub(super) control: UnixStream,
    pub(super) link: UnixStream,
    /// It closes when the launcher and its container have ended.
    pub(super) stderr: Receiver,
}

impl Spawner {
    pub(super) async fn spawn(&self) -> io::Result<Spawned> {
        let (control, their_control) = socket_pair()?;
        let (link, their_link) = socket_pair()?;
        let (stderr, their_stderr) = io::pipe()?;
        let theirs = [their_control.as_fd(), their_link.as_fd(), their_stderr.as_fd()];
        match self.ask(&theirs).await {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => self.ask(&theirs).await,
            asked => asked,
        }?;
        Ok(Spawned { control, link, stderr: Receiver::from_owned_fd(stderr.into())? })
    }

    /// If the process was killed, this fails, and the next call starts another.
    async fn ask(&self, theirs: &[BorrowedFd<'_>]) -> io::Result<()> {
        let socket = match &mut *self.0.lock() {
            Some(socket) => socket.clone(),
            unstarted => unstarted.insert(start()?.into()).clone(),
        };
        let send = || descriptors::send(&*socket, &[0], theirs);
        let sent = match send() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                socket.async_io(Interest::WRITABLE, send).await
            }
            sent => sent,
        };
        sent.inspect_err(|_| drop(self.0.lock().take_if(|it| Arc::ptr_eq(it, &socket))))
    }
}

fn start() -> io::Result<UnixStream> {
    let (ours, theirs) = socket_pair()?;
    // This path still leads to the running binary after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(SPAWNER).env_clear().process_group(0);
    command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
    launcher::with_right_to_map(|| command.spawn()).map(|_| ours)
}

fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = StdUnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}
