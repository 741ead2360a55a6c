//! Keeps a container from leaving a set-user-id or set-group-id program in a host's folder.
//!
//! Such a program gains nothing in the container, but on the host it would run as its owner, who
//! may be root. A seccomp filter cannot tell which file a `chmod` means, and refusing them all
//! would break `apt` and shared git repositories. So the filter hands each `chmod` with one of
//! these bits to a child of the launcher. The child makes the call with the caller's rights. It
//! drops the bits unless the target is a folder, or a file in the container's own root.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use libc::*;
use rustix::fs::{AtFlags, Gid, Mode, OFlags, ResolveFlags, StatxFlags, Uid};
use rustix::io::Errno;
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{
    CapabilitySet, CapabilitySets, ThreadNameSpaceType, capabilities, move_into_thread_name_spaces,
    set_capabilities, set_thread_groups,
};

use super::namespace;
use super::sys::{self, step};
use super::tree::{self, Owner};

const BITS: u32 = S_ISUID | S_ISGID;

/// `libc` names it only for some architectures. It has this number on all.
const FCHMODAT2: c_long = 452;

/// A system call, and the index of its argument that is the mode.
type Call = (c_long, u32);

#[cfg(target_arch = "x86_64")]
mod calls {
    use libc::*;
    pub(super) const CHMOD: &[super::Call] = &[(SYS_fchmod, 1), (SYS_fchmodat, 2), (SYS_chmod, 1)];
    pub(super) const CREATE: &[super::Call] = &[(SYS_mknodat, 2), (SYS_mknod, 1), (SYS_creat, 1)];
    pub(super) const OPEN: &[super::Call] = &[(SYS_openat, 3), (SYS_open, 2)];
}

#[cfg(not(target_arch = "x86_64"))]
mod calls {
    use libc::*;
    pub(super) const CHMOD: &[super::Call] = &[(SYS_fchmod, 1), (SYS_fchmodat, 2)];
    pub(super) const CREATE: &[super::Call] = &[(SYS_mknodat, 2)];
    pub(super) const OPEN: &[super::Call] = &[(SYS_openat, 3)];
}

/// Filters this process and its descendants, and returns the listener for their calls. A process can
/// have only one listener. If it has one already, the calls are refused instead.
pub(super) fn install() -> io::Result<Option<OwnedFd>> {
    match sys::add_filter_with_listener(&mut filter(SECCOMP_RET_USER_NOTIF)) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            sys::add_filter(&mut filter(refusal(EPERM))).map(|()| None)
        }
        listener => listener.map(Some),
    }
}

fn refusal(errno: c_int) -> u32 {
    SECCOMP_RET_ERRNO | errno.cast_unsigned()
}

/// The proxy's filter for programs refuses `openat2`, whose mode no filter can read, and the calls
/// of other architectures.
fn filter(at_chmod: u32) -> Vec<sock_filter> {
    // `seccomp_data` has the call's number at 0, and from 16 its arguments, the low half first.
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0);
    let has = |argument: u32, bits, skipped| {
        [load(16 + 8 * argument), step(BPF_JMP | BPF_JSET, bits, skipped)]
    };
    let allow = step(BPF_RET, SECCOMP_RET_ALLOW, 0);
    let mut program = vec![load(0)];
    let mut add = |&(number, mode): &Call, opens: bool, verdict| {
        let creates = (O_CREAT | (O_TMPFILE & !O_DIRECTORY)).cast_unsigned();
        let mut body =
            Vec::from_iter(opens.then(|| has(mode - 1, creates, 3)).into_iter().flatten());
        body.extend(has(mode, BITS, 1));
        body.extend([step(BPF_RET, verdict, 0), allow]);
        program.push(step(BPF_JMP | BPF_JEQ, number as u32, body.len() as u8));
        program.extend(body);
    };
    calls::OPEN.iter().for_each(|call| add(call, true, refusal(EPERM)));
    calls::CREATE.iter().for_each(|call| add(call, false, refusal(EPERM)));
    calls::CHMOD.iter().for_each(|call| add(call, false, at_chmod));
    // Libraries fall back to `fchmodat`.
    add(&(FCHMODAT2, 2), false, refusal(ENOSYS));
    program.push(allow);
    program
}

/// Answers the calls of one container.
struct Server {
    listener: OwnedFd,
    /// The host's `/proc`.
    processes: File,
    root_mount: u64,
}

