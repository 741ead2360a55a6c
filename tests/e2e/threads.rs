//! Agents on different threads of one daemon.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Client, DEADLINE, Generation, Purser};

/// `first` is on the main thread, and each other agent on a thread of its own.
const CONFIG: &str = "threads = 3
    [tools.own]
    $TOOL
    [tools.shared]
    $TOOL
    scope = 'global'
    [agents.first]
    tools = ['own', 'shared']
    [agents.second]
    tools = ['own', 'shared']
    [agents.third]
    tools = ['own', 'shared']";

/// One connection that is kept, as a client's pool keeps it for every path of a host.
struct Kept(BufReader<TcpStream>);

impl Kept {
    fn open(purser: &Purser) -> Self {
        let url = purser.access("first").url;
        let stream = TcpStream::connect(url.split('/').nth(2).unwrap()).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        Self(BufReader::new(stream))
    }

    /// The status, and the text of the result.
    fn sh(&mut self, agent: &str, token: &str, command: &str) -> (u16, String) {
        let params = json!({ "name": "own_sh", "arguments": { "command": command } });
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
        let (body, head) =
            (body.to_string(), format!("Host: localhost\r\nAuthorization: Bearer {token}"));
        let length = body.len();
        let request = format!(
            "POST /agents/{agent}/mcp HTTP/1.1\r\n{head}\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let head: Vec<_> =
            (&mut self.0).lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
        let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")).unwrap();
        let mut answer = vec![0; length.parse().unwrap()];
        self.0.read_exact(&mut answer).unwrap();
        let answer: Value = serde_json::from_slice(&answer).unwrap();
        let text = answer["result"]["content"][0]["text"].as_str().unwrap_or_default();
        (head[0].split(' ').nth(1).unwrap().parse().unwrap(), text.to_owned())
    }
}

/// How often the daemon's main thread has left its core.
fn main_thread_switches(purser: &Purser) -> u64 {
    let status = purser.daemon().process().file("status");
    let counts = status.lines().filter_map(|line| line.split_once("ctxt_switches:"));
    counts.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum()
}

#[test]
fn the_calls_of_an_agent_on_another_thread_do_not_wake_the_main_thread() {
    const CALLS: u64 = 200;
    let purser = Purser::start(CONFIG, &[]);
    let access = purser.access("second");
    for mut client in [
        Client::http(Generation::Handshake, &access.url, &access.token),
        Client::stdio(Generation::Handshake, &purser, "second"),
    ] {
        let mut call = || assert_eq!(client.call("own_sh", json!({ "command": "printf 1" })), "1");
        call();
        ["first", "second"]
            .into_iter()
            .for_each(|agent| drop(purser.sh(agent, "shared", ":").ok()));
        purser.sh("first", "own", ":").ok();
        let before = main_thread_switches(&purser);
        (0..CALLS).for_each(|_| call());
        // Its timers wake it a few times.
        let switches = main_thread_switches(&purser) - before;
        assert!(switches < CALLS / 2, "it ran {switches} times");
    }
}

#[test]
fn one_connection_serves_agents_on_every_thread_each_with_only_its_own_token() {
    let purser = Purser::start(CONFIG, &[]);
    let agents = ["second", "third", "first"].map(|agent| (agent, purser.access(agent).token));
    let mut connection = Kept::open(&purser);
    for (agent, token) in &agents {
        connection.sh(agent, token, &format!("printf {agent} > /tmp/name"));
    }
    for (agent, token) in &agents {
        assert_eq!(connection.sh(agent, token, "cat /tmp/name"), (200, (*agent).to_owned()));
        let large = connection.sh(agent, token, "head -c 3000000 /dev/zero | tr '\\0' x").1;
        assert!(large == "x".repeat(3_000_000));
        for (other, _) in agents.iter().filter(|(other, _)| other != agent) {
            assert_eq!(connection.sh(other, token, "true").0, 401);
        }
    }
}

#[test]
fn a_kept_connection_takes_only_the_present_token_of_an_agent_that_was_renewed_or_replaced() {
    let purser = Purser::start(CONFIG, &[]);
    let (mut connection, first) = (Kept::open(&purser), purser.access("third").token);
    let mut status = |token: &str| connection.sh("third", token, "true").0;
    assert_eq!(status(&first), 200);

    purser.run(&["url", "third", "--renew"]).ok();
    let renewed = purser.access("third").token;
    assert_eq!([status(&first), status(&renewed)], [401, 200]);

    purser.reload(&CONFIG.replace("agents.third", "agents.other"));
    assert_eq!(status(&renewed), 401);
    purser.reload(CONFIG);
    assert_eq!([status(&renewed), status(&purser.access("third").token)], [401, 200]);
}

#[test]
fn agents_on_different_threads_share_one_container_of_a_global_service() {
    let purser = Purser::start(CONFIG, &[]);
    let calls =
        ["first", "second", "third"].map(|it| purser.sh(it, "shared", "echo >> /tmp/calls"));
    calls.into_iter().for_each(|call| drop(call.ok()));
    assert_eq!(purser.sh("third", "shared", "wc -l < /tmp/calls").ok(), "3");
}

#[test]
fn another_number_of_threads_needs_a_restart() {
    let purser = Purser::start("threads = 1", &[]);
    purser.configure("threads = 2");
    purser.run(&["reload"]).fails(2, &["threads", "restart"]);
    purser.configure("threads = 0");
    purser.run(&["check"]).fails(2, &["threads", "from 1 to 1024"]);
}
