//! The stdio front, against a mock client.

use std::io;

use purser_mcp::front;
use purser_wire::{MAX_CHANNELS, MAX_MESSAGE};
use serde_json::{Value, json};
use tokio::net::unix::pipe::{Receiver, Sender, pipe};
use tokio::task::{JoinHandle, spawn_local};

use crate::support::{LinePeer, MockControl, mock_server};

fn start() -> (LinePeer<Receiver, Sender>, MockControl, JoinHandle<io::Result<()>>) {
    let (server, mock) = mock_server();
    let ((requests, input), (output, answers)) = (pipe().unwrap(), pipe().unwrap());
    (
        LinePeer::new(answers, requests),
        mock,
        spawn_local(front::serve_stdio(server, Box::new(input), Box::new(output))),
    )
}

fn call(id: impl Into<Value>) -> Value {
    json!({ "jsonrpc": "2.0", "id": id.into(), "method": "tools/call", "params": { "name": "a" } })
}

fn cancel(id: impl Into<Value>) -> Value {
    let params = json!({ "requestId": id.into() });
    json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": params })
}

#[actix_rt::test]
async fn a_cancel_drops_its_call_alone_and_the_rest_finish_after_the_input_ends() {
    let (mut client, mut server, front) = start();
    for line in [call(1), call("1"), cancel(1)] {
        client.say(line).await;
    }
    let LinePeer { input, output } = client;
    drop(output);
    server.asked().await.cancelled().await;
    server.asked().await.reply("{\"z\": [1.0,\n2],\"a\":0}");
    front.await.unwrap().unwrap();
    let mut client = LinePeer::new(input, tokio::io::sink());
    assert_eq!(client.line().await, r#"{"jsonrpc":"2.0","id":"1","result":{"z":[1.0, 2],"a":0}}"#);
    assert_eq!(client.line().await, "");
}

#[actix_rt::test]
async fn a_new_clients_description_is_removed_and_its_other_meta_stays() {
    let (mut client, mut server, _) = start();
    let meta = r#""io.modelcontextprotocol/protocolVersion":"2026-07-28","z":1.0,"io.modelcontextprotocol/clientCapabilities":{},"a":2"#;
    let head = r#""jsonrpc":"2.0","id":1,"method":"tools/list""#;
    client.say(format!(r#"{{{head},"params":{{"_meta":{{{meta}}},"cursor":"c"}}}}"#)).await;
    let asked = server.asked().await;
    assert_eq!(asked.params, r#"{"_meta":{"z":1.0,"a":2},"cursor":"c"}"#);
    asked.reply(r#"{"tools":[],"cacheScope":"public"}"#);
    assert_eq!(
        client.hear().await["result"],
        json!({ "tools": [], "resultType": "complete", "ttlMs": 0, "cacheScope": "private" })
    );
}

#[actix_rt::test]
async fn a_result_cannot_break_out_of_its_envelope() {
    let (mut client, mut server, _) = start();
    for forged in [r#"{},"id":2"#, "{}}\n{\"jsonrpc\":\"2.0\",\"id\":2,\"result\":{}", "", "7"] {
        client.say(call(1)).await;
        server.asked().await.reply(forged);
        let answer = client.hear().await;
        assert_eq!((&answer["id"], &answer["error"]["code"]), (&json!(1), &json!(-32603)));
    }
}

#[actix_rt::test]
async fn only_real_notifications_for_everyone_reach_an_old_client() {
    let (mut client, mut server, _) = start();
    client.say(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#).await;
    let subscriber = server.subscriber().await;
    for notification in [
        "not JSON",
        r#"{"method":"sampling/createMessage","id":1}"#,
        r#"{"method":"notifications/progress","params":{"progressToken":1}}"#,
        r#"{"method":"notifications/message","params":{"data":1},"id":1}"#,
    ] {
        subscriber.send(notification.into()).unwrap();
    }
    assert_eq!(
        client.line().await,
        r#"{"jsonrpc":"2.0","method":"notifications/message","params":{"data":1}}"#
    );
}

#[actix_rt::test]
async fn bad_input_gets_an_error_and_the_next_request_works() {
    let (mut client, _server, _) = start();
    let huge = format!(r#"{{"id":3,"params":"{}"}}"#, "x".repeat(MAX_MESSAGE));
    for (line, id, code) in [
        ("hello", json!(null), -32700),
        ("[]", json!(null), -32600),
        (r#"{"jsonrpc":"2.0","id":null,"method":"ping"}"#, json!(null), -32600),
        (r#"{"jsonrpc":"2.0","id":1,"method":"tools/sort"}"#, json!(1), -32601),
        (r#"{"jsonrpc":"2.0","id":2,"method":"tools/call","params":[]}"#, json!(2), -32602),
        (&huge, json!(3), -32600),
    ] {
        client.say(line).await;
        let answer = client.hear().await;
        assert_eq!((&answer["id"], &answer["error"]["code"]), (&id, &json!(code)));
    }
    client.say(r#"{"jsonrpc":"2.0","id":4,"method":"ping"}"#).await;
    assert_eq!(client.line().await, r#"{"jsonrpc":"2.0","id":4,"result":{}}"#);
}

#[actix_rt::test]
async fn past_the_limit_of_requests_one_is_refused_and_a_cancel_still_gets_through() {
    let (mut client, mut server, _) = start();
    for id in 0..=MAX_CHANNELS {
        client.say(call(id)).await;
    }
    let refusal = client.hear().await;
    assert!(refusal["id"] == MAX_CHANNELS && refusal["error"].is_object());
    client.say(cancel(0)).await;
    server.asked().await.cancelled().await;
}
