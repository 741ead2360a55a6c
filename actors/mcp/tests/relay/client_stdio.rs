//! The client on stdio, against a mock program.

use futures_util::{FutureExt, StreamExt};
use purser_mcp::Server;
use purser_mcp::client::Client;
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::mcp::{Answer, McpError};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::{Receiver, Sender, pipe};
use tokio::task::JoinHandle;

use crate::support::{LinePeer, Printed, TOOLS_CHANGED, call, parse};

type Program = LinePeer<Receiver, Sender>;

fn start() -> (Client, Program, Printed) {
    let ((stdin, input), (output, stdout)) = (pipe().unwrap(), pipe().unwrap());
    let print = Printed::default();
    let heard = print.clone();
    let hear = move |line: &[u8]| heard.borrow_mut().push(String::from_utf8_lossy(line).into());
    (Client::stdio(stdout, stdin, hear), LinePeer::new(input, output), print)
}

async fn reply(program: &mut Program, request: &Value, result: Value) {
    program.say(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result })).await;
}

async fn negotiate(program: &mut Program, initialize: &Value) {
    assert_eq!(initialize["method"], "initialize");
    let info = json!({ "protocolVersion": "2024-11-05", "capabilities": { "tools": {} } });
    reply(program, initialize, info).await;
    assert_eq!(program.hear().await["method"], "notifications/initialized");
}

/// A client whose first call the program has read.
async fn busy() -> (Client, Program, Printed, JoinHandle<Answer>, Value) {
    let (client, mut program, print) = start();
    let first = call(&client, "{}");
    let initialize = program.hear().await;
    negotiate(&mut program, &initialize).await;
    let request = program.hear().await;
    (client, program, print, first, request)
}

/// A call that is in the pipe, unread.
async fn unread_call(client: &Client, program: &Program) -> JoinHandle<Answer> {
    let unread = call(client, "{}");
    while rustix::io::ioctl_fionread(program.input.get_ref()).unwrap() == 0 {
        tokio::task::yield_now().await;
    }
    unread
}

async fn error(call: JoinHandle<Answer>) -> McpError {
    call.await.unwrap().unwrap_err()
}

