//! What a program is kept from.

use std::process::Command;

use purser_wire::payload::boot::Boot;
use serde_json::json;

use crate::container::*;

#[test]
fn the_proxy_refuses_to_run_as_anything_but_pid_1() {
    let run = Command::new(env!("CARGO_BIN_EXE_purser-proxy")).output().unwrap();
    assert_eq!(run.status.code(), Some(125));
    assert!(String::from_utf8_lossy(&run.stderr).contains("only as PID 1"));
}

#[test]
fn the_program_cannot_read_the_proxy_or_reach_its_link() {
    let mut tool = Container::stdio(boot(), json!({}));
    let open = "for f in mem environ exe fd/3; do (: < /proc/1/$f) 2>&1; done | grep -c denied";
    assert_eq!(tool.sh(open), "4\n");
    assert_eq!(tool.sh("readlink /proc/$PPID/fd/* | grep -oE 'pipe|socket' | uniq"), "pipe\n");
}

#[test]
fn the_proxy_ignores_the_programs_signals_and_has_one_thread() {
    let mut tool = Container::stdio(boot(), json!({}));
    tool.sh("for n in $(seq 64); do kill -$n 1; kill -$n 1; done");
    assert_eq!(tool.sh("grep SigCgt /proc/1/status"), "SigCgt:\t0000000000010000\n");
    assert_eq!(tool.sh("grep Threads /proc/1/status"), "Threads:\t1\n");
}

#[test]
fn root_keeps_few_capabilities_gains_none_and_is_the_first_to_go_when_memory_runs_out() {
    let command = "grep -E '^(CapEff|CapBnd|NoNewPrivs)' /proc/self/status | cut -f2; \
                   cat /proc/self/oom_score_adj";
    let seen = Container::stdio(boot(), json!({})).sh(command);
    assert_eq!(seen, "00000000000005fb\n00000000000005fb\n1\n1000\n");
}

#[test]
fn another_user_has_no_capabilities_and_owns_its_secrets_also_where_user_is_mapped_to_root() {
    for boot in [boot_as(1000), Boot { user_is_mapped_to_root: true, ..boot_as(1000) }] {
        let secrets = json!({ "TOKEN": { "mode": "rotating", "file": ["login", "token"] } });
        let mut tool = Container::stdio(boot, json!({ "secrets": secrets }));
        tool.feed(json!({ "TOKEN": "token-1" }));
        let command = "id -u; id -g; grep CapEff /proc/self/status; stat -c '%u %a' /login/token; \
                       : > /dev/stderr && rm /login/token && printf token-2 > /login/token";
        let (seen, values) = tool.activity("sh", json!({ "command": command }));
        assert_eq!(seen, "1000\n1001\nCapEff:\t0000000000000000\n1000 600\n");
        assert_eq!(values, json!({ "TOKEN": "token-2" }));
    }
}

/// Unfiltered, each of these calls succeeds or fails with another error.
#[test]
fn the_filter_refuses_what_a_container_has_no_use_for() {
    use libc::*;
    let (user, invalid) = (c_long::from(CLONE_NEWUSER), c_long::from(CLONE_FS));
    let calls = [
        (SYS_unshare, 0, EPERM),
        (SYS_clone, user | invalid, EPERM),
        (SYS_clone3, 0, ENOSYS),
        (SYS_setns, -1, EPERM),
        (SYS_mount, 0, EPERM),
        (SYS_fsconfig, -1, ENOSYS),
        (SYS_keyctl, -1, EPERM),
        (SYS_bpf, -1, EPERM),
        (SYS_io_uring_setup, 0, EPERM),
        (SYS_perf_event_open, 0, EPERM),
        (SYS_personality, ADDR_NO_RANDOMIZE.into(), EPERM),
        (SYS_socket, AF_VSOCK.into(), EPERM),
        (SYS_socket, c_long::from(AF_VSOCK) | 1 << 32, EPERM),
    ];
    let mut tool = Container::stdio(boot(), json!({}));
    let script = format!(
        "from ctypes import *\nc = CDLL(None, use_errno=True)\nfor n, a, _ in {calls:?}:\n \
         set_errno(0); c.syscall(n, c_long(a), 0, 0, 0, 0); print(get_errno())"
    );
    let expected: String = calls.map(|(.., errno)| format!("{errno}\n")).concat();
    assert_eq!(tool.sh(&format!("python3 -S -c '{script}'")), expected);
}

/// The kernel would keep the proxy's pipe locked for as long as such a call waits. Before Linux 6.5,
/// every `splice` is refused.
#[test]
fn the_filter_refuses_a_blocking_splice_of_the_standard_streams_and_no_other() {
    let script = "import os, socket
ours, theirs = socket.socketpair()
theirs.send(bytes(99))
source, (reader, writer) = ours.fileno(), os.pipe()
os.write(writer, bytes(9))
os.dup2(reader, 0)
report = os.fdopen(os.dup(1), \"w\")
os.dup2(writer, 1)
os.dup2(writer, 2)
def errno(call, *arguments, **flags):
    try: return call(*arguments, **flags) - 1
    except OSError as error: return error.errno
for target in 1, 2, writer:
    print(errno(os.sendfile, target, source, None, 1), errno(os.splice, source, target, 1),
          errno(os.splice, source, target, 1, flags=os.SPLICE_F_NONBLOCK), file=report)
print(errno(os.splice, 0, source, 1), errno(os.splice, reader, source, 1), file=report, flush=True)";
    let seen = Container::stdio(boot(), json!({})).sh(&format!("python3 -S -c '{script}'"));
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let is_old = release.split(['.', '-']).map_while(|it| it.parse::<u32>().ok()).lt([6, 5]);
    let expected = match is_old {
        true => "no no no\nno no no\n0 no no\nno no\n",
        false => "no no 0\nno no 0\n0 0 0\nno 0\n",
    };
    assert_eq!(seen.replace(&libc::EINVAL.to_string(), "no"), expected);
}
