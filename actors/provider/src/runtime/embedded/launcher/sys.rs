//! The system calls that have no safe wrapper. Most rely on the launcher having one thread.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, getppid, kill_process, set_parent_process_death_signal,
    waitpid,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::tree::Owner;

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
    // SAFETY: unsharing is unsound only for the table of descriptors, which no caller names.
    Ok(unsafe { unshare_unsafe(namespaces) }?)
}

/// Returns the child's id, and in the child `None`.
pub(super) fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: there is no other thread, which might hold a lock.
    check(unsafe { libc::fork() }).map(Pid::from_raw)
}

/// Whether the kernel keeps this process's ended children until they are waited for.
pub(super) fn keep_zombies(keeps: bool) {
    // SAFETY: neither action runs any code.
    unsafe { libc::signal(libc::SIGCHLD, if keeps { libc::SIG_DFL } else { libc::SIG_IGN }) };
}

/// A child that does nothing until it is dropped. It shares this process's memory and descriptors,
/// which makes it cheap, and sound beside other threads.
pub(super) struct Sleeper {
    pid: Pid,
    _stack: Vec<u128>,
}

impl Sleeper {
    pub(super) fn in_new_user_namespace() -> io::Result<Self> {
        extern "C" fn sleep(parent: *mut libc::c_void) -> libc::c_int {
            let is_awaited = set_parent_process_death_signal(Some(Signal::KILL)).is_ok()
                && Pid::as_raw(getppid()) as usize == parent.addr();
            if is_awaited {
                rustix::event::pause();
            }
            0
        }
        let mut stack = Vec::<u128>::with_capacity(4096);
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end.cast();
        let parent = std::ptr::without_provenance_mut(getpid().as_raw_nonzero().get() as usize);
        let flags = libc::CLONE_NEWUSER | libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;
        // SAFETY: the child only makes system calls, and its stack is freed after it has ended.
        let pid = check(unsafe { libc::clone(sleep, top, flags, parent) })?;
        Ok(Self { pid: Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?, _stack: stack })
    }

    pub(super) fn pid(&self) -> Pid {
        self.pid
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        let _ = kill_process(self.pid, Signal::KILL);
        let _ = retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()));
    }
}

/// Makes `owner` this thread's user and group for files, and says whether that worked.
pub(super) fn set_file_ids(Owner { uid, gid }: Owner) -> bool {
    let (uid, gid) = (uid.as_raw(), gid.as_raw());
    // SAFETY: they take no pointer. Each returns the former id, and cannot report an error.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        (libc::setfsuid(uid).cast_unsigned(), libc::setfsgid(gid).cast_unsigned()) == (uid, gid)
    }
}

/// Locks one byte until `file` is closed. `false` if another open file has locked it.
pub(super) fn try_lock_byte(file: &File, offset: u32) -> io::Result<bool> {
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    let lock = libc::flock { l_type, l_whence, l_start: offset.into(), l_len: 1, l_pid: 0 };
    // SAFETY: this command reads one `flock`.
    match check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) }) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        locked => locked.map(|_| true),
    }
}

/// Points standard error at `file`.
pub(super) fn set_stderr(file: OwnedFd) -> io::Result<()> {
    // SAFETY: both are open, and no Rust value owns a standard stream's descriptor.
    check(unsafe { libc::dup2(file.as_raw_fd(), libc::STDERR_FILENO) }).map(drop)
}

/// Returns standard input's descriptor, and points the stream at standard output's file.
pub(super) fn take_stdin() -> io::Result<OwnedFd> {
    let taken = io::stdin().as_fd().try_clone_to_owned()?;
    // SAFETY: as above.
    check(unsafe { libc::dup2(libc::STDOUT_FILENO, libc::STDIN_FILENO) }).map(|_| taken)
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
    set_attributes(mount, flags, 0, recursive)
}

/// Has a detached mount show its files' owners as the ids of a user namespace.
pub(super) fn map_mount(mount: impl AsFd, users: &OwnedFd, recursive: bool) -> io::Result<()> {
    set_attributes(mount, libc::MOUNT_ATTR_IDMAP, users.as_raw_fd() as u64, recursive)
}

fn set_attributes(mount: impl AsFd, flags: u64, userns_fd: u64, recursive: bool) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set: flags, attr_clr: 0, propagation: 0, userns_fd };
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

/// One instruction of a classic BPF program.
pub(super) fn step(code: u32, k: u32, skipped_if_false: u8) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt: 0, jf: skipped_if_false, k }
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

/// Adds a seccomp filter to this process.
pub(super) fn add_filter(code: &mut [libc::sock_filter]) -> io::Result<()> {
    seccomp(code, 0).map(drop)
}

/// Like `add_filter`, for a filter that hands calls to the listener that this returns.
pub(super) fn add_filter_with_listener(code: &mut [libc::sock_filter]) -> io::Result<OwnedFd> {
    let listener = seccomp(code, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?;
    // SAFETY: the kernel has just opened it for us.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as RawFd) })
}

fn seccomp(code: &mut [libc::sock_filter], flags: libc::c_ulong) -> io::Result<libc::c_long> {
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    let action = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the kernel only reads the program and its code, which outlive the call.
    check(unsafe { libc::syscall(libc::SYS_seccomp, action, flags, &raw const program) })
}

/// Waits for a system call that a filter has handed over.
pub(super) fn receive_call(listener: &OwnedFd) -> io::Result<libc::seccomp_notif> {
    // SAFETY: all zeroes is a valid `seccomp_notif`, and this request writes one.
    unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        check(libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call))?;
        Ok(call)
    }
}

/// Fails unless the caller still waits.
pub(super) fn check_call(listener: &OwnedFd, id: u64) -> io::Result<()> {
    let request = libc::SECCOMP_IOCTL_NOTIF_ID_VALID;
    // SAFETY: this request reads one `u64`.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw const id) }).map(drop)
}

/// Does nothing if the caller no longer waits.
pub(super) fn answer_call(listener: &OwnedFd, id: u64, result: io::Result<()>) {
    let error = result.err().map_or(0, |error| -error.raw_os_error().unwrap_or(libc::EPERM));
    let answer = libc::seccomp_notif_resp { id, val: 0, error, flags: 0 };
    // SAFETY: this request reads one `seccomp_notif_resp`.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) };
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