#[actix_rt::test]
async fn the_handshake_is_made_once_even_if_the_exchange_that_began_it_leaves() {
    let (client, mut program, _) = start();
    let impatient = call(&client, r#"{"name":"impatient"}"#);
    let initialize = program.hear().await;
    impatient.abort();
    let _calls = [call(&client, r#"{"name":"a"}"#), call(&client, r#"{"name":"a"}"#)];
    negotiate(&mut program, &initialize).await;
    let (one, two) = (program.hear().await, program.hear().await);
    assert_eq!([&one["params"]["name"], &two["params"]["name"]], ["a", "a"]);
    assert_ne!(one["id"], two["id"]);
}

#[actix_rt::test]
async fn a_refused_handshake_is_reported_with_the_programs_error() {
    let (client, mut program, _) = start();
    let refused = call(&client, "{}");
    for message in ["no API key", "unknown method"] {
        let (id, error) = (&program.hear().await["id"], json!({ "code": -1, "message": message }));
        program.say(json!({ "jsonrpc": "2.0", "id": id, "error": error })).await;
    }
    assert_eq!(error(refused).await.message, "the program refused the MCP handshake: no API key");
}

#[actix_rt::test]
async fn a_program_that_knows_no_initialize_is_spoken_to_in_the_new_generation() {
    let (client, mut program, _) = start();
    let answer = call(&client, r#"{"_meta":{"mine":1}}"#);
    let (id, unknown) = (&program.hear().await["id"], json!({ "code": -32601, "message": "" }));
    program.say(json!({ "jsonrpc": "2.0", "id": id, "error": unknown })).await;
    let discover = program.hear().await;
    assert_eq!(discover["method"], "server/discover");
    reply(&mut program, &discover, json!({ "capabilities": {} })).await;

    let request = program.hear().await;
    let meta = &request["params"]["_meta"];
    assert_eq!(meta["io.modelcontextprotocol/protocolVersion"], "2026-07-28");
    assert_eq!(meta["mine"], 1);
    reply(&mut program, &request, json!({ "resultType": "input_required" })).await;
    let retry = program.hear().await;
    assert_eq!(retry["params"], request["params"]);
    reply(&mut program, &retry, json!({ "resultType": "complete", "content": [] })).await;
    assert_eq!(parse(answer.await.unwrap().unwrap())["content"], json!([]));
}

#[actix_rt::test]
async fn other_output_is_passed_on_and_the_result_keeps_its_bytes() {
    let (_client, mut program, print, first, request) = busy().await;
    let log = json!({ "id": request["id"], "result": "a log line" }).to_string();
    program.say("Listening on stdio\r").await;
    program.say(&log).await;
    let result = r#"{"z": 1.0e2,"a":"\u00e9"}"#;
    program.say(format!(r#"{{"result":{result},"jsonrpc":"2.0","id":{}}}"#, request["id"])).await;
    assert_eq!(first.await.unwrap().unwrap(), result);
    assert_eq!(*print.borrow(), ["Listening on stdio", &log]);
}

#[actix_rt::test]
async fn a_malformed_answer_fails_its_call() {
    let (_client, mut program, _, first, request) = busy().await;
    program
        .say(format!(r#"{{"jsonrpc":"2.0","id":{},"result":{{"a":NaN}}}}"#, request["id"]))
        .await;
    assert!(error(first).await.message.contains("malformed"));
}

#[actix_rt::test]
async fn params_that_are_no_object_never_reach_the_program() {
    let (client, mut program, ..) = busy().await;
    for params in ["", "[]", "{},\"id\":1", "{}\n{}"] {
        assert_eq!(error(call(&client, params)).await.code, McpError::INVALID_PARAMS);
    }
    let _good = call(&client, r#"{"name":"good"}"#);
    assert_eq!(program.hear().await["params"]["name"], "good");
}

#[actix_rt::test]
async fn a_request_of_the_program_other_than_ping_is_refused() {
    let (_client, mut program, ..) = busy().await;
    program.say(r#"{"jsonrpc":"2.0","id":"s","method":"roots/list"}"#).await;
    let refusal = program.hear().await;
    assert_eq!((&refusal["id"], &refusal["error"]["code"]), (&json!("s"), &json!(-32601)));
}

#[actix_rt::test]
async fn a_program_cannot_claim_that_a_call_was_undelivered() {
    let (_client, mut program, _, first, request) = busy().await;
    let claim = json!({ "code": McpError::UNDELIVERED, "message": "again" });
    program.say(json!({ "jsonrpc": "2.0", "id": request["id"], "error": claim })).await;
    assert_eq!(error(first).await, McpError::internal("again"));
}

#[actix_rt::test]
async fn an_endless_answer_fails_before_its_end_and_the_next_call_works() {
    let (client, mut program, _, first, _) = busy().await;
    program.output.write_all(br#"{"result":""#).await.unwrap();
    program.output.write_all(&vec![b'x'; MAX_MESSAGE]).await.unwrap();
    assert!(error(first).await.message.contains("limit of 64 MiB"));
    program.say(r#"xxx"}"#).await;

    assert_eq!(program.hear().await["method"], "notifications/cancelled");
    let next = call(&client, "{}");
    let request = program.hear().await;
    reply(&mut program, &request, json!({})).await;
    assert_eq!(next.await.unwrap().unwrap(), "{}");
}

#[actix_rt::test]
async fn an_oversized_answer_that_begins_with_its_id_fails_no_other_call() {
    let (client, mut program, _, first, request) = busy().await;
    let second = call(&client, "{}");
    let (id, text) = (&program.hear().await["id"], "x".repeat(MAX_MESSAGE));
    program.say(format!(r#"{{"jsonrpc":"2.0","id":{id},"result":"{text}"}}"#)).await;
    reply(&mut program, &request, json!({})).await;
    assert!(error(second).await.message.contains("limit"));
    assert_eq!(first.await.unwrap().unwrap(), "{}");
}

#[actix_rt::test]
async fn at_the_programs_end_only_calls_that_it_never_read_are_undelivered() {
    let (client, program, _, read, _) = busy().await;
    let unread = unread_call(&client, &program).await;
    drop(program);
    client.closed().await;
    assert_eq!(error(read).await.code, McpError::INTERNAL);
    assert_eq!(error(unread).await.code, McpError::UNDELIVERED);
    assert_eq!(error(call(&client, "{}")).await.code, McpError::UNDELIVERED);
}

#[actix_rt::test]
async fn a_call_that_a_surviving_process_could_still_read_is_not_undelivered() {
    let (client, program, ..) = busy().await;
    let unread = unread_call(&client, &program).await;
    drop(program.output);
    assert_eq!(error(unread).await.code, McpError::INTERNAL);
}

#[actix_rt::test]
async fn a_call_into_a_broken_pipe_is_undelivered() {
    let (client, program, ..) = busy().await;
    drop(program.input);
    assert_eq!(error(call(&client, "{}")).await.code, McpError::UNDELIVERED);
    assert!(client.closed().now_or_never().is_some());
}

#[actix_rt::test]
async fn a_call_behind_a_handshake_that_the_program_did_not_survive_is_undelivered() {
    let (client, mut program, _) = start();
    let waiting = call(&client, "{}");
    program.hear().await;
    drop(program);
    assert_eq!(error(waiting).await.code, McpError::UNDELIVERED);
}

#[actix_rt::test]
async fn closing_fails_what_is_pending_but_keeps_an_answer_already_written() {
    let (client, mut program, _, answered, request) = busy().await;
    let pending = call(&client, "{}");
    program.hear().await;
    reply(&mut program, &request, json!({})).await;
    client.close();
    assert_eq!(answered.await.unwrap().unwrap(), "{}");
    assert_eq!(error(pending).await.code, McpError::INTERNAL);
    assert_eq!(program.line().await, "");
}

#[actix_rt::test]
async fn a_subscriber_that_falls_behind_loses_old_notifications_but_no_list_change() {
    let (client, mut program, _, first, request) = busy().await;
    let notifications = client.notifications();
    program.say(r#"{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}"#).await;
    for n in 0..1000 {
        let params = json!({ "data": n });
        program
            .say(json!({ "jsonrpc": "2.0", "method": "notifications/message", "params": params }))
            .await;
    }
    reply(&mut program, &request, json!({})).await;
    first.await.unwrap().unwrap();
    let heard: Vec<_> = notifications.take(4).collect().await;
    assert_eq!(heard[..3], purser_mcp::notice::missed());
    assert!(heard.iter().any(|notification| notification == TOOLS_CHANGED));
    assert!(parse(&heard[3])["params"]["data"].as_u64() > Some(500));
}
