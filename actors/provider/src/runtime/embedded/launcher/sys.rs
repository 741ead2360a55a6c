//! The system calls that have no safe wrapper. They rely on the launcher having one thread.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Above the descriptors that the proxy inherits.
pub(super) const FIRST_PRIVATE_FD: RawFd = 10;

const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;

/// `struct loop_config` of `linux/loop.h`, with only the members that we set.
#[repr(C, align(8))]
struct LoopConfig {
    fd: RawFd,
    before_flags: [u8; 56],
    flags: u32,
    after_flags: [u8; 240],
}

fn check<T: Into<i64> + Copy>(result: T) -> io::Result<T> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

pub(super) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: unsharing is unsound only for another thread's descriptors, and there is no other.
    Ok(unsafe { unshare_unsafe(namespaces) }?)
}

/// Returns a standard stream's descriptor, and points the stream at `null`.
pub(super) fn take_over(stream: impl AsFd, null: &File) -> io::Result<OwnedFd> {
    let taken = fcntl_dupfd_cloexec(&stream, FIRST_PRIVATE_FD)?;
    // SAFETY: both are open, and no Rust value owns a standard stream's descriptor.
    check(unsafe { libc::dup2(null.as_raw_fd(), stream.as_fd().as_raw_fd()) })?;
    Ok(taken)
}

/// Has the next program inherit `fd` as `number`. Only `exec` or an exit may follow.
pub(super) fn pass_to_exec(fd: RawFd, number: RawFd) -> io::Result<()> {
    // SAFETY: whatever owned `number` is not used again.
    check(unsafe { libc::dup2(fd, number) }).map(drop)
}

/// A service manager signals all of a unit's processes, and the daemon must get to stop its
/// containers in order.
pub(super) fn ignore_stop_signals() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Adds `MOUNT_ATTR_*` flags to a mount, and with `recursive` to every mount below it.
pub(super) fn restrict_mount(mount: impl AsFd, flags: u64, recursive: bool) -> io::Result<()> {
    let attributes =
        libc::mount_attr { attr_set: flags, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let how = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_fd().as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the kernel only reads the path and the attributes, which outlive the call.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), how, &raw const attributes, size)
    };
    check(result).map(drop)
}

pub(super) fn raise_loopback() -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    // SAFETY: this request reads one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request) })
        .map(drop)
}

/// Has the kernel drop each of the socket's packets for which this classic BPF program returns 0.
pub(super) fn attach_filter(socket: impl AsFd, code: &mut [libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    let (fd, size) = (socket.as_fd().as_raw_fd(), size_of_val(&program) as libc::socklen_t);
    let program = (&raw const program).cast();
    // SAFETY: the kernel only reads the program and its code, which outlive the call.
    check(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, program, size) })
        .map(drop)
}

/// The number of a loop device that was free just now.
pub(super) fn free_loop_device(control: &File) -> io::Result<i32> {
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })
}

/// Backs `device` with `file` until the device's last user is gone.
pub(super) fn attach_loop_device(device: &File, file: &File) -> io::Result<()> {
    let config = LoopConfig {
        fd: file.as_raw_fd(),
        before_flags: [0; _],
        flags: LO_FLAGS_AUTOCLEAR,
        after_flags: [0; _],
    };
    // SAFETY: this request reads one `loop_config`, whose size and layout `LoopConfig` has.
    check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) }).map(drop)
}
