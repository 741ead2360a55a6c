//! A running container, as its launcher sees it.

use std::fs;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::exit;

use purser_wire::Allocator;
use purser_wire::payload::run::Exit;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};

use super::fuse::Mounter;
use super::ids::Ids;
use super::quota::Quotas;
use super::{set_id, sys};
use crate::runtime::embedded::cgroup::OpenCgroup;
use crate::runtime::embedded::message::Report;
use crate::runtime::exit_of_proxy;

/// Dropping it kills the container, and waits until every process is gone.
pub(super) struct Running {
    pub(super) init: Child,
    pub(super) mounter: Option<Mounter>,
    /// The listener of the filter in [`set_id`].
    pub(super) chmods: Option<OwnedFd>,
    pub(super) ids: Ids,
    pub(super) quotas: Quotas,
}

impl Running {
    /// Waits until the container ends, or kills it when the daemon closes the control socket.
    pub(super) fn supervise(
        mut self,
        mut control: &UnixStream,
        cgroup: &OpenCgroup,
        report: &dyn Fn(Report),
    ) -> io::Result<Exit> {
        let mut _chmod_server = None;
        let is_wanted = control.read_exact(&mut [0]).is_ok();
        Allocator::trim_the_heap();
        while is_wanted && !self.has_to_end(control, report)? {
            self.mounter = match self.mounter.take() {
                Some(mounter) if !events(&mounter).is_empty() => mounter.serve_one(&self.init),
                idle => idle,
            };
            if let Some(listener) = self.chmods.take_if(|it| !events(it).is_empty())
                && events(&listener).contains(PollFlags::IN)
            {
                _chmod_server = self.serve_chmods(listener, cgroup).ok();
            }
        }
        // An exiting process has an empty `cmdline` before its link closes. That tells a proxy
        // that died first from one that we kill now.
        let command = fs::read(format!("/proc/{}/cmdline", self.init.pid())).unwrap_or_default();
        let ended_by_itself = command.is_empty();

        let exit = self.init.kill_and_reap()?;
        self.quotas.settle()?;
        let was_killed = exit == Exit::Signal(Signal::KILL.as_raw());
        let out_of_memory = was_killed && ended_by_itself && cgroup.ran_out_of_memory();
        Ok(if out_of_memory { Exit::OutOfMemory } else { exit })
    }

    /// Waits until there is something to do, and says whether that is the container's end.
    fn has_to_end(&mut self, control: &UnixStream, report: &dyn Fn(Report)) -> io::Result<bool> {
        let requests =
            self.mounter.iter().map(AsFd::as_fd).chain(self.chmods.iter().map(AsFd::as_fd));
        let watched = [control.as_fd(), self.init.as_fd()].into_iter().chain(requests);
        Ok(self.quotas.wait(&Vec::from_iter(watched), self.init.pid(), report)? < 2)
    }

    /// Forks the server for `chmod` calls with a set-id bit. Few containers make such a call, so
    /// the server starts only at the first.
    fn serve_chmods(&mut self, listener: OwnedFd, cgroup: &OpenCgroup) -> io::Result<Child> {
        if let Some(server) = sys::fork()? {
            return Child::adopt(server);
        }
        self.mounter = None;
        if cgroup.enter().is_ok() {
            let _ = set_id::serve(listener, &self.init, self.ids.namespace());
        }
        exit(1)
    }
}

/// The poll events of `file`, without waiting.
fn events(file: impl AsFd) -> PollFlags {
    let mut watched = [PollFd::new(&file, PollFlags::IN)];
    let _ = poll(&mut watched, Some(&Timespec::default()));
    watched[0].revents()
}

/// A child of the launcher. Dropping it kills the child, and waits until it is gone.
pub(super) struct Child {
    pid: Pid,
    process: OwnedFd,
}

impl Child {
    pub(super) fn adopt(pid: Pid) -> io::Result<Self> {
        Ok(Self { pid, process: pidfd_open(pid, PidfdFlags::empty())? })
    }

    pub(super) fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().cast_unsigned()
    }

    /// The kernel ends the namespace's other processes before it lets PID 1 be reaped.
    fn kill_and_reap(&self) -> io::Result<Exit> {
        pidfd_send_signal(&self.process, Signal::KILL)?;
        let wait = || waitid(WaitId::PidFd(self.process.as_fd()), WaitIdOptions::EXITED);
        let status = retry_on_intr(wait)?.ok_or(io::ErrorKind::WouldBlock)?;
        Ok(match (status.exit_status(), status.terminating_signal()) {
            (Some(status), _) => exit_of_proxy(status),
            (None, signal) => Exit::Signal(signal.unwrap_or_default()),
        })
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // This fails, harmlessly, once it has been reaped.
        let _ = self.kill_and_reap();
    }
}
