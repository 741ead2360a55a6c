//! The client on HTTP, against a mock program.

use purser_mcp::client::Client;
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::mcp::McpError;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpSocket};

use crate::support::{LinePeer, call, http_front, loopback, mock_server, parse};

struct Connection(LinePeer<OwnedReadHalf, OwnedWriteHalf>);

impl Connection {
    async fn accept(listener: &TcpListener) -> Self {
        let (input, output) = listener.accept().await.unwrap().0.into_split();
        Self(LinePeer::new(input, output))
    }

    /// The next request's session, and its body.
    async fn request(&mut self) -> (Option<String>, Value) {
        let (mut session, mut length) = (None, 0);
        loop {
            let line = self.0.line().await;
            match line.split_once(": ") {
                Some(("mcp-session-id", id)) => session = Some(id.into()),
                Some(("content-length", bytes)) => length = bytes.parse().unwrap(),
                _ if line.is_empty() => break,
                _ => {}
            }
        }
        let mut body = vec![0; length];
        self.0.input.read_exact(&mut body).await.unwrap();
        (session, parse(body))
    }

    async fn respond(&mut self, status_and_headers: &str, body: &str) {
        let length = body.len();
        let response =
            format!("HTTP/1.1 {status_and_headers}\r\ncontent-length: {length}\r\n\r\n{body}");
        self.0.output.write_all(response.as_bytes()).await.unwrap();
    }

    /// Answers the handshake, and returns the session of the request after it.
    async fn negotiate(&mut self, session: &str) -> Option<String> {
        let (none, initialize) = self.request().await;
        assert_eq!((none, &initialize["method"]), (None, &json!("initialize")));
        let info = json!({ "protocolVersion": "2025-11-25", "capabilities": {} });
        let info = json!({ "jsonrpc": "2.0", "id": initialize["id"], "result": info });
        self.respond(&format!("200 OK\r\nmcp-session-id: {session}"), &info.to_string()).await;
        assert_eq!(self.request().await.1["method"], "notifications/initialized");
        self.respond("202 Accepted", "").await;
        let (session, call) = self.request().await;
        assert_eq!(call["method"], "tools/call");
        session
    }
}

#[actix_rt::test]
async fn a_forgotten_session_is_opened_again_on_the_same_connection() {
    let (listener, address) = loopback().await;
    let answer = call(&Client::http(address, "/mcp"), "{}");
    let mut connection = Connection::accept(&listener).await;
    assert_eq!(connection.negotiate("one").await.unwrap(), "one");
    connection.respond("404 Not Found", "").await;
    assert_eq!(connection.negotiate("two").await.unwrap(), "two");
    connection.respond("200 OK", r#"{"jsonrpc":"2.0","id":4,"result":{"a": 1}}"#).await;
    assert_eq!(answer.await.unwrap().unwrap(), r#"{"a": 1}"#);
}

#[actix_rt::test]
async fn the_first_exchange_waits_for_the_program_to_listen() {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let _waiting = call(&Client::http(socket.local_addr().unwrap(), "/mcp"), "{}");
    // By the end of another whole exchange, the first connect has been refused.
    let (server, mut mock) = mock_server();
    let _other = call(&Client::http(http_front(server).await.0, "/"), "{}");
    let _asked = mock.asked().await;

    let mut connection = Connection::accept(&socket.listen(1).unwrap()).await;
    assert_eq!(connection.request().await.1["method"], "initialize");
}

#[actix_rt::test]
async fn a_call_that_was_sent_is_lost_with_the_program_and_a_later_one_is_undelivered() {
    let (listener, address) = loopback().await;
    let client = Client::http(address, "/mcp");
    let sent = call(&client, "{}");
    let mut connection = Connection::accept(&listener).await;
    connection.negotiate("one").await;
    drop((connection, listener));
    assert_eq!(sent.await.unwrap().unwrap_err().code, McpError::INTERNAL);
    assert_eq!(call(&client, "{}").await.unwrap().unwrap_err().code, McpError::UNDELIVERED);
}

#[actix_rt::test]
async fn closing_fails_a_call_that_is_never_answered() {
    let (server, mut mock) = mock_server();
    let client = Client::http(http_front(server).await.0, "/");
    let pending = call(&client, "{}");
    let _asked = mock.asked().await;
    client.close();
    assert_eq!(pending.await.unwrap().unwrap_err().code, McpError::INTERNAL);
}

#[actix_rt::test]
async fn an_oversized_answer_is_refused_by_its_announced_length() {
    let (listener, address) = loopback().await;
    let answer = call(&Client::http(address, "/mcp"), "{}");
    let mut connection = Connection::accept(&listener).await;
    connection.negotiate("one").await;
    connection.0.say(format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r", MAX_MESSAGE + 1)).await;
    assert!(answer.await.unwrap().unwrap_err().message.contains("limit"));
}

#[actix_rt::test]
async fn a_wrong_path_is_named_as_a_likely_cause() {
    let (listener, address) = loopback().await;
    let answer = call(&Client::http(address, "/wrong"), "{}");
    let mut connection = Connection::accept(&listener).await;
    for method in ["initialize", "server/discover"] {
        assert_eq!(connection.request().await.1["method"], method);
        connection.respond("404 Not Found", "<html>").await;
    }
    let message = answer.await.unwrap().unwrap_err().message;
    assert!(message.contains("404") && message.contains("path"), "{message}");
}
