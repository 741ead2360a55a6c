//! What depends on the kind of host: root or not, cgroup v1 or v2, delegated or not.
//!
//! These also run in the guest, where everything is slow, so they use no Python.

use std::env;
use std::io::{Read, Write};
use std::net::TcpListener;

use crate::harness::{Purser, Signal, assert_says, wait_for, wait_until};

/// A tool whose container runs `script` first, and an agent that has it.
fn tool(script: &str, keys: &str) -> String {
    format!(
        "[tools.box]
        $HOST
        command = ['sh', '-c', '''{script}; exec purser example tool''']
        start_timeout = '2m'
        secrets.LOGIN = {{ mode = 'rotating', file = '/login/token' }}
        env.TOKEN_FILE = '/login/token'
        {keys}
        [agents.coder]
        $AGENT
        tools = ['box']
        bind.LOGIN = 'login'"
    )
}

fn start(script: &str, keys: &str) -> Purser {
    Purser::start(&tool(script, keys), &[("login", "token-0")])
}

/// Whether this host has a cgroup for Purser. If not, the start must have been refused.
fn is_enforced(purser: &Purser, ceiling: &str) -> bool {
    let mut send = purser.send("coder", "true");
    let is_refused = !send.wait().success() && send.stderr().contains("cannot be enforced");
    match env::var("PURSER_GUEST") {
        Ok(host) => assert_eq!(is_refused, host == "undelegated", "{}", send.stderr()),
        Err(_) => assert!(!is_refused || !rustix::process::geteuid().is_root()),
    }
    if is_refused {
        send.fails(1, &[&format!("`{ceiling}`"), "Delegate=yes"]);
    }
    !is_refused
}

#[test]
fn an_agent_calls_a_tool_that_rotates_and_default_ceilings_are_enforced_or_reported() {
    let mut purser = start("true", "");
    assert_eq!(purser.send("coder", "ask box_spend").ok(), "spent 0, issued 1");
    purser.wait_for_value("login", "token-1");

    let has_own_cgroup =
        purser.running("box").process().file("cgroup") != purser.daemon().process().file("cgroup");
    let log = purser.down(Signal::INT);
    assert_eq!(log.contains("cannot enforce its default ceiling"), !has_own_cgroup, "{log}");
}

#[test]
fn a_tools_memory_ceiling_bites_or_is_refused() {
    let purser = start("exec dd if=/dev/zero of=/dev/null bs=64M count=1", "memory = '32MiB'");
    if is_enforced(&purser, "memory") {
        purser.send("coder", "true").fails(1, &["box", "out of memory", "raise its `memory`"]);
    }
}

#[test]
fn a_tools_pids_ceiling_bites_or_is_refused() {
    let forks = "(for n in $(seq 40); do sleep 600 & echo $n >/shared/forked; done) 2>/shared/why
        for pid in /proc/[0-9]*; do read name <$pid/comm; [ $name != sleep ] || kill ${pid#/proc/}; done";
    let purser = start(&format!("[ -e /shared/why ] || {{ {forks}; }}"), "pids = 24");
    if is_enforced(&purser, "pids") {
        assert_says(&purser.read("shared/why"), &["fork"]);
        let forked: u32 = purser.read("shared/forked").trim().parse().unwrap();
        assert!((1..24).contains(&forked), "{forked}");
    }
}

#[test]
fn a_tools_disk_ceiling_bites() {
    let writes = "head -c 4M /dev/zero >/tmp/fits && head -c 8M /dev/zero 2>/shared/why >/too-much";
    let purser = start(&format!("{writes}; rm /too-much"), "disk = '8MiB'");
    purser.running("box");
    assert_says(&purser.read("shared/why"), &["No space left"]);
}

#[test]
fn after_sigkill_of_the_daemon_no_process_is_left_even_one_that_ignores_sigterm_and_end_of_input() {
    let stubborn = r#"setsid sh -c 'trap "" TERM HUP INT; while :; do sleep 600; done'"#;
    // An idle tool with a rotating secret is frozen, and so is what it has not finished starting.
    let started = "until grep -qsx sleep /proc/*/comm; do :; done";
    let mut purser = start(&format!("{stubborn} </dev/null >/dev/null & {started}"), "");
    let _message = purser.send("coder", &format!("{stubborn} & wait"));
    wait_until("the agent to run", || purser.agent("coder").state == "running");
    let containers = [purser.agent("coder").process(), purser.running("box").process()];
    let sleepers = || {
        let all = containers.iter().flat_map(|container| container.descendants());
        all.filter(|process| process.file("comm") == "sleep\n").collect::<Vec<_>>()
    };
    wait_until("the tool's and the agent's stubborn process", || sleepers().len() == 2);
    let sleepers = sleepers();
    purser.down(Signal::KILL);
    assert!(!sleepers.iter().any(|process| process.is_alive()));
}

#[test]
fn a_tool_of_one_user_works_on_the_files_of_an_agent_of_another_or_is_told_why_not() {
    let config = "[tools.box]
        $HOST
        type = 'transient'
        user = '1234'
        workdir = '/data'
        command = ['sh', '-c', 'mkdir d && stat -c %u d >d/owner && ln -s d/owner l; exec purser example tool']
        start_timeout = '2m'
        mounts = [{ agent = '/workspace', tool = '/data' }]
        [agents.coder]
        $AGENT
        user = '1000'
        tools = ['box']";
    let purser = Purser::start(config, &[]);
    let send = purser.send("coder", "cat l; stat -c %u d/owner");
    if std::fs::File::options().read(true).write(true).open("/dev/fuse").is_ok() {
        assert_eq!(send.ok(), "1234\n1000");
    } else {
        assert!(env::var("PURSER_GUEST").is_err(), "the guest's users may use FUSE");
        send.fails(1, &["cannot open /dev/fuse", "use a volume"]);
    }
}

#[test]
fn a_container_reaches_a_listed_port_of_its_host_by_name_and_on_its_own_loopback() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let port = server.local_addr().unwrap().port();
    let network = format!("['host.docker.internal:{port}', 'localhost:{port}']");
    let purser = Purser::start(&format!("[agents.coder]\n$AGENT\nnetwork = {network}"), &[]);
    for host in ["host.docker.internal", "localhost"] {
        let talk = format!("bash -ec 'exec 3<>/dev/tcp/{host}/{port}; echo hi >&3; cat <&3'");
        let mut send = purser.send("coder", &talk);
        let (mut peer, _) = wait_for("a connection", || {
            assert!(send.is_running(), "{}", send.stderr());
            server.accept().ok()
        });
        let mut heard = [0; 3];
        peer.read_exact(&mut heard).unwrap();
        peer.write_all(&heard).unwrap();
        drop(peer);
        assert_eq!(send.ok(), "hi");
    }
}
