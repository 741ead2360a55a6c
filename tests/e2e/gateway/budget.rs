//! What a client can make the daemon hold: memory for messages in flight, and connections.

use std::io::{Read, Write};
use std::net::TcpStream;

use purser_wire::MAX_MESSAGE;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

use crate::harness::{Purser, Signal, assert_says, token, wait_until};

const CONFIG: &str = "
    [tools.bad]
    $HOSTILE_TOOL
    scope = 'global'
    timeout = '10m'
    secrets.LOGIN = { mode = 'rotating', file = '/login/token' }
    [agents.editor]
    $AGENT
    tools = ['bad']
    bind.LOGIN = 'login'
    [agents.other]
    tools = ['bad']
    bind.LOGIN = 'login'";

/// The size of the answer to `bad_large`. Four of them fit in an agent's share.
const LARGE: usize = 30 << 20;
/// More than the agent's share and both ends of the tool's link hold together.
const CALLS: usize = 30;

fn start() -> Purser {
    let purser = Purser::start(CONFIG, &[("login", "token-0")]);
    purser.running("bad");
    purser
}

fn call(id: usize, params: Value) -> String {
    json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params }).to_string()
}

fn response(mut stream: TcpStream) -> String {
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[track_caller]
fn assert_holds_little(purser: &Purser) {
    let status = purser.daemon().process().file("status");
    let resident = status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap();
    let mib = resident.parse::<usize>().unwrap() >> 10;
    assert!(mib < 320, "the daemon holds {mib} MiB");
}

/// Has the shared tool answer all the calls of `editor`, whose client is not reading by now.
#[track_caller]
fn assert_others_go_on(purser: &Purser) {
    assert_eq!(purser.call("other", "bad_release", json!({})).ok().len(), LARGE);
    assert_eq!(purser.vault_get("login"), "token-1");
    purser.call("editor", "bad_mirror", json!({})).ok();
    assert_holds_little(purser);
    purser.logged("refusing large messages: agent editor's unread answers");
}

#[track_caller]
fn assert_only_a_share_was_kept(answers: impl Iterator<Item = impl AsRef<str>>) {
    let (dropped, whole): (Vec<_>, Vec<_>) =
        answers.partition(|it| it.as_ref().contains("its answer was dropped"));
    assert!(whole.iter().all(|it| it.as_ref().len() > LARGE));
    assert!((1..=4).contains(&whole.len()), "{} answers were kept", whole.len());
    assert_eq!(whole.len() + dropped.len(), CALLS);
}

fn leave_http_answers_unread(params: Value, content_type: &str) {
    let purser = start();
    let send = |id| {
        let body = call(id, params.clone());
        purser.start_post("editor", body.len(), &body)
    };
    let streams: Vec<_> = (0..CALLS).map(send).collect();
    purser.wait_for_file(&format!("shared/waiting-{CALLS}"));
    assert_others_go_on(&purser);
    let answers: Vec<_> = streams.into_iter().map(response).collect();
    assert_only_a_share_was_kept(answers.iter());
    assert!(answers.iter().any(|it| it.len() > LARGE && it[..100].contains(content_type)));
    assert_eq!(purser.call("editor", "bad_release", json!({})).ok().len(), LARGE);
}

#[test]
fn json_answers_that_nobody_reads_fill_only_their_agents_share() {
    leave_http_answers_unread(json!({ "name": "bad_large" }), "application/json");
}

#[test]
fn event_streams_that_nobody_reads_fill_only_their_agents_share() {
    let params = json!({ "name": "bad_large", "_meta": { "progressToken": 1 } });
    leave_http_answers_unread(params, "text/event-stream");
}

#[test]
fn a_stopped_client_of_the_control_socket_fills_only_its_agents_share() {
    let purser = start();
    let mut client = purser.run(&["-c", "purser.toml", "mcp", "editor"]);
    (0..CALLS).for_each(|id| client.write(&(call(id, json!({ "name": "bad_large" })) + "\n")));
    purser.wait_for_file(&format!("shared/waiting-{CALLS}"));
    client.process().signal(Signal::STOP);
    assert_others_go_on(&purser);
    client.process().signal(Signal::CONT);
    assert_only_a_share_was_kept(client.ok().lines());
}

#[test]
fn a_container_that_reads_none_of_its_answers_fills_only_its_agents_share() {
    let purser = start();
    let ask = "echo bad_large | python3 -S /programs/mcp_call.py >/shared/answer-$n 2>&1";
    let message = purser.send("editor", &format!("for n in $(seq {CALLS}); do {ask} & done; wait"));
    purser.wait_for_file(&format!("shared/waiting-{CALLS}"));
    let proxy = purser.agent("editor").process();
    proxy.signal(Signal::STOP);
    assert_others_go_on(&purser);
    proxy.signal(Signal::CONT);
    message.ok();
    let answers = (1..=CALLS).map(|n| purser.read(&format!("shared/answer-{n}")) + "\n");
    assert_only_a_share_was_kept(answers);
}

#[test]
fn unfinished_requests_fill_only_their_agents_share_and_later_ones_are_refused_unrun() {
    let purser = start();
    let arguments = json!({ "text": "x".repeat(10 << 20) }).to_string();
    let large = call(1, json!({ "name": "bad_mirror" }))
        .replace("mirror\"", &format!("mirror\",\"arguments\":{arguments}"));
    let post = |agent| purser.post(agent, large.len(), &large);
    // It is more than the sockets buffer, so the daemon has begun to read it.
    let unfinished = [(); 2].map(|()| purser.start_post("editor", 60 << 20, &" ".repeat(LARGE)));

    let refusal = ["the request was not run", "agent editor's requests in flight"];
    assert_says(&post("editor"), &[&["429"][..], &refusal].concat());
    purser.run(&["call", "editor", "bad_mirror", "-"]).input(&arguments).fails(1, &refusal);
    purser.call("editor", "bad_mirror", json!({})).ok();
    assert_says(&post("other"), &["200 OK", "result"]);

    drop(unfinished);
    wait_until("room for the request", || post("editor").contains("200 OK"));
}

#[test]
fn a_request_and_its_answer_may_both_be_as_large_as_a_message() {
    let purser = Purser::start("[tools.box]\n$TOOL\n[agents.editor]\ntools = ['box']", &[]);
    let text = "x".repeat(MAX_MESSAGE - 1024);
    let request = call(1, json!({ "name": "box_echo", "arguments": { "text": "TEXT" } }));
    let request = request.replace("TEXT", &text);
    assert!(purser.post("editor", request.len(), &request).len() > text.len());
    let echo = purser.run(&["call", "editor", "box_echo", "-"]);
    assert!(echo.input(&format!(r#"{{"text":"{text}"}}"#)).ok() == text);
}

#[test]
fn logs_that_a_tool_asks_for_and_never_reads_fill_only_its_share() {
    let mut purser = Purser::new(
        "[tools.box]
        $TOOL
        permissions = [{ agents = { actions = ['logs'], within = 'self' } }]
        [agents.editor]
        tools = ['box']",
    );
    let line = json!({
        "time": "2020-01-01T00:00:00Z", "level": "info", "actor": "agent", "agent": "editor",
        "origin": "output", "message": "x".repeat(8 << 10),
    });
    purser.up();
    purser.down(Signal::TERM);
    purser.write(".purser/logs/output-000009.jsonl", &format!("{line}\n").repeat(1000));
    purser.up();
    let _asker = purser.sh("editor", "box", "python3 -S /programs/unread_logs.py");
    purser.logged("refusing large messages: the logs that a tool has not read");
    assert_holds_little(&purser);
}

/// Leaves `server` 1,024 descriptors, and opens more connections than that.
fn open_idle_connections(server: &Purser, url: &str) -> Vec<TcpStream> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    server.daemon().process().limit_descriptors(1024);
    let address = url.split('/').nth(2).unwrap();
    (0..1050).map(|_| TcpStream::connect(address).unwrap()).collect()
}

#[track_caller]
fn assert_idle_connections_were_limited(server: &Purser) {
    assert!(server.daemon().process().descriptors() < 256);
    let lines = || server.daemon().stderr().matches("128 connections have shown no token").count();
    wait_until("the warning", || lines() > 0);
    assert!(lines() < 5);
}

#[test]
fn idle_connections_with_no_token_keep_no_client_and_no_command_out() {
    let purser = Purser::start("[tools.box]\n$TOOL\n[agents.editor]\ntools = ['box']", &[]);
    let params = json!({ "name": "box_block", "arguments": { "until": "/shared/go" } });
    let request = call(1, params);
    let earlier = purser.start_post("editor", request.len(), &request);
    purser.logged("blocked");

    let mut idle = open_idle_connections(&purser, &purser.access("editor").url);
    assert_idle_connections_were_limited(&purser);
    assert_eq!(purser.ps().agents.len(), 1);
    let echo = call(2, json!({ "name": "box_echo", "arguments": { "text": "served" } }));
    assert_says(&purser.post("editor", echo.len(), &echo), &["served"]);

    // The newest is closed for being late, and a connection with a token outlasts it.
    let mut newest = idle.pop().unwrap();
    newest.write_all(b"GET /healthz HT").ok();
    newest.set_nonblocking(true).unwrap();
    wait_until("the daemon to hang up", || {
        !newest.peek(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    });
    purser.write("shared/go", "");
    assert_says(&response(earlier), &["released"]);
}

#[test]
fn idle_connections_with_no_token_keep_no_daemon_from_its_provider() {
    let mut provider = Purser::provider("listen = '127.0.0.1:0'");
    let url = provider.provide();
    let daemon = Purser::start(&provider.table(&url), &[("far", &token("one"))]);
    let _idle = open_idle_connections(&provider, &url);
    assert_idle_connections_were_limited(&provider);
    let providers = daemon.run(&["providers", "--json"]).json();
    assert_eq!((&providers[1]["name"], &providers[1]["reachable"]), (&json!("far"), &json!(true)));
}
