//! `containers::fuse_serve`, and the FUSE mounts of a run.

use purser_provider::Identity;
use purser_wire::Frame;
use purser_wire::FrameType::*;
use purser_wire::payload::run::Exit;
use serde_json::{Value, json};

use crate::harness::*;

const MISSING: &str = r#"{"kind":"missing"}"#;
const EXTENDED: u8 = 133;

fn serve_request(id: &Value) -> bytes::Bytes {
    tagged(2, json!({ "id": id, "path": ["work"] }).to_string())
}

/// The proxy's next frame opens a scope with this request. It then speaks on that scope.
async fn expect_scope(proxy: &mut Peer, endpoint: u8, request: Value) {
    let Frame { frame_type, scope, payload, .. } = proxy.receive().await;
    assert_eq!((frame_type, payload[0]), (Request, endpoint));
    assert_eq!(serde_json::from_slice::<Value>(&payload[1..]).unwrap(), request);
    proxy.scope = scope;
}

/// A run whose registration is open, and a serve of it on another connection.
async fn serving(kind: Kind) -> (Run, Peer) {
    let (mut run, _, registration) = Run::registering(kind, SECRETS).await;
    let mut borrower = run.host.request(serve_request(&registration["id"])).await;
    expect_scope(&mut run.proxy, 6, json!({ "path": ["work"] })).await;
    run.proxy.respond(0, "").await;
    borrower.expect(Response, 0, "").await;
    (run, borrower)
}

#[actix_rt::test]
async fn a_fuse_serve_naming_the_id_is_answered_while_the_registration_channel_is_open() {
    for kind in [AGENT, TOOL] {
        let (mut run, mut borrower) = serving(kind).await;
        for tag in (0..9).chain([EXTENDED]) {
            let ask = borrower.open(tag, b"\xffunread").await;
            let relayed = run.proxy.expect(ChannelRequest, tag, b"\xffunread").await;
            run.proxy.answer(relayed, 7, "as it is").await;
            borrower.expect(ChannelResponse, 7, "as it is").await;
            borrower.expect_finish(ask).await;
        }
        run.client.expect_nothing().await;
    }
}

#[actix_rt::test]
async fn an_unknown_id_and_another_identitys_are_exactly_missing() {
    let (run, _, registration) = Run::registering(AGENT, SECRETS).await;
    let stranger = Identity::remote("stranger");
    for (identity, id) in [(Identity::embedded(), &json!("r-0")), (stranger, &registration["id"])] {
        let mut borrower = run.host.request_as(identity, serve_request(id)).await;
        borrower.expect(Response, 1, MISSING).await;
        borrower.next(ResponseFinish).await;
    }
}

#[actix_rt::test]
async fn a_stop_is_answered_by_the_scopes_finish_alone() {
    let (mut run, mut borrower) = serving(AGENT).await;
    borrower.open(9, "").await;
    run.proxy.expect(ChannelRequest, 9, "").await;
    run.proxy.send(ResponseFinish, 0, "").await;
    borrower.next(ResponseFinish).await;
}

#[actix_rt::test]
async fn a_client_that_leaves_stops_its_serve_and_not_the_container() {
    let (mut run, borrower) = serving(AGENT).await;
    drop(borrower);
    run.proxy.expect(ChannelRequest, 9, "").await;
    assert!(!run.processes.killed.is_cancelled());
}

#[actix_rt::test]
async fn when_the_container_ends_open_asks_are_bare_finished_and_then_the_scope() {
    let (mut run, mut borrower) = serving(AGENT).await;
    let ask = borrower.open(6, "a").await;
    run.proxy.next(ChannelRequest).await;
    drop(run.proxy);
    run.processes.exit(Exit::Signal(9));
    borrower.expect_finish(ask).await;
    borrower.next(ResponseFinish).await;
}

/// A run with a folder and a file to mount, whose proxy has answered its begin.
async fn mounting(kind: Kind, begun: &str) -> Run {
    let mut host = Host::new();
    let mounts = json!({
        "fuse_directory_mounts": [{ "container_path": ["folder"], "id": "m1" }],
        "fuse_file_mounts": [{ "container_path": ["file"], "id": "m2" }],
    });
    let client = host.request(run_request(kind, mounts)).await;
    let (mut proxy, processes, _) = host.start().await;
    proxy.expect_nothing().await;
    proxy.respond(0, begun).await;
    Run { host, client, proxy, processes }
}

#[actix_rt::test]
async fn mounts_are_made_one_at_a_time_files_first_and_their_asks_carry_their_ids() {
    for (kind, stat) in [(AGENT, 17), (TOOL, 12)] {
        let mut run = mounting(kind, "{}").await;
        expect_scope(&mut run.proxy, 2, json!({ "path": ["file"], "kind": "file" })).await;
        run.expect_nothing().await;
        run.proxy.respond(0, "").await;
        expect_scope(&mut run.proxy, 2, json!({ "path": ["folder"], "kind": "directory" })).await;
        run.client.expect_nothing().await;
        run.proxy.respond(0, "").await;
        run.client.json(Response, 0).await;

        for (on_mount, on_run) in [(6, stat), (EXTENDED, EXTENDED)] {
            let ask = run.proxy.open(on_mount, "a").await;
            let relayed = run.client.expect(ChannelRequest, on_run, "\0\x02m1a").await;
            run.client.answer(relayed, 1, "").await;
            run.proxy.expect(ChannelResponse, 1, "").await;
            run.proxy.expect_finish(ask).await;
        }
    }
}

#[actix_rt::test]
async fn the_registration_opens_beside_the_fuse_mounts_and_the_id_waits_for_both() {
    for kind in [AGENT, TOOL] {
        let mut run = mounting(kind, SECRETS).await;
        let begin = run.proxy.scope;
        expect_scope(&mut run.proxy, 2, json!({ "path": ["file"], "kind": "file" })).await;
        let (registration, _) = run.client.json(ChannelRequest, kind.registration).await;
        run.client.answer(registration, 0, "{}").await;
        let mount = std::mem::replace(&mut run.proxy.scope, begin);
        let feed = run.proxy.expect(ChannelRequest, kind.feed.1, "{}").await;
        run.proxy.answer(feed, 0, "").await;
        run.expect_nothing().await;

        run.proxy.scope = mount;
        run.proxy.respond(0, "").await;
        expect_scope(&mut run.proxy, 2, json!({ "path": ["folder"], "kind": "directory" })).await;
        run.proxy.respond(0, "").await;
        run.client.json(Response, 0).await;
    }
}

#[actix_rt::test]
async fn a_refused_mount_is_the_runs_error_and_stops_the_container() {
    let mut run = mounting(TOOL, "{}").await;
    expect_scope(&mut run.proxy, 2, json!({ "path": ["file"], "kind": "file" })).await;
    run.proxy.respond(1, "no device").await;
    assert_eq!(run.client.error().await, "cannot mount /file: no device");
    assert!(run.processes.killed.is_cancelled());
}
