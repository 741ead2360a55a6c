//! A server at the other end of a real scope.

use futures_util::StreamExt;
use purser_mcp::Server;
use purser_mcp::remote::{ChannelServer, Channels};
use purser_wire::payload::Kind;
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::{Channel, Exchange, Tags};
use purser_wire::{Event, Incoming, Link, Scope, Unanswered};
use tokio::task::spawn_local;

use crate::support::{MockControl, call, mock_server};

fn tags() -> Tags {
    Tags::begin_provider(Kind::Tool)
}

fn start() -> (Scope, MockControl) {
    let (server, mock) = mock_server();
    let server = ChannelServer::new(server);
    let (near, far) = Link::pair();
    let (scope, events) = purser_wire::Client::start(near).open("begin".into());
    spawn_local(async move {
        let (_events, mut connection) = (events, purser_wire::Server::start(far));
        let mut begin = connection.next().await.unwrap();
        while let Some(event) = begin.events.next().await {
            if let Event::Opened(Incoming { request, responder }) = event {
                let (channel, body) = tags().split(&request).unwrap();
                spawn_local(server.clone().answer(channel, body, responder));
            }
        }
    });
    (scope, mock)
}

#[actix_rt::test]
async fn results_errors_and_cancels_cross_a_scope() {
    let (scope, mut server) = start();
    let channels = Channels::new(scope, tags());

    let answered = call(&channels, r#"{"name": "a"}"#);
    let asked = server.asked().await;
    assert_eq!((asked.exchange, &asked.params[..]), (Exchange::CallTool, &br#"{"name": "a"}"#[..]));
    asked.reply(r#"{"b": 1}"#);
    assert_eq!(answered.await.unwrap().unwrap(), r#"{"b": 1}"#);

    let (failed, error) = (call(&channels, "null"), McpError::new(McpError::UNDELIVERED, "gone"));
    server.asked().await.answer.send(Err(error.clone())).unwrap();
    assert_eq!(failed.await.unwrap(), Err(error));

    let (abandoned, asked) = (call(&channels, "null"), server.asked().await);
    abandoned.abort();
    asked.cancelled().await;
}

#[actix_rt::test]
async fn a_body_that_is_empty_or_not_json_gets_a_bare_finish() {
    let (scope, _server) = start();
    for body in ["", "{", "{} {}"] {
        let request = tags().request(Channel::Exchange(Exchange::ListTools), body.as_bytes());
        assert_eq!(scope.open(request).one().await, Err(Unanswered::NotServed));
    }
}

#[actix_rt::test]
async fn notifications_flow_past_one_window_until_their_reader_leaves() {
    let (scope, mut server) = start();
    let channels = Channels::new(scope, tags());
    let mut notifications = channels.notifications();
    let subscriber = server.subscriber().await;
    let notification = format!(r#"{{"method":"{}"}}"#, "x".repeat(100_000));
    for _ in 0..10 {
        subscriber.send(notification.clone().into()).unwrap();
        assert!(notifications.next().await.unwrap() == notification);
    }
    drop(notifications);
    subscriber.closed().await;
}
