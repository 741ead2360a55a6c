//! The system calls that a program may make.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, sock_filter,
};

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Files
    SYS_chdir, SYS_close, SYS_close_range, SYS_copy_file_range, SYS_dup, SYS_dup3, SYS_faccessat,
    SYS_faccessat2, SYS_fadvise64, SYS_fallocate, SYS_fchdir, SYS_fchmod, SYS_fchmodat,
    SYS_fchmodat2, SYS_fchown, SYS_fchownat, SYS_fcntl, SYS_fdatasync, SYS_flock, SYS_fstat,
    SYS_fstatfs, SYS_fsync, SYS_ftruncate, SYS_getcwd, SYS_getdents64, SYS_ioctl, SYS_linkat,
    SYS_lseek, SYS_mkdirat, SYS_mknodat, SYS_newfstatat, SYS_openat, SYS_pipe2,
    SYS_pread64, SYS_preadv, SYS_preadv2, SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_read,
    SYS_readahead, SYS_readlinkat, SYS_readv, SYS_renameat2, SYS_sendfile, SYS_splice, SYS_statfs,
    SYS_statx, SYS_symlinkat, SYS_sync, SYS_syncfs, SYS_tee, SYS_truncate, SYS_umask, SYS_unlinkat,
    SYS_utimensat, SYS_write, SYS_writev,
    SYS_fgetxattr, SYS_flistxattr, SYS_fremovexattr, SYS_fsetxattr, SYS_getxattr, SYS_lgetxattr,
    SYS_listxattr, SYS_llistxattr, SYS_lremovexattr, SYS_lsetxattr, SYS_removexattr, SYS_setxattr,
    // Waiting. Linux AIO is left out, since its writes raise no change notification, so the
    // launcher would not measure the volume.
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_futex,
    SYS_futex_waitv, SYS_inotify_add_watch, SYS_inotify_init1, SYS_inotify_rm_watch, SYS_ppoll,
    SYS_pselect6,
    // Memory
    SYS_brk, SYS_madvise, SYS_membarrier, SYS_memfd_create, SYS_mincore, SYS_mlock, SYS_mlock2,
    SYS_mlockall, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_mseal, SYS_msync, SYS_munlock,
    SYS_munlockall, SYS_munmap, SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect,
    // Processes
    SYS_clone, SYS_execve, SYS_execveat, SYS_exit, SYS_exit_group, SYS_get_robust_list, SYS_getcpu,
    SYS_getpgid, SYS_getpid, SYS_getppid, SYS_getpriority, SYS_getrusage, SYS_getsid, SYS_gettid,
    SYS_ioprio_get, SYS_ioprio_set, SYS_personality, SYS_pidfd_open, SYS_prctl, SYS_prlimit64,
    SYS_process_vm_readv, SYS_process_vm_writev, SYS_ptrace, SYS_restart_syscall, SYS_rseq,
    SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_sched_getaffinity,
    SYS_sched_getattr, SYS_sched_getparam, SYS_sched_getscheduler, SYS_sched_rr_get_interval,
    SYS_sched_setaffinity, SYS_sched_setattr, SYS_sched_setparam, SYS_sched_setscheduler,
    SYS_sched_yield, SYS_set_robust_list, SYS_set_tid_address, SYS_setpgid, SYS_setpriority,
    SYS_setsid, SYS_wait4, SYS_waitid,
    // Credentials, and sandboxes of the program's own
    SYS_capget, SYS_capset, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getgroups, SYS_getresgid,
    SYS_getresuid, SYS_getuid, SYS_landlock_add_rule, SYS_landlock_create_ruleset,
    SYS_landlock_restrict_self, SYS_seccomp, SYS_setfsgid, SYS_setfsuid, SYS_setgid, SYS_setgroups,
    SYS_setregid, SYS_setresgid, SYS_setresuid, SYS_setreuid, SYS_setuid,
    // Signals
    SYS_kill, SYS_pidfd_send_signal, SYS_rt_sigaction, SYS_rt_sigpending, SYS_rt_sigprocmask,
    SYS_rt_sigqueueinfo, SYS_rt_sigreturn, SYS_rt_sigsuspend, SYS_rt_sigtimedwait,
    SYS_rt_tgsigqueueinfo, SYS_sigaltstack, SYS_signalfd4, SYS_tgkill, SYS_tkill,
    // Time and the system
    SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_getitimer, SYS_getrandom,
    SYS_gettimeofday, SYS_nanosleep, SYS_setitimer, SYS_sysinfo, SYS_timer_create,
    SYS_timer_delete, SYS_timer_getoverrun, SYS_timer_gettime, SYS_timer_settime,
    SYS_timerfd_create, SYS_timerfd_gettime, SYS_timerfd_settime, SYS_times, SYS_uname,
    // Sockets and messages
    SYS_accept, SYS_accept4, SYS_bind, SYS_connect, SYS_getpeername, SYS_getsockname,
    SYS_getsockopt, SYS_listen, SYS_recvfrom, SYS_recvmmsg, SYS_recvmsg, SYS_sendmmsg, SYS_sendmsg,
    SYS_sendto, SYS_setsockopt, SYS_shutdown, SYS_socket, SYS_socketpair,
    SYS_mq_getsetattr, SYS_mq_notify, SYS_mq_open, SYS_mq_timedreceive, SYS_mq_timedsend,
    SYS_mq_unlink, SYS_msgctl, SYS_msgget, SYS_msgrcv, SYS_msgsnd, SYS_semctl, SYS_semget,
    SYS_semop, SYS_semtimedop, SYS_shmat, SYS_shmctl, SYS_shmdt, SYS_shmget,
];

