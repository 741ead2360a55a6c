//! What a container cannot see or change.

use crate::harness::{Purser, assert_says};

const TWO_TOOLS: &str = "
    [tools.box]
    $TOOL
    [tools.other]
    $HTTP_TOOL
    [agents.editor]
    tools = ['box', 'other']";

#[test]
fn a_tool_sees_neither_the_hosts_files_nor_the_state_folder_nor_another_containers_files() {
    let purser = Purser::start(TWO_TOOLS, &[]);
    purser.write("host-file", "");
    purser.write("shared/lent-file", "");
    assert_eq!(purser.sh("editor", "other", "touch /tmp/others-file && echo made").ok(), "made");

    let find = r"find / \( -path /usr -o -path /proc -o -path /sys \) -prune -o \
        \( -name '*-file' -o -name purser.toml -o -name vault.key -o -name shadow \) -print";
    assert_eq!(purser.sh("editor", "box", find).ok(), "/shared/lent-file");
    let write = "touch /usr/purser-test /programs/purser-test 2>&1 | grep -c Read-only";
    assert_eq!(purser.sh("editor", "box", write).ok(), "2");
}

#[test]
fn a_tool_sees_neither_the_hosts_processes_nor_another_containers() {
    let purser = Purser::start(TWO_TOOLS, &[]);
    purser.running("other");
    let names = purser.sh("editor", "box", "exec cat /proc/[0-9]*/comm").ok();
    // The proxy, the program, and `cat`.
    assert_eq!(names.lines().count(), 3, "{names}");
    assert!(!purser.sh("editor", "box", "env").ok().contains("CARGO_MANIFEST_DIR"));
}

#[test]
fn a_tool_reaches_neither_the_daemons_port_nor_another_containers() {
    let purser = Purser::start(TWO_TOOLS, &[]);
    let url = purser.access("editor").url;
    let daemon = url.split([':', '/']).nth(4).unwrap();
    let connects = |tool, port| {
        let connect = format!("socket.socket().connect_ex(('127.0.0.1', {port})) == 0");
        purser.sh("editor", tool, &format!("python3 -Sc \"import socket; print({connect})\"")).ok()
    };
    assert_eq!(connects("other", "8080"), "True");
    assert_eq!([connects("box", "8080"), connects("box", daemon)], ["False", "False"]);
}

#[test]
fn a_program_has_few_capabilities_gains_none_and_cannot_read_the_proxy() {
    let purser = Purser::start(TWO_TOOLS, &[]);
    let status = purser.sh("editor", "box", "cat /proc/self/status").ok();
    assert_says(&status, &["NoNewPrivs:\t1", "Seccomp:\t2"]);
    let bound = status.lines().find_map(|line| line.strip_prefix("CapBnd:\t")).unwrap();
    let bound = u64::from_str_radix(bound, 16).unwrap();
    for (name, bit) in [("NET_ADMIN", 12), ("SYS_PTRACE", 19), ("SYS_ADMIN", 21), ("MKNOD", 27)] {
        assert_eq!(bound & 1 << bit, 0, "{name}");
    }
    let pry = "cat /proc/1/mem /proc/1/environ /proc/1/fd/3 2>&1 | grep -c 'Permission denied'";
    assert_eq!(purser.sh("editor", "box", pry).ok(), "3");
}

#[test]
fn in_a_volume_that_holds_them_the_state_folder_is_hidden_and_the_config_is_read_only() {
    let purser = Purser::start(
        "[agents.coder]
        image = 'host'
        command = ['sh']
        volumes = ['.:/workspace']",
        &[("key", "value")],
    );
    let config = purser.read("purser.toml");
    let script = "ls -A .purser; echo x >>purser.toml; echo x >new; mv new purser.toml
        rm purser.toml; mv .purser moved; echo done >shared/made";
    assert_eq!(purser.send("coder", script).ok(), "");
    assert_eq!((purser.read("purser.toml"), purser.read("shared/made")), (config, "done\n".into()));
    assert_eq!(purser.vault_get("key"), "value");
}
