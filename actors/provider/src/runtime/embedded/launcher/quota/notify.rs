//! Tells the launcher that something in a folder was written.
//!
//! It uses dnotify. inotify would do the same, but its instances and watches are limited for each
//! user, so containers would use them up for each other and for the user's own programs.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags, openat};

/// `DN_MODIFY`, `DN_CREATE`, `DN_DELETE`, `DN_ATTRIB` and `DN_MULTISHOT` of `linux/fcntl.h`.
const EVENTS: libc::c_ulong = 0x2 | 0x4 | 0x8 | 0x20 | 0x8000_0000;

/// Becomes readable after a change in any watched folder. The kernel reports a change with SIGIO.
pub(super) struct Changes(OwnedFd);

impl Changes {
    /// Call it after the container's fork, which would inherit the blocked signal.
    pub(super) fn listen() -> io::Result<Self> {
        // SAFETY: all zeroes is the empty set, and each call gets a valid pointer to that set.
        let fd = unsafe {
            let mut signals = std::mem::zeroed();
            libc::sigaddset(&raw mut signals, libc::SIGIO);
            libc::sigprocmask(libc::SIG_BLOCK, &raw const signals, std::ptr::null_mut());
            libc::signalfd(-1, &raw const signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK)
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Watches the folder's own entries until the result is closed. `None` if it cannot.
    pub(super) fn watch(&self, folder: BorrowedFd) -> Option<OwnedFd> {
        // It is opened again, since closing any duplicate of a descriptor ends its watch.
        let own = openat(folder, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok()?;
        // SAFETY: this command takes a number, and SIGIO is blocked.
        (unsafe { libc::fcntl(own.as_raw_fd(), libc::F_NOTIFY, EVENTS) } == 0).then_some(own)
    }

    /// Whether there was a change since the last call.
    pub(super) fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; size_of::<libc::signalfd_siginfo>()]).is_ok()
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
