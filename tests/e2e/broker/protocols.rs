//! Both versions of HTTP, WebSocket, and AWS signatures.

use super::{KEY, World, agent};
use crate::harness::{assert_says, wait_until};

const ALL: &str =
    "hosts = ['localhost:@h1', 'localhost:@h2', 'localhost:@plain', 'localhost:@h2c']";

/// curl's options, and the version that the server should then get.
const WAYS: [(&str, &str); 6] = [
    ("--http1.1 https://localhost:@h1", "1.1"),
    ("--http2 https://localhost:@h1", "1.1"),
    ("--http1.1 https://localhost:@h2", "2.0"),
    ("--http2 https://localhost:@h2", "2.0"),
    ("--http2 http://localhost:@plain", "1.1"),
    ("--http2-prior-knowledge http://localhost:@h2c", "2.0"),
];

#[test]
fn each_version_reaches_each_and_an_echo_is_masked_wherever_it_comes() {
    let world = World::with_secret(ALL);
    for (way, version) in WAYS {
        let echoed = world.sh(&format!("echo $KEY; get -i --compressed {way}/echo"));
        let sent = format!("Bearer {}", echoed.lines().next().unwrap());
        assert_says(&echoed, &[&format!("x-echo: {sent}"), &format!("\r\n\r\n{sent}")]);
        assert!(!echoed.contains("R3al"), "{echoed}");
        let request = world.last_request();
        assert_eq!(request["httpVersion"], version, "{way}");
        assert_eq!(request["headers"]["authorization"], format!("Bearer {KEY}"));
        assert_eq!(request["headers"]["accept-encoding"], "identity");
    }
    let basic =
        "curl -sS -u me:$KEY https://localhost:@h1/echo | cut -c7- | base64 -d | grep -c $KEY";
    assert_eq!(world.sh(basic), "1");
}

