//! Listing and connecting. The first tests are named after the sentences of the registration pages.

use purser_provider::Identity;
use purser_wire::FrameType::*;
use purser_wire::payload::run::Exit;
use serde_json::{Value, json};

use crate::harness::*;

const LIST: u8 = 128;
const CONNECT: u8 = 129;
const CALL_TOOL: u8 = 3;

async fn listed_for(host: &Host, identity: Identity) -> Vec<Value> {
    let (mut client, mut listed) = (host.request_as(identity, tagged(LIST, "")).await, Vec::new());
    loop {
        match client.receive().await {
            frame if frame.frame_type == ResponseFinish => return listed,
            frame => listed.push(serde_json::from_slice(&frame.payload[1..]).unwrap()),
        }
    }
}

async fn connect(host: &Host, identity: Identity, id: &Value) -> Peer {
    host.request_as(identity, tagged(CONNECT, json!({ "id": id }).to_string())).await
}

async fn expect_hidden_from(host: &Host, identity: Identity, id: &Value) {
    assert_eq!(listed_for(host, identity.clone()).await, [] as [Value; 0]);
    let mut client = connect(host, identity, id).await;
    client.expect(Response, 1, r#"{"kind":"missing"}"#).await;
    client.next(ResponseFinish).await;
}

/// A run that takes a secret, brought to its id. It is hidden at each step before that.
async fn registered(kind: Kind) -> (Run, Value) {
    let (mut run, registration, request) = Run::registering(kind, SECRETS).await;
    let id = request["id"].clone();
    expect_hidden_from(&run.host, Identity::embedded(), &id).await;
    run.client.answer(registration, 0, r#"{"KEY":"k"}"#).await;
    let feed = run.proxy.expect(ChannelRequest, kind.feed.1, r#"{"KEY":"k"}"#).await;
    expect_hidden_from(&run.host, Identity::embedded(), &id).await;
    run.proxy.answer(feed, 0, "").await;
    assert_eq!(run.client.json(Response, 0).await.1["id"], id);
    (run, id)
}

async fn connected() -> (Run, Peer) {
    let (run, id) = registered(TOOL).await;
    let mut visitor = connect(&run.host, Identity::embedded(), &id).await;
    visitor.expect(Response, 0, "").await;
    (run, visitor)
}

#[actix_rt::test]
async fn the_container_is_listed_by_nothing_and_found_by_no_connect_before_the_response() {
    let (run, id) = registered(TOOL).await;
    let listed = listed_for(&run.host, Identity::embedded()).await;
    assert_eq!(listed, [json!({ "id": id, "template": "9c" })]);
    connect(&run.host, Identity::embedded(), &id).await.expect(Response, 0, "").await;
}

#[actix_rt::test]
async fn an_agent_container_is_never_listed_and_never_connected_to() {
    let (run, id) = registered(AGENT).await;
    expect_hidden_from(&run.host, Identity::embedded(), &id).await;
}

#[actix_rt::test]
async fn registration_is_exactly_once_per_run_and_never_on_a_connect_scope() {
    let (mut run, mut visitor) = connected().await;
    visitor.expect_nothing().await;
    run.expect_nothing().await;
    visitor.expect_nothing().await;
}

#[actix_rt::test]
async fn another_identity_neither_lists_nor_connects() {
    let (run, id) = registered(TOOL).await;
    expect_hidden_from(&run.host, Identity::remote("other"), &id).await;
}

#[actix_rt::test]
async fn the_five_channels_reach_the_proxy_verbatim_and_no_other_does() {
    let (mut run, mut visitor) = connected().await;
    for (tag, onward) in (1..=5).zip(3..=7) {
        let asked = visitor.open(tag, "{ }").await;
        let relayed = run.proxy.expect(ChannelRequest, onward, "{ }").await;
        run.proxy.answer(relayed, 0, "[ ]").await;
        assert_eq!(visitor.expect(ChannelResponse, 0, "[ ]").await, asked);
        visitor.expect_finish(asked).await;
    }
    for tag in [6, TOOL.feed.0, TOOL.feed.1, OUTPUT, CHECKPOINT] {
        let refused = visitor.open(tag, "{}").await;
        visitor.expect_finish(refused).await;
    }
    run.expect_nothing().await;
}

#[actix_rt::test]
async fn a_connects_activity_and_the_values_go_to_the_run_alone() {
    let (mut run, mut visitor) = connected().await;
    visitor.open(CALL_TOOL, "{}").await;
    run.proxy.expect(ChannelRequest, TOOL.work.1, "{}").await;
    run.proxy.respond(TOOL.active.1, "").await;
    run.proxy.respond(TOOL.inactive.1, r#"{"KEY":"new"}"#).await;
    run.client.expect(Response, TOOL.active.0, "").await;
    run.client.expect(Response, TOOL.inactive.0, r#"{"KEY":"new"}"#).await;
    visitor.expect_nothing().await;
}

#[actix_rt::test]
async fn a_connects_stop_cancels_its_calls_and_leaves_the_container_running() {
    let (mut run, mut visitor) = connected().await;
    visitor.open(CALL_TOOL, "{}").await;
    let call = run.proxy.expect(ChannelRequest, TOOL.work.1, "{}").await;
    visitor.open(STOP, "").await;
    visitor.next(ResponseFinish).await;
    run.proxy.expect(ChannelRequest, CANCEL, call.to_be_bytes()).await;
    assert!(!run.processes.killed.is_cancelled());
}

#[actix_rt::test]
async fn the_containers_end_finishes_a_connect_and_not_its_open_call() {
    let (mut run, mut visitor) = connected().await;
    visitor.open(CALL_TOOL, "{}").await;
    run.proxy.expect(ChannelRequest, TOOL.work.1, "{}").await;
    drop(run.proxy);
    run.processes.exit(Exit::Status(1));
    visitor.next(ResponseFinish).await;
    assert_eq!(listed_for(&run.host, Identity::embedded()).await, [] as [Value; 0]);
}
