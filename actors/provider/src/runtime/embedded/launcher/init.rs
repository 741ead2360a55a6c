//! The container's PID 1, as its parent sees it.

use std::fs;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use purser_wire::payload::run::Exit;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};

use super::fuse::Mounter;
use crate::runtime::embedded::cgroup::OpenCgroup;

/// Dropping it kills the container, and waits until every process is gone.
pub(super) struct Init {
    pid: Pid,
    process: OwnedFd,
}

impl Init {
    pub(super) fn adopt(pid: Pid) -> io::Result<Self> {
        Ok(Self { pid, process: pidfd_open(pid, PidfdFlags::empty())? })
    }

    pub(super) fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().cast_unsigned()
    }

    /// Waits until it ends, or kills it when the daemon closes the control socket.
    pub(super) fn supervise(
        self,
        mut control: &UnixStream,
        mounter: Option<Mounter>,
        cgroup: &OpenCgroup,
    ) -> io::Result<Exit> {
        if control.read_exact(&mut [0]).is_ok() {
            let ends = [control.as_fd(), self.process.as_fd()];
            if let Some(mounter) = mounter {
                mounter.serve(&self, |requests| {
                    Ok(first_ready(&[ends[0], ends[1], requests])? == 2)
                })?;
            }
            first_ready(&ends)?;
        }
        // An exiting process has an empty `cmdline` before its link closes. That tells a proxy
        // that died first from one that we kill now.
        let command = fs::read(format!("/proc/{}/cmdline", self.pid())).unwrap_or_default();
        let ended_by_itself = command.is_empty();

        let exit = self.kill_and_reap()?;
        let was_killed = exit == Exit::Signal(Signal::KILL.as_raw());
        let out_of_memory = was_killed && ended_by_itself && cgroup.ran_out_of_memory();
        Ok(if out_of_memory { Exit::OutOfMemory } else { exit })
    }

    /// The kernel ends the namespace's other processes before it lets PID 1 be reaped.
    fn kill_and_reap(&self) -> io::Result<Exit> {
        pidfd_send_signal(&self.process, Signal::KILL)?;
        let wait = || waitid(WaitId::PidFd(self.process.as_fd()), WaitIdOptions::EXITED);
        let status = retry_on_intr(wait)?.ok_or(io::ErrorKind::WouldBlock)?;
        Ok(match (status.exit_status(), status.terminating_signal()) {
            // How the proxy passes on its program's death by a signal.
            (Some(status @ 129..=192), _) => Exit::Signal(status - 128),
            (Some(status), _) => Exit::Status(status),
            (None, signal) => Exit::Signal(signal.unwrap_or_default()),
        })
    }
}

impl AsFd for Init {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }
}

/// Waits until one can be read, and returns the index of the first that can.
fn first_ready(watched: &[BorrowedFd]) -> io::Result<usize> {
    let mut watched = Vec::from_iter(watched.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
    retry_on_intr(|| poll(&mut watched, None))?;
    Ok(watched.iter().take_while(|fd| fd.revents().is_empty()).count())
}

impl Drop for Init {
    fn drop(&mut self) {
        // This fails, harmlessly, once it has been reaped.
        let _ = self.kill_and_reap();
    }
}
