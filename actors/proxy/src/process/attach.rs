//! Starts an operator's command, on pipes or on a terminal.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use purser_wire::payload::exec::Size;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::net::unix::pipe::{Receiver, Sender};

use super::{ExitWatch, Launch, LaunchError};

/// The proxy's ends of a command's standard streams.
pub(crate) struct Attached {
    pub(crate) stdin: Sender,
    pub(crate) stdout: Receiver,
    /// `None` on a terminal, which gets both outputs.
    pub(crate) stderr: Option<Receiver>,
    pub(crate) terminal: Option<OwnedFd>,
}

/// With the usual 64 KiB, a large copy spends much of its time switching between processes.
const PIPE_SIZE: usize = 512 << 10;

impl Launch {
    /// With a `size`, the command gets a terminal.
    pub(crate) fn start_attached(
        &self,
        variables: &[(String, String)],
        size: Option<Size>,
    ) -> Result<(ExitWatch, Attached), LaunchError> {
        let mut command = self.confined_command(variables);
        let attached = match size {
            Some(size) => self.attach_terminal(&mut command, size),
            None => self.attach_pipes(&mut command),
        };
        let start = || {
            let attached = attached?;
            Ok((self.init.adopt(&command.spawn()?), attached))
        };
        start().map_err(|error| self.start_error(error))
    }

    fn attach_pipes(&self, command: &mut Command) -> io::Result<Attached> {
        let ((its_stdin, stdin), (stdout, its_stdout), (stderr, its_stderr)) =
            (self.pipe()?, self.pipe()?, self.pipe()?);
        for pipe in [stdin.as_fd(), stdout.as_fd()] {
            // The user's quota of pipe memory may be used up.
            rustix::pipe::fcntl_setpipe_size(pipe, PIPE_SIZE).ok();
        }
        command.stdin(its_stdin).stdout(its_stdout).stderr(its_stderr);
        Ok(Attached {
            stdin: Sender::from_owned_fd(stdin.into())?,
            stdout: Receiver::from_owned_fd(stdout.into())?,
            stderr: Some(Receiver::from_owned_fd(stderr.into())?),
            terminal: None,
        })
    }

    #[expect(unsafe_code)]
    fn attach_terminal(&self, command: &mut Command, size: Size) -> io::Result<Attached> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = openpt(flags)?;
        unlockpt(&ours)?;
        resize(&ours, size)?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        let its = ioctl_tiocgptpeer(&ours, flags)?;
        self.owner.give(&its)?;
        command.stdin(its.try_clone()?).stdout(its.try_clone()?).stderr(its.try_clone()?);
        // SAFETY: this makes one system call. It runs after the confinement, which starts a session.
        unsafe { command.pre_exec(move || Ok(rustix::process::ioctl_tiocsctty(&its)?)) };
        // These two types read and write any descriptor that does not block.
        Ok(Attached {
            stdin: Sender::from_owned_fd_unchecked(ours.try_clone()?)?,
            stdout: Receiver::from_owned_fd_unchecked(ours.try_clone()?)?,
            stderr: None,
            terminal: Some(ours),
        })
    }
}

pub(crate) fn resize(terminal: impl AsFd, Size { rows, columns }: Size) -> io::Result<()> {
    Ok(tcsetwinsize(
        terminal,
        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}
