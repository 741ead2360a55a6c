//! One test for each rule of registration that binds the server, on both kinds of run.

use purser_provider::Identity;
use purser_wire::FrameType::*;
use serde_json::json;

use crate::harness::*;

/// Makes each rule a test in `agent` and one in `tool`.
macro_rules! on_both_kinds {
    ($(async fn $rule:ident($kind:ident) $body:block)*) => {
        $(async fn $rule($kind: Kind) $body)*
        mod agent {
            $(#[actix_rt::test] async fn $rule() { super::$rule(super::AGENT).await })*
        }
        mod tool {
            $(#[actix_rt::test] async fn $rule() { super::$rule(super::TOOL).await })*
        }
    };
}

on_both_kinds! {
    async fn a_begun_with_a_secret_opens_the_channel(kind) {
        let (_run, _, request) = Run::registering(kind, SECRETS).await;
        assert_eq!(request["secrets"], json!({ "KEY": "fixed" }));
    }

    async fn it_opens_after_the_begin_is_answered_and_before_the_id(kind) {
        let mut run = Run::beginning(kind).await;
        run.expect_nothing().await;
        run.proxy.respond(0, SECRETS).await;
        run.client.json(ChannelRequest, kind.registration).await;
        run.expect_nothing().await;
    }

    async fn it_opens_exactly_once_per_run(kind) {
        let (mut run, feed) = Run::feeding(kind).await;
        run.proxy.respond(0, SECRETS).await;
        run.proxy.answer(feed, 0, "").await;
        run.proxy.respond(0, SECRETS).await;
        run.client.json(Response, 0).await;
        run.expect_nothing().await;
    }

    async fn with_nothing_declared_no_channel_opens_and_nothing_is_fed(kind) {
        for begun in ["{}", r#"{"dependencies":[],"secrets":{}}"#, r#"{"dependencies":[ ],"secrets":null}"#] {
            let mut run = Run::beginning(kind).await;
            run.proxy.respond(0, begun).await;
            run.client.json(Response, 0).await;
            run.expect_nothing().await;
        }
    }

    async fn the_container_is_entered_under_its_id_before_the_server_asks(kind) {
        let (run, _, request) = Run::registering(kind, SECRETS).await;
        let id = request["id"].as_str().unwrap();
        assert!(run.host.provider.runs(&Identity::embedded(), id));
        assert!(!run.host.provider.runs(&Identity::remote("other"), id));
    }

    async fn the_id_of_the_request_is_the_id_of_the_response(kind) {
        let (mut run, registration, request) = Run::registering(kind, SECRETS).await;
        run.client.answer(registration, 0, "{}").await;
        let feed = run.proxy.next(ChannelRequest).await.channel;
        run.proxy.answer(feed, 0, "").await;
        assert_eq!(run.client.json(Response, 0).await.1, json!({ "id": request["id"] }));
    }

    async fn the_request_is_the_tag_then_the_id_and_the_declaration_as_json(kind) {
        let (_run, _, request) = Run::registering(kind, SECRETS).await;
        let id: uuid::Uuid = request["id"].as_str().unwrap().parse().unwrap();
        assert_eq!(request, json!({ "id": id.to_string(), "secrets": { "KEY": "fixed" } }));
    }

    async fn the_run_goes_on_only_after_the_channels_finish(kind) {
        let (mut run, registration, _) = Run::registering(kind, SECRETS).await;
        run.client.send(ChannelResponse, registration, tagged(0, "{}")).await;
        run.expect_nothing().await;
        run.client.finish(registration).await;
        run.proxy.expect(ChannelRequest, kind.feed.1, "{}").await;
    }

    async fn a_second_channel_response_is_the_runs_error(kind) {
        let (mut run, registration, _) = Run::registering(kind, SECRETS).await;
        run.client.send(ChannelResponse, registration, tagged(0, "{}")).await;
        run.client.answer(registration, 0, "{}").await;
        assert!(run.client.error().await.contains("more than once"));
        run.expect_kill_and_finish().await;
    }

    async fn the_clients_error_is_the_runs_error(kind) {
        let (mut run, registration, _) = Run::registering(kind, SECRETS).await;
        run.client.answer(registration, 1, r#"{"kind": "secrets"}"#).await;
        run.client.expect(Response, ERROR, r#"{"kind": "secrets"}"#).await;
        run.expect_kill_and_finish().await;
    }

    async fn anything_but_a_deploy_is_the_runs_error(kind) {
        for answer in [None, Some(&b""[..]), Some(b"\x02{}")] {
            let (mut run, registration, _) = Run::registering(kind, SECRETS).await;
            if let Some(answer) = answer {
                run.client.send(ChannelResponse, registration, answer).await;
            }
            run.client.finish(registration).await;
            assert!(run.client.error().await.contains("the registration"));
            run.expect_kill_and_finish().await;
        }
    }

    async fn the_byte_0_opens_exactly_one_secrets_channel_on_the_begin_scope(kind) {
        let (mut run, feed) = Run::feeding(kind).await;
        run.proxy.answer(feed, 0, "").await;
        run.proxy.expect_nothing().await;
    }

    async fn the_id_is_sent_only_after_fed_is_read_to_its_finish(kind) {
        let (mut run, feed) = Run::feeding(kind).await;
        run.expect_nothing().await;
        run.proxy.send(ChannelResponse, feed, tagged(0, "")).await;
        run.expect_nothing().await;
        run.proxy.finish(feed).await;
        run.client.json(Response, 0).await;
    }

    async fn the_proxys_error_on_the_feed_is_the_runs_error_and_stops_the_container(kind) {
        let (mut run, feed) = Run::feeding(kind).await;
        run.proxy.answer(feed, 1, r#"[ "refused" ]"#).await;
        run.client.expect(Response, ERROR, r#"[ "refused" ]"#).await;
        run.expect_kill_and_finish().await;
    }

    async fn a_bare_finish_of_the_feed_is_the_runs_error_and_stops_the_container(kind) {
        let (mut run, feed) = Run::feeding(kind).await;
        run.proxy.finish(feed).await;
        assert!(run.client.error().await.contains("the feed"));
        run.expect_kill_and_finish().await;
    }

    async fn the_declaration_and_the_values_are_relayed_verbatim_and_unread(kind) {
        let declaration = r#"{ "Z" : "no such mode", "\u0041":1.50, "Z":[] }"#;
        let values = r#"{ "undeclared" : 1e999, "\u0041":"\/" }"#;
        let mut run = Run::beginning(kind).await;
        run.proxy.respond(0, &format!(r#"{{"secrets":{declaration}}}"#)).await;
        let request = run.client.next(ChannelRequest).await;
        assert!(request.payload.ends_with(format!(r#""secrets":{declaration}}}"#).as_bytes()));
        run.client.answer(request.channel, 0, values).await;
        run.proxy.expect(ChannelRequest, kind.feed.1, values).await;
    }
}

#[actix_rt::test]
async fn an_agents_dependencies_alone_open_the_channel_and_even_no_values_are_fed() {
    let (mut run, registration, request) = Run::registering(AGENT, r#"{"dependencies":[1]}"#).await;
    assert_eq!(request, json!({ "id": request["id"], "dependencies": [1] }));
    run.client.answer(registration, 0, "{}").await;
    run.proxy.expect(ChannelRequest, AGENT.feed.1, "{}").await;
}

#[actix_rt::test]
async fn an_agents_list_is_relayed_verbatim_and_unread() {
    let list = r#"[ {"type":"neither", "scope":7, "permissions":1.0, "a":{}} ]"#;
    let mut run = Run::beginning(AGENT).await;
    run.proxy.respond(0, &format!(r#"{{"dependencies":{list}}}"#)).await;
    let request = run.client.next(ChannelRequest).await.payload;
    assert!(request.ends_with(format!(r#""dependencies":{list}}}"#).as_bytes()));
}

#[actix_rt::test]
async fn the_dependencies_member_is_absent_on_a_tools_run() {
    let begun = r#"{"dependencies":[1],"secrets":{"KEY":"fixed"}}"#;
    let (_run, _, request) = Run::registering(TOOL, begun).await;
    assert_eq!(request.get("dependencies"), None);
}

#[actix_rt::test]
async fn a_list_that_a_tools_program_answers_with_opens_no_channel() {
    let mut run = Run::beginning(TOOL).await;
    run.proxy.respond(0, r#"{"dependencies":[1]}"#).await;
    run.client.json(Response, 0).await;
}

#[actix_rt::test]
async fn a_tool_container_makes_no_tool_call_outward() {
    let mut run = Run::running(TOOL).await;
    for tag in 2..=15 {
        let call = run.proxy.open(tag, "{}").await;
        run.proxy.expect_finish(call).await;
    }
    run.expect_nothing().await;
}
