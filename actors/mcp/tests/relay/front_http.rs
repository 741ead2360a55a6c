//! The HTTP front, against mock clients.

use std::net::SocketAddr;
use std::time::Duration;

use purser_mcp::notice;
use purser_wire::MAX_MESSAGE;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{http_front, mock_server};

const CALL: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a"}}"#;
const CANCEL: &str =
    r#"{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}"#;
const INITIALIZE: &str =
    r#"{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-06-18"}}"#;

async fn send(address: SocketAddr, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    stream
}

async fn post(address: SocketAddr, path: &str, headers: &[&str], body: &str) -> TcpStream {
    let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
    let head = format!("POST {path} HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n{headers}");
    send(address, &format!("{head}content-length: {}\r\n\r\n{body}", body.len())).await
}

async fn response(mut stream: TcpStream) -> String {
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

async fn status(stream: TcpStream) -> u16 {
    response(stream).await[9..12].parse().unwrap()
}

/// The header of a new session.
async fn session(address: SocketAddr) -> String {
    let response = response(post(address, "/", &[], INITIALIZE).await).await;
    assert!(response.contains(r#""protocolVersion":"2025-06-18""#));
    response.lines().find(|line| line.starts_with("mcp-session-id")).unwrap().into()
}

#[actix_rt::test]
async fn a_cancel_reaches_only_the_call_of_its_own_session_on_its_own_path() {
    let (server, mut mock) = mock_server();
    let (address, _front) = http_front(server).await;
    let (ours, theirs) = (session(address).await, session(address).await);
    let mut others = Vec::new();
    for (path, headers) in [("/", &[&*theirs][..]), ("/other", &[&*ours]), ("/", &[])] {
        others.push((post(address, path, headers, CALL).await, mock.asked().await));
    }
    let (cancelled, asked) = (post(address, "/", &[&ours], CALL).await, mock.asked().await);

    assert_eq!(status(post(address, "/", &[], CANCEL).await).await, 202);
    assert_eq!(status(post(address, "/", &[&ours], CANCEL).await).await, 202);
    asked.cancelled().await;
    assert!(!response(cancelled).await.contains("jsonrpc"));
    for (stream, asked) in others {
        asked.reply("{}");
        assert!(response(stream).await.contains(r#""id":1,"result":{}"#));
    }
}

#[actix_rt::test]
async fn a_closed_connection_cancels_its_call() {
    let (server, mut mock) = mock_server();
    let (address, _front) = http_front(server).await;
    let (stream, asked) = (post(address, "/", &[], CALL).await, mock.asked().await);
    drop(stream);
    asked.cancelled().await;
}

#[actix_rt::test]
async fn a_session_that_this_process_never_opened_is_served() {
    let (server, mut mock) = mock_server();
    let (address, _front) = http_front(server).await;
    let stream = post(address, "/", &["mcp-session-id: from-before-a-restart"], CALL).await;
    mock.asked().await.reply("{}");
    assert_eq!(status(stream).await, 200);
}

#[actix_rt::test]
async fn dropping_the_listener_closes_its_connections() {
    let (server, mut mock) = mock_server();
    let (address, front) = http_front(server).await;
    let (stream, asked) = (post(address, "/", &[], CALL).await, mock.asked().await);
    front.abort();
    assert_eq!(response(stream).await, "");
    asked.cancelled().await;
}

#[actix_rt::test]
async fn a_foreign_origin_or_host_is_forbidden() {
    let (address, _front) = http_front(mock_server().0).await;
    for (origin, expected) in [("http://a.test", 403), ("null", 403), ("http://localhost:1", 200)] {
        let stream = post(address, "/", &[&format!("origin: {origin}")], INITIALIZE).await;
        assert_eq!(status(stream).await, expected, "{origin}");
    }
    let rebound =
        send(address, "GET / HTTP/1.1\r\nhost: a.test\r\nconnection: close\r\n\r\n").await;
    assert_eq!(status(rebound).await, 403);
}

#[actix_rt::test]
async fn an_oversized_body_is_refused_before_it_is_sent() {
    let (address, _front) = http_front(mock_server().0).await;
    let length = MAX_MESSAGE + 1;
    let head = format!("POST / HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n");
    assert_eq!(status(send(address, &head).await).await, 413);
}

#[actix_rt::test]
async fn a_new_clients_headers_must_match_its_body() {
    let (address, _front) = http_front(mock_server().0).await;
    let call = |version| {
        let meta = json!({
            "io.modelcontextprotocol/protocolVersion": version,
            "io.modelcontextprotocol/clientCapabilities": {},
        });
        let params = json!({ "name": "a", "_meta": meta });
        json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }).to_string()
    };
    let (version, method) = ("mcp-protocol-version: 2026-07-28", "mcp-method: tools/call");
    for (headers, body, code) in [
        (&[version, method, "mcp-name: b"][..], call("2026-07-28"), "-32020"),
        (&[version, method, "mcp-name: a", "mcp-name: b"], call("2026-07-28"), "-32020"),
        (&[version, "mcp-name: a"], call("2026-07-28"), "-32020"),
        (&[method, "mcp-name: a"], call("2026-07-28"), "-32020"),
        (&[version, method, "mcp-name: a"], CALL.into(), "-32602"),
        (&["mcp-protocol-version: 2099-01-01"], call("2099-01-01"), "-32022"),
    ] {
        let response = response(post(address, "/", headers, &body).await).await;
        assert!(response.starts_with("HTTP/1.1 400") && response.contains(code), "{response}");
    }
}

/// Lets the clock run for `minutes`, without taking that long.
async fn skip(minutes: u64) {
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(60 * minutes)).await;
    tokio::time::resume();
}

#[actix_rt::test]
async fn an_idle_session_loses_its_subscriptions_after_an_hour_even_if_no_other_opens() {
    let (server, mut mock) = mock_server();
    let (address, _front) = http_front(server).await;
    let session = session(address).await;
    let subscribe =
        r#"{"jsonrpc":"2.0","id":1,"method":"resources/subscribe","params":{"uri":"a"}}"#;
    let (stream, watch) = (post(address, "/", &[&session], subscribe).await, mock.asked().await);
    watch.caller.unwrap().notify(&notice::bare(notice::ACKNOWLEDGED));
    assert_eq!(status(stream).await, 200);

    // The hour starts when the client's stream ends.
    let get = format!("GET / HTTP/1.1\r\nhost: localhost\r\n{session}\r\n\r\n");
    let (events, subscriber) = (send(address, &get).await, mock.subscriber().await);
    skip(90).await;
    drop(events);
    subscriber.closed().await;
    skip(55).await;
    assert!(!watch.answer.is_closed());
    skip(10).await;
    assert!(watch.answer.is_closed());
}

#[actix_rt::test]
async fn a_body_of_unknown_length_is_read_whole() {
    let (server, mut mock) = mock_server();
    let (address, _front) = http_front(server).await;
    let call = CALL.replace(r#""a""#, &format!(r#""{}""#, "a".repeat(1 << 20)));
    let head = "POST / HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n";
    let _stream = send(address, &format!("{head}{:x}\r\n{call}\r\n0\r\n\r\n", call.len())).await;
    assert_eq!(mock.asked().await.params.len(), (1 << 20) + r#"{"name":""}"#.len());
}