/// Enters the container of `init`, whose user namespace is `users`, and serves it until killed.
pub(super) fn serve(listener: OwnedFd, init: impl AsFd, users: Option<&OwnedFd>) -> io::Result<()> {
    let processes = File::open("/proc")?;
    move_into_thread_name_spaces(init.as_fd(), ThreadNameSpaceType::MOUNT)?;
    users.map(namespace::enter).transpose()?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let root_mount = describe(File::open("/")?)?.stx_mnt_id;
    let server = Arc::new(Server { listener, processes, root_mount });
    loop {
        let call = match sys::receive_call(&server.listener) {
            // The caller was interrupted, or the container is ending.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Interrupted) => {
                continue;
            }
            call => call?,
        };
        // Each call gets a thread, because one on a live mount may wait for another that the proxy
        // makes.
        let shared = server.clone();
        let answer = move || sys::answer_call(&shared.listener, call.id, shared.chmod(&call));
        if let Err(error) = thread::Builder::new().spawn(answer) {
            sys::answer_call(&server.listener, call.id, Err(error));
        }
    }
}

impl Server {
    /// Makes the call. This thread permanently takes on the caller's rights to do so.
    fn chmod(&self, call: &seccomp_notif) -> io::Result<()> {
        let [first, second, third, ..] = call.data.args;
        let (start, path, mode) = match c_long::from(call.data.nr) {
            number if number == SYS_fchmod => (first as c_int, None, second),
            number if number == SYS_fchmodat => (first as c_int, Some(second), third),
            _ => (AT_FDCWD, Some(first), second),
        };
        let open = |name: &str, flags| {
            let path = format!("{}/{name}", call.pid);
            rustix::fs::openat(&self.processes, path, flags | OFlags::CLOEXEC, Mode::empty())
        };
        let mut buffer = [0; PATH_MAX as usize];
        let path = path.map(|at| read_path(open("mem", OFlags::RDONLY)?.into(), at, &mut buffer));
        let path = path.transpose()?;
        // This is how the C library changes a file without following a link.
        let own_file =
            path.and_then(|it| it.to_str()?.strip_prefix("/proc/self/fd/")?.parse().ok());
        let (start, path) = own_file.map_or((start, path), |file: c_int| (file, None));
        let start = match start {
            _ if path.is_some_and(Path::is_absolute) => open("root", OFlags::PATH)?,
            AT_FDCWD if path.is_some() => open("cwd", OFlags::PATH)?,
            _ => open(&format!("fd/{start}"), OFlags::PATH).map_err(|_| Errno::BADF)?,
        };
        // Read as bytes, because `status` has the caller's name, which need not be UTF-8.
        let mut status = Vec::new();
        File::from(open("status", OFlags::RDONLY)?).read_to_end(&mut status)?;
        // Check that the caller still waits. If it has ended, the files just opened may be those of
        // another thread that got its id.
        sys::check_call(&self.listener, call.id)?;
        assume_rights(&String::from_utf8_lossy(&status)).ok_or(Errno::PERM)?;

        let file = match path {
            Some(path) => tree::resolve(start, path, ResolveFlags::NO_MAGICLINKS)?,
            None => start,
        };
        let found = describe(&file)?;
        let is_harmless =
            u32::from(found.stx_mode) & S_IFMT == S_IFDIR || found.stx_mnt_id == self.root_mount;
        let mode = Mode::from_raw_mode(mode as u32 & if is_harmless { !0 } else { !BITS });
        let path = format!("thread-self/fd/{}", file.as_raw_fd());
        Ok(rustix::fs::chmodat(&self.processes, path, mode, AtFlags::empty())?)
    }
}

fn read_path(memory: File, address: u64, buffer: &mut [u8]) -> io::Result<&Path> {
    let length = memory.read_at(buffer, address).map_err(|_| Errno::FAULT)?;
    let path = CStr::from_bytes_until_nul(&buffer[..length]).map_err(|_| Errno::NAMETOOLONG)?;
    Ok(OsStr::from_bytes(path.to_bytes()).as_ref())
}

/// Gives this thread the rights over files of the thread whose `status` this is.
fn assume_rights(status: &str) -> Option<()> {
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name));
    let ids = |name| Some(field(name)?.split_whitespace().filter_map(|id| id.parse().ok()));
    // An ordinary user's namespace may forbid `setgroups`, but then no process in it has other groups.
    set_thread_groups(&Vec::from_iter(ids("Groups:")?.map(Gid::from_raw))).ok();
    // The fourth id is the one for files.
    let (uid, gid) = (Uid::from_raw(ids("Uid:")?.nth(3)?), Gid::from_raw(ids("Gid:")?.nth(3)?));
    sys::set_file_ids(Owner { uid, gid }).then_some(())?;
    let theirs = u64::from_str_radix(field("CapEff:")?.trim(), 16).ok()?;
    let sets = capabilities(None).ok()?;
    let effective = sets.permitted & CapabilitySet::from_bits_retain(theirs);
    set_capabilities(None, CapabilitySets { effective, ..sets }).ok()
}

fn describe(file: impl AsFd) -> io::Result<rustix::fs::Statx> {
    Ok(rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::TYPE | StatxFlags::MNT_ID)?)
}
