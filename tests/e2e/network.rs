//! What a container can reach, in a network of the test's own.

use std::io::Write;
use std::net::TcpListener;
use std::process::Command;

use crate::harness::{
    Internet, Purser, Running, Signal, assert_says, fixture, wait_for, wait_until,
};

fn start(network: &str) -> Purser {
    Purser::start(&format!("[agents.coder]\n$AGENT\n{network}"), &[])
}

/// What each URL answers, or `-`.
#[track_caller]
pub(crate) fn get(purser: &Purser, urls: &str) -> String {
    let script = format!("echo $(for url in {urls}; do curl -gsm 60 $url || echo -; echo; done)");
    purser.send("coder", &script).ok()
}

#[test]
fn by_default_any_client_reaches_public_hosts_by_name_and_by_address() {
    let _internet = Internet::enter();
    let purser = start("");
    let reached = get(&purser, "public.test 11.0.0.2:81 six.test '[2003::2]'");
    assert_eq!(reached, "11.0.0.2 11.0.0.2 2003::2 2003::2");
    let fetch = "node -e 'fetch(\"http://public.test\").then(r => r.text()).then(console.log)'";
    assert_eq!(purser.send("coder", fetch).ok(), "11.0.0.2");
    assert_says(&purser.send("coder", "getent ahostsv4 public.test").ok(), &["11.0.0.2"]);

    assert_eq!(get(&purser, "public.test:9"), "-");
    purser.logged("cannot connect to public.test:9: Connection refused");
}

#[test]
fn public_leaves_out_this_host_and_private_ones_until_the_logged_line_is_set() {
    let _internet = Internet::enter();
    let own = TcpListener::bind("[::]:80").unwrap();
    own.set_nonblocking(true).unwrap();
    let purser = start("network = 'public'");
    let urls = "own.test 11.0.0.1 '[2003::1]' private.test 10.0.0.2 '[::ffff:10.0.0.2]'";
    assert_eq!(get(&purser, urls), "- - - - - -");
    assert!(own.accept().is_err());
    purser.logged("refused [2003::1]:80");

    let refusal = purser.logged("refused private.test, whose address 10.0.0.2 is not public");
    assert_eq!(refusal["agent"], "coder");
    let line = refusal["message"].as_str().unwrap().split_once("set ").unwrap().1;
    purser.reload(&format!("[agents.coder]\n$AGENT\n{line}"));
    purser.run(&["stop", "coder"]).ok();
    assert_eq!(get(&purser, "private.test public.test own.test"), "10.0.0.2 11.0.0.2 -");
}

