//! What a container can see and do.

use std::fs;

use purser_wire::payload::boot::{Boot, User};

use crate::rig::{Rig, STUBBORN, attempts, is_root};

/// IPv4, and IPv6 if the kernel has it.
fn address_families() -> usize {
    1 + usize::from(fs::exists("/proc/net/if_inet6").unwrap())
}

#[actix_rt::test]
async fn it_shares_no_namespace_and_no_process_group_with_the_daemon() {
    let rig = Rig::new();
    let started = rig.job(STUBBORN).ready().await;
    let pid = started.pid.unwrap();
    for kind in ["user", "pid", "mnt", "net", "ipc", "uts", "cgroup"] {
        let namespace = |of: &str| fs::read_link(format!("/proc/{of}/ns/{kind}")).unwrap();
        assert_ne!(namespace(&pid.to_string()), namespace("self"));
    }
    let group = |pid| rustix::process::getpgid(Some(pid)).unwrap();
    let init = crate::lifetime::pid(&started);
    for process in [init, crate::lifetime::parent(init)] {
        assert_ne!(group(process), rustix::process::getpgrp());
    }
}

#[actix_rt::test]
async fn pid_1_inherits_only_its_link_its_boot_and_the_sockets_that_receive_resets() {
    let rig = Rig::new();
    let inheritable = fs::File::open(rig.path("project/purser.toml")).unwrap();
    rustix::io::fcntl_setfd(&inheritable, rustix::io::FdFlags::empty()).unwrap();
    // In a subshell, so that PID 1 has no pipe of its own open meanwhile.
    let script = "tr '\\0' '\\n' </proc/1/environ | cut -d= -f1
        (for fd in /proc/1/fd/*; do echo ${fd##*/} $(readlink $fd | cut -d: -f1); done)";
    let lines = rig.job(script).lines().await;
    // The shell keeps the script that it runs open, above 9.
    let lines: Vec<_> = lines.iter().filter(|line| line.find(' ') != Some(2)).collect();
    let mut expected = vec!["PURSER_BOOT", "0 /dev/null", "1 /out/log", "2 /out/log", "3 socket"];
    expected.extend(&["5 socket", "6 socket"][..address_families()]);
    assert_eq!(lines, expected);
}

#[actix_rt::test]
async fn the_boot_has_the_images_process_its_user_a_path_and_a_home() {
    let rig = Rig::new();
    rig.write("image/accounts", "audio:x:29:app\n");
    rig.link("image/etc/group", "/../../accounts");
    let job = rig.job("printf %s \"$PURSER_BOOT\"").with(|spec| {
        spec.process.cmd = vec!["serve".into()];
        spec.process.env = vec!["PATH=/app".into()];
        spec.process.user = Some("app".into());
    });
    let expected = Boot {
        cmd: vec!["serve".into()],
        env: vec!["PATH=/app".into(), "HOME=/home/app".into()],
        user: User { uid: 1000, gid: 100, groups: vec![29] },
        user_is_mapped_to_root: !is_root(),
        reset_sockets: address_families(),
        appended: [("group".into(), "group100:x:100:\n".into())].into(),
        ..Boot::default()
    };
    assert_eq!(serde_json::from_str::<Boot>(&job.lines().await[0]).unwrap(), expected);
    job.user("ghost").is_refused("no user \"ghost\"").await;
}

#[actix_rt::test]
async fn it_keeps_few_capabilities_and_can_gain_none() {
    let rig = Rig::new();
    let kept = if is_root() { "00000000000005fb" } else { "00000000800005fb" };
    let job = rig.job("grep -E 'CapEff|CapBnd|CapAmb|NoNewPrivs' /proc/1/status | cut -f2");
    assert_eq!(job.lines().await, [kept, kept, "0000000000000000", "1"]);
}

#[actix_rt::test]
async fn the_kernels_files_are_masked_or_read_only() {
    let rig = Rig::new();
    let script = attempts(&[
        "echo other >/proc/sys/kernel/hostname",
        "grep -q . /proc/timer_list /proc/keys /proc/interrupts",
        "ls /sys/firmware/*",
        "grep -w /sys /proc/mounts | grep -qw rw",
        "echo >>/dev/purser-proxy",
        "mknod /tmp/null c 1 3",
        "echo >/dev/null && touch /tmp/a /dev/shm/a && head -c1 /dev/urandom",
    ]);
    let allowed = ["echo >/dev/null && touch /tmp/a /dev/shm/a && head -c1 /dev/urandom"];
    assert_eq!(rig.job(&script).lines().await, allowed);
}

#[actix_rt::test]
async fn it_has_its_own_name_and_only_loopback_with_open_low_ports() {
    let rig = Rig::new();
    let script = "hostname; hostname -i; grep -c localhost /etc/hosts
        cat /sys/class/net/lo/flags /proc/sys/net/ipv4/ip_unprivileged_port_start
        ip route | sed '/ dev lo /d'";
    let job = rig.job(script).with(|spec| spec.sandbox.name = Some("my_tool\n".into()));
    assert_eq!(job.lines().await, ["my-tool-", "127.0.1.1", "2", "0x9", "0"]);
}