#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_ON_THIS_ARCHITECTURE: &[c_long] = &[
    SYS_access, SYS_alarm, SYS_arch_prctl, SYS_chmod, SYS_chown, SYS_creat, SYS_dup2,
    SYS_epoll_create, SYS_epoll_wait, SYS_eventfd, SYS_fork, SYS_futimesat, SYS_getdents,
    SYS_getpgrp, SYS_getrlimit, SYS_inotify_init, SYS_lchown, SYS_link, SYS_lstat, SYS_mkdir,
    SYS_mknod, SYS_open, SYS_pause, SYS_pipe, SYS_poll, SYS_readlink, SYS_rename, SYS_renameat,
    SYS_rmdir, SYS_select, SYS_setrlimit, SYS_signalfd, SYS_stat, SYS_symlink, SYS_sync_file_range,
    SYS_time, SYS_unlink, SYS_utime, SYS_utimes, SYS_vfork,
];

/// `renameat`, `sync_file_range`, `getrlimit` and `setrlimit`, which `libc` does not name here.
#[cfg(target_arch = "aarch64")]
const ALLOWED_ON_THIS_ARCHITECTURE: &[c_long] = &[38, 84, 163, 164];

/// Calls that fail with EPERM, which is the error that programs expect from them in a container.
#[rustfmt::skip]
const FORBIDDEN: &[c_long] = &[
    SYS_acct, SYS_add_key, SYS_adjtimex, SYS_bpf, SYS_chroot, SYS_clock_adjtime, SYS_clock_settime,
    SYS_delete_module, SYS_finit_module, SYS_init_module, SYS_io_uring_enter,
    SYS_io_uring_register, SYS_io_uring_setup, SYS_kexec_load, SYS_keyctl, SYS_mount,
    SYS_open_by_handle_at, SYS_perf_event_open, SYS_pivot_root, SYS_reboot, SYS_request_key,
    SYS_setdomainname, SYS_sethostname, SYS_setns, SYS_settimeofday, SYS_swapoff, SYS_swapon,
    SYS_syslog, SYS_umount2, SYS_unshare, SYS_userfaultfd,
];

#[rustfmt::skip]
const NAMESPACES: [c_int; 7] = [
    CLONE_NEWCGROUP, CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER,
    CLONE_NEWUTS,
];

/// The families that the container's network namespace confines.
const SOCKET_FAMILIES: [c_int; 4] = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK];

/// `PER_LINUX`, `PER_LINUX32`, and -1, which queries the current value.
const PERSONALITIES: [c_int; 3] = [0, 8, -1];

/// Three filters, to be applied in this order, since a later filter's error overrides an earlier one's.
///
/// The first answers ENOSYS to all that is not listed, so that libraries fall back from newer calls
/// such as `clone3` and `openat2`, whose flags no filter can read. That includes x32 calls. The second
/// answers EPERM, and the third EINVAL. Both kill a process that makes a call of another architecture.
pub(super) fn filters() -> Result<[BpfProgram; 3], BackendError> {
    let always = |call: &c_long| (*call, Vec::new());
    let mut forbidden: BTreeMap<_, _> = FORBIDDEN.iter().map(always).collect();
    let has_flag =
        |flag| SeccompRule::new(vec![argument(0, SeccompCmpOp::MaskedEq(flag as u64), flag)?]);
    forbidden.insert(SYS_clone, NAMESPACES.into_iter().map(has_flag).collect::<Result<_, _>>()?);
    forbidden.insert(SYS_socket, vec![none_of(&SOCKET_FAMILIES)?]);
    forbidden.insert(SYS_socketpair, vec![none_of(&[AF_UNIX])?]);
    forbidden.insert(SYS_personality, vec![none_of(&PERSONALITIES)?]);

    let architecture = std::env::consts::ARCH.try_into()?;
    let error = |errno: c_int| SeccompAction::Errno(errno.cast_unsigned());
    Ok([
        allow_only([ALLOWED, ALLOWED_ON_THIS_ARCHITECTURE].concat()),
        SeccompFilter::new(forbidden, SeccompAction::Allow, error(EPERM), architecture)?
            .try_into()?,
        SeccompFilter::new(refused_splices()?, SeccompAction::Allow, error(EINVAL), architecture)?
            .try_into()?,
    ])
}