#[test]
fn a_list_allows_its_hosts_on_their_ports_and_no_other_name_is_resolved() {
    let internet = Internet::enter();
    let purser = start("network = ['*.listed.test:80', 'private.test:81']");
    assert_eq!(get(&purser, "11.0.0.2 WWW.listed.test private.test:81"), "- 11.0.0.2 10.0.0.2");
    assert_eq!(get(&purser, "www.listed.test:81 private.test db.listed.test"), "- - -");
    purser.logged(r#"network = ["*.listed.test:80", "private.test:81", "www.listed.test:81"]"#);

    assert_eq!(get(&purser, "smuggled.test smuggled.test unknown.listed.test"), "- - -");
    purser.logged("unknown.listed.test: ");
    let questions = internet.questions();
    assert!(questions.contains("unknown") && !questions.contains("smuggled"), "{questions}");
    let is_refusal = |record: &&serde_json::Value| record.to_string().contains("refused smuggled");
    assert_eq!(purser.journal().iter().filter(is_refusal).count(), 1);
}

#[test]
fn none_reaches_nothing_and_says_what_was_wanted() {
    let _internet = Internet::enter();
    let purser = start("network = 'none'");
    assert_eq!(get(&purser, "public.test 11.0.0.2"), "- -");
    purser.logged(r#"refused public.test; to allow it, set network = ["public.test"]"#);
}

#[test]
fn a_secret_that_is_used_as_a_hosts_name_is_resolved_but_not_logged() {
    let _internet = Internet::enter();
    let config = "[agents.coder]\n$AGENT\nsecrets.KEY.env = 'KEY'\nbind.KEY = 'key'";
    let purser = Purser::start(config, &[("key", "Public.test\nPrivate.test\nUnknown.test")]);
    assert_eq!(get(&purser, "$KEY public.test:9 to.unknown.test.far"), "11.0.0.2 - - - -");
    purser.logged("cannot connect to [secret]:9");
    purser.logged("refused [secret], whose address");
    purser.logged("[secret]: failed");
    purser.logged("to.[secret].far: failed");
    let journal = purser.run(&["logs"]).ok();
    assert!(!journal.contains(".test"), "{journal}");
}

#[test]
fn a_stalled_connection_holds_up_no_other() {
    let _internet = Internet::enter();
    assert_stalled_connection_holds_up_no_other(&start("network = 'public'"));
}

#[test]
fn the_connections_of_a_program_with_a_rotating_secret_are_carried_and_checked_alike() {
    let _internet = Internet::enter();
    let login = "secrets.LOGIN = { mode = 'rotating', file = '/login/token' }\nbind.LOGIN = 'l'";
    let purser = Purser::start(&format!("[agents.coder]\n$AGENT\n{login}"), &[("l", "first")]);
    assert_stalled_connection_holds_up_no_other(&purser);
    assert_eq!(get(&purser, "10.0.0.2"), "-");
    purser.logged("refused 10.0.0.2:80");
}

fn assert_stalled_connection_holds_up_no_other(purser: &Purser) {
    let script = "python3 -S <<'END'
import os, socket, threading
dial = lambda port: socket.create_connection(('11.0.0.2', port))
def echoed(peer, sent):
    threading.Thread(target=lambda: (peer.sendall(sent), peer.shutdown(socket.SHUT_WR))).start()
    with peer:
        return peer.makefile('rb').read() == sent + b'bye'
stalled = dial(19)
stalled.recv(1)
print(echoed(dial(7), os.urandom(8 << 20)))
print(all(echoed(peer, b'hi') for peer in [dial(7) for _ in range(600)]))
END";
    assert_eq!(purser.send("coder", script).ok(), "True\nTrue");
    let proxy = purser.agent("coder").process().file("status");
    let peak = proxy.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    assert!(peak.parse::<u32>().unwrap() < 64 << 10, "the proxy has had {peak} kB");
}

/// `splice` stops at urgent data, and the rest of the stream must still arrive.
#[test]
fn bulk_and_urgent_data_flow_while_the_proxy_is_stopped() {
    let _internet = Internet::enter();
    let purser = start("network = 'public'");
    let script = "touch /shared/started; until [ -e /shared/stopped ]; do sleep 0.01; done
python3 -S <<'END'
import os, socket, threading
peer, part = socket.create_connection(('11.0.0.2', 7)), os.urandom(4 << 20)
def send():
    peer.sendall(part), peer.send(b'!', socket.MSG_OOB), peer.sendall(part)
    peer.shutdown(socket.SHUT_WR)
threading.Thread(target=send).start()
print(peer.makefile('rb').read() == part + part + b'bye')
END
touch /shared/echoed";
    let send = purser.send("coder", script);
    purser.wait_for_file("shared/started");
    let proxy = purser.agent("coder").process();
    proxy.signal(Signal::STOP);
    purser.write("shared/stopped", "");
    purser.wait_for_file("shared/echoed");
    proxy.signal(Signal::CONT);
    assert_eq!(send.ok(), "True");
}

#[test]
fn a_connection_past_the_limit_is_refused_at_once_with_the_reason() {
    let _internet = Internet::enter();
    let purser = start("network = 'public'");
    let script = "python3 -S <<'END'
import socket
peers = []
try:
    while len(peers) < 2000:
        peer = socket.create_connection(('11.0.0.2', 7))
        peer.sendall(b'x')
        peer.recv(1)
        peers.append(peer)
except ConnectionError:
    print(len(peers))
END";
    assert_eq!(purser.send("coder", script).ok(), "1024");
    purser.logged("refused 11.0.0.2:7: the container has 1024 connections open");
}

/// BusyBox's `cat` uses `sendfile`, which locks its output pipe while it waits for the socket.
#[test]
fn busybox_copies_a_connection_to_its_output_line_by_line() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let port = server.local_addr().unwrap().port();
    let config = format!("[agents.a]\n$AGENT\nnetwork = ['localhost:{port}']");
    let purser = Purser::start(&config, &[]);
    let send = purser.send("a", &format!("bash -c 'busybox cat </dev/tcp/localhost/{port}'"));
    let (mut peer, _) = wait_for("a connection", || server.accept().ok());
    for line in 1..=50 {
        writeln!(peer, "{line}").unwrap();
        wait_until("the line to be printed", || send.stdout().lines().count() == line);
    }
    drop(peer);
    assert_eq!(send.ok().lines().last(), Some("50"));
}

#[test]
fn a_loopback_port_with_no_server_refuses_as_usual_and_is_logged_with_the_line_that_forwards_it() {
    let _internet = Internet::enter();
    let server = TcpListener::bind("127.0.0.1:5432").unwrap();
    let config = "[tools.web]\n$HTTP_TOOL\n[agents.coder]\n$AGENT\ntools = ['web']";
    let purser = Purser::start(config, &[]);
    purser.running("web");
    // The proxy listens on 127.0.0.1:80, but not on [::1]:80.
    let script = "curl -gs '[::1]' '[::1]:6379'; curl -s localhost:5432; echo $?";
    assert_eq!(purser.send("coder", script).ok(), "7", "curl could not connect");
    purser.logged("refused localhost:6379");
    let refusal = purser.logged("refused localhost:5432: nothing in the container listens");
    let journal = purser.run(&["logs"]).ok();
    assert_eq!(journal.matches("refused localhost").count(), 2, "{journal}");

    let line = refusal["message"].as_str().unwrap().split_once("set ").unwrap().1;
    purser.reload(&format!("{config}\n{line}"));
    purser.run(&["stop", "coder"]).ok();
    let client = purser.send("coder", "bash -c 'cat </dev/tcp/localhost/5432'");
    server.set_nonblocking(true).unwrap();
    write!(wait_for("a connection", || server.accept().ok()).0, "hello").unwrap();
    assert_eq!(client.ok(), "hello");
}

#[test]
fn a_mongodb_driver_finds_those_servers_of_an_srv_record_that_the_network_allows() {
    let (internet, programs) = (Internet::enter(), fixture("network"));
    let mut names = Command::new(programs.join("usr/sbin/dnsmasq"));
    names.env("LD_LIBRARY_PATH", programs.join("libraries"));
    names.args([
        "--no-daemon",
        "--conf-file=/dev/null",
        "--no-resolv",
        "--no-hosts",
        "--log-queries",
    ]);
    names.args(["--local=/test/", "--txt-record=db.listed.test,replicaSet=main"]);
    // So many that the answer does not fit a datagram.
    let shards = (0..20).map(|it| (format!("shard{it}.listed.test"), "11.0.0.2"));
    for (host, address) in shards.chain([("inner.listed.test".into(), "10.0.0.2")]) {
        names.arg(format!("--srv-host=_mongodb._tcp.db.listed.test,{host},81"));
        names.arg(format!("--host-record={host},{address}"));
    }
    let names = Running::spawn(names);
    wait_until("dnsmasq to listen", || names.stderr().contains("started"));
    let mut purser = Purser::new(&format!(
        "[agents.coder]\nimage = 'host'\ncommand = ['sh']\nnetwork = ['*.listed.test']
        volumes = ['{}/python:/python:ro']\nenv.PYTHONPATH = '/python'",
        programs.display()
    ));
    internet.cover("/etc/resolv.conf", "nameserver 127.0.0.1\n");
    purser.up();

    let script = "python3 -c \"from pymongo.uri_parser import parse_uri
found = parse_uri('mongodb+srv://db.listed.test')
print(len(found['nodelist']), list(found['options'].values()).count('main'), '%s:%d' % min(found['nodelist']))\"";
    assert_eq!(purser.send("coder", script).ok(), "20 1 shard0.listed.test:81");
    assert_eq!(get(&purser, "shard0.listed.test:81"), "11.0.0.2");
    purser.logged("refused inner.listed.test:81, which an SRV record names");

    let script = "node -e \"for (const host of ['db.listed', 'smuggled'])
        dns.resolveSrv('_mongodb._tcp.' + host + '.test', (e, all) => console.log(e?.code ?? all.length))\" | sort";
    assert_eq!(purser.send("coder", script).ok(), "20\nENOTFOUND");
    purser.logged("refused smuggled.test; to allow it");
    let questions = names.stderr();
    assert!(questions.contains("query[SRV]") && !questions.contains("smuggled"), "{questions}");
}