#[test]
fn a_program_cannot_ask_for_an_echo_in_a_form_that_is_not_masked() {
    let world = World::with_secret(ALL);
    let get = |rest: &str| world.sh(&format!("get {}", rest.replace('@', "https://localhost:@h1")));
    assert_says(&get("--compressed @/gzip"), &["a compressed body", "remove `hosts`"]);
    let signed = "curl -sS --aws-sigv4 aws:amz:eu-west-1:sqs -u ID:$KEY -H \"X-Key: $KEY\"";
    assert_says(&world.sh(&format!("{signed} https://localhost:@h1/gzip")), &["a compressed body"]);
    assert_says(&get("-r 0-30 @/page"), &["a part of a page"]);
    assert_says(&get("-X TRACE @/"), &["refused TRACE"]);
    let placeholder = world.sh("echo $KEY");
    assert_eq!(get("@/lower"), format!("bearer {placeholder}"));
    assert_eq!(get("-r 0-999 @/page"), format!("Bearer {placeholder}"));
    assert_eq!(get("-r 2-7 @/file"), "stored");
    assert_eq!(
        world.sh("curl -sS --compressed -H 'Authorization: own' https://localhost:@h1/gzip"),
        "own"
    );

    assert_eq!(get(r#"--http1.1 -A $KEY -H "Content-Type: $KEY" -H 'TE: gzip' @/"#), "right");
    let headers = &world.last_request()["headers"];
    assert_eq!(headers["user-agent"], placeholder);
    assert_eq!(headers["content-type"], placeholder);
    assert_eq!(headers["te"], "trailers");
}

#[test]
fn the_pieces_of_a_response_do_not_show_whether_it_ends_with_a_right_guess_at_the_value() {
    let world = World::with_secret(ALL);
    let chunks = |guess: &str| {
        let answer = world.sh(&format!("get --raw -d {guess} localhost:@plain/chunk"));
        answer.lines().map(str::len).collect::<Vec<_>>()
    };
    assert_eq!(chunks("sk-test-R3a"), chunks("sk-test-R3b"));
}

#[test]
fn large_bodies_pass_whole_and_a_stream_passes_before_it_ends() {
    let world = World::with_secret(ALL);
    world.sh("head -c 3000000 /dev/urandom >/shared/large");
    for (way, _) in &WAYS[1..4] {
        world.sh(&format!("get -T - {way}/mirror </shared/large | cmp - /shared/large"));
        let stream =
            format!("get -N {way}/stream | {{ read first; echo $first; get {way}/finish; cat; }}");
        assert_eq!(world.sh(&stream), "first\nlast");
    }
}

#[test]
fn trailers_pass_in_both_directions_of_http2() {
    let world = World::with_secret(ALL);
    let script = r#"node -e '
        const session = require("http2").connect("https://localhost:@h2");
        const head = { ":method": "POST", ":path": "/echo", te: "trailers", authorization: process.env.KEY };
        const call = session.request(head, { waitForTrailers: true }).end("body").resume();
        call.on("wantTrailers", () => call.sendTrailers({ "x-sum": "7" }));
        call.on("trailers", (last) => console.log(last["x-last"] === process.env.KEY));
        call.on("close", () => session.close());'"#;
    assert_eq!(world.sh(script), "true");
    assert_eq!(world.last_request()["trailers"]["x-sum"], "7");
}

#[test]
fn a_websocket_gets_the_value_in_its_handshake_and_its_messages_are_masked() {
    let world = World::with_secret(ALL);
    let script = r#"node -e '
        const headers = { connection: "Upgrade", upgrade: "websocket", authorization: process.env.KEY,
            "sec-websocket-extensions": "permessage-deflate" };
        require("https").get("https://localhost:@h1", { headers }).on("upgrade", (_, socket, seen) => {
            socket.write("ask");
            socket.on("data", (more) => {
                seen = Buffer.concat([seen, more]);
                if (`${seen.subarray(2)}` === `${process.env.KEY}ask`) console.log("masked"), socket.end();
            });
        });'"#;
    assert_eq!(world.sh(script), "masked");
    wait_until("the handshake's record", || !world.requests().is_empty());
    let headers = &world.last_request()["headers"];
    assert_eq!(headers["authorization"], KEY);
    assert!(headers["sec-websocket-extensions"].is_null());
}

#[test]
fn a_request_that_was_signed_with_the_placeholder_is_signed_again_and_no_other_is() {
    let world = World::with_secret(ALL);
    let signed = |key: &str, rest: &str| {
        world.sh(&format!("curl -sS --aws-sigv4 aws:amz:eu-west-1:sqs -u AKIDEXAMPLE:{key} {rest}"))
    };
    assert_eq!(signed("$KEY", "'https://localhost:@h1/queue?a=1&b=2'"), "right");
    assert_eq!(signed("$KEY", "-d Action=Send https://localhost:@h2/"), "right");
    assert_eq!(world.last_request()["body"], "Action=Send");
    assert_eq!(signed("another", "https://localhost:@h1/"), "wrong");
    let chunks =
        "-H 'x-amz-content-sha256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD' https://localhost:@h1/";
    assert_says(&signed("$KEY", chunks), &["cannot sign each chunk"]);
}

#[test]
fn an_aws_secret_key_signs_but_is_never_put_into_a_header() {
    let config = agent("a", ALL).replace("env = 'KEY'", "env = 'AWS_SECRET_ACCESS_KEY'");
    let world = World::new(&[]).start(&config);
    let sign = "curl -sS --aws-sigv4 aws:amz:eu-west-1:sqs -u AKIDEXAMPLE:$KEY";
    let script =
        format!("KEY=$AWS_SECRET_ACCESS_KEY; {sign} -H \"X-Meta: $KEY\" https://localhost:@h1/");
    assert_eq!(world.sh(&script), "right");
    let sent = world.last_request()["headers"]["x-meta"].clone();
    assert_eq!(sent, world.sh("echo $AWS_SECRET_ACCESS_KEY"));
    assert_ne!(sent, KEY);
}

#[test]
fn a_connection_past_the_limit_is_closed_and_those_that_end_in_a_stream_free_their_places() {
    let world = World::with_secret(ALL);
    let script = "python3 -S <<'END'
import socket
def stream():
    peer = socket.create_connection(('localhost', @plain))
    try:
        peer.sendall(b'GET /stream HTTP/1.1\\r\\nHost: localhost\\r\\n\\r\\n')
        return peer if b' 200 ' in peer.recv(1000) else None
    except ConnectionError:
        return None
peers = list(iter(stream, None))
print(len(peers))
peers.clear()
while len(peers) < 256:
    peers += filter(None, [stream()])
END";
    assert_eq!(world.sh(script), "256");
    world.purser.logged("256 connections open to its secrets' hosts");
}