/// Answers ENOSYS to every other call. The filter tests ranges of call numbers: `seccompiler` would
/// test each number, and the kernel needs over a millisecond to load that, at every program's start.
fn allow_only(mut calls: Vec<c_long>) -> BpfProgram {
    let step = |code: u32, k, jt| sock_filter { code: code as u16, jt, jf: 0, k };
    let refuse = || step(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS.cast_unsigned(), 0);
    let skip_one_from = |number: c_long| step(BPF_JMP | BPF_JGE, number as u32, 1);

    // The call's number is the first field of `seccomp_data`.
    let mut program = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    calls.sort_unstable();
    for run in calls.chunk_by(|a, b| a + 1 == *b) {
        program.extend([skip_one_from(run[0]), refuse()]);
        program
            .extend([skip_one_from(run[run.len() - 1] + 1), step(BPF_RET, SECCOMP_RET_ALLOW, 0)]);
    }
    program.push(refuse());
    program
}

/// Matches a `sendfile` or a blocking `splice` on standard input, output or error.
///
/// Those are pipes to the proxy, and the kernel keeps a pipe locked while such a call waits for a
/// socket. Even a non-blocking read of the pipe waits for that lock. So BusyBox's `cat` of a socket
/// would stop the proxy's only thread, which also carries that socket's data. EINVAL means that a
/// descriptor does not support the call, and programs then fall back to `read` and `write`.
///
/// `SPLICE_F_NONBLOCK` stays allowed. Its users, such as Go, use non-blocking sockets too.
fn refused_splices() -> Result<BTreeMap<c_long, Vec<SeccompRule>>, BackendError> {
    let sendfile = |fd| SeccompRule::new(vec![argument(0, SeccompCmpOp::Eq, fd)?]);
    let splice = |index, fd| {
        let is_blocking = argument(5, SeccompCmpOp::MaskedEq(SPLICE_F_NONBLOCK.into()), 0)?;
        SeccompRule::new(vec![argument(index, SeccompCmpOp::Eq, fd)?, is_blocking])
    };
    let splices = [splice(0, STDIN_FILENO)?, splice(2, STDOUT_FILENO)?, splice(2, STDERR_FILENO)?];
    Ok(BTreeMap::from([
        (SYS_sendfile, vec![sendfile(STDOUT_FILENO)?, sendfile(STDERR_FILENO)?]),
        // With no rule, every call matches.
        (SYS_splice, if reports_splices() { splices.into() } else { Vec::new() }),
    ]))
}

/// Whether a `splice` into a file raises a change notification, which makes the launcher measure
/// the volume. Before Linux 6.5, only some patched kernels do that.
fn reports_splices() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    release.split(|it: char| !it.is_ascii_digit()).map_while(|it| it.parse::<u32>().ok()).ge([6, 5])
}

fn none_of(values: &[c_int]) -> Result<SeccompRule, BackendError> {
    let conditions = values.iter().map(|value| argument(0, SeccompCmpOp::Ne, *value));
    SeccompRule::new(conditions.collect::<Result<_, _>>()?)
}

/// The kernel reads only the low half of these arguments, so the filter does too.
fn argument(index: u8, is: SeccompCmpOp, value: c_int) -> Result<SeccompCondition, BackendError> {
    SeccompCondition::new(index, SeccompCmpArgLen::Dword, is, value.cast_unsigned().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a program of `allow_only` returns for a call.
    fn verdict(program: &[sock_filter], call: u32) -> u32 {
        let mut at = 1;
        while u32::from(program[at].code) != BPF_RET {
            let sock_filter { code, jt, jf, k } = program[at];
            assert_eq!(u32::from(code), BPF_JMP | BPF_JGE);
            at += 1 + usize::from(if call >= k { jt } else { jf });
        }
        program[at].k
    }

    #[test]
    fn the_first_filter_allows_exactly_the_listed_calls() {
        const X32: u32 = 1 << 30;
        let [program, ..] = filters().unwrap();
        let listed = [ALLOWED, ALLOWED_ON_THIS_ARCHITECTURE].concat();
        for call in (0..1024).chain(X32..X32 + 1024).chain([u32::MAX]) {
            let expected = if listed.contains(&call.into()) {
                SECCOMP_RET_ALLOW
            } else {
                SECCOMP_RET_ERRNO | ENOSYS.cast_unsigned()
            };
            assert_eq!(verdict(&program, call), expected, "call {call}");
        }
    }
}
