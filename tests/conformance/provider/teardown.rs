//! How a run ends.

use futures_util::FutureExt;
use purser_wire::FrameType::*;
use purser_wire::payload::run::Exit;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;

use crate::harness::*;

/// A run in each phase in which there is a container.
async fn in_every_phase() -> impl Iterator<Item = Run> {
    let mut runs = Vec::new();
    for kind in [AGENT, TOOL] {
        runs.push(Run::beginning(kind).await);
        runs.push(Run::registering(kind, SECRETS).await.0);
        runs.push(Run::feeding(kind).await.0);
        runs.push(Run::running(kind).await);
    }
    runs.into_iter()
}

#[actix_rt::test]
async fn stop_kills_at_once_in_every_phase_and_only_the_scopes_finish_answers_it() {
    for mut run in in_every_phase().await {
        run.client.open(STOP, "").await;
        run.expect_kill_and_finish().await;
    }
}

#[actix_rt::test]
async fn stop_abandons_a_start() {
    let mut host = Host::new();
    let mut client = host.request(run_request(TOOL, json!({}))).await;
    let mut starting = host.starts.recv().await.unwrap();
    client.open(STOP, "").await;
    client.next(ResponseFinish).await;
    starting.outcome.closed().await;
    host.provider.drained().await;
}

#[actix_rt::test]
async fn stop_abandons_a_pull() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let references = json!([{ "registry": silent.local_addr().unwrap(), "name": "a" }]);
    let image = json!({ "digest": format!("sha256:{:064}", 0), "references": references });
    let sandbox = json!({ "network": { "hosts": [silent.local_addr().unwrap()] } });
    let host = Host::new();
    let mut client =
        host.request(run_request(TOOL, json!({ "image": image, "sandbox": sandbox }))).await;
    let accepted = tokio::time::timeout(std::time::Duration::from_secs(120), silent.accept()).await;
    let (mut pull, _) = accepted.unwrap().unwrap();
    client.open(STOP, "").await;
    client.next(ResponseFinish).await;
    pull.read_to_end(&mut Vec::new()).await.unwrap();
}

#[actix_rt::test]
async fn no_id_follows_a_stop() {
    let (mut run, feed) = Run::feeding(TOOL).await;
    run.client.open(STOP, "").await;
    run.client.expect_nothing().await;
    run.proxy.answer(feed, 0, "").await;
    run.expect_kill_and_finish().await;
}

#[actix_rt::test]
async fn a_client_that_leaves_has_its_container_killed_and_drained_waits_for_the_processes() {
    for Run { host, client, proxy: _open, processes } in in_every_phase().await {
        drop(client);
        processes.killed.cancelled().await;
        assert!(host.provider.drained().now_or_never().is_none());
        processes.exit(Exit::Signal(9));
        host.provider.drained().await;
    }
}

#[actix_rt::test]
async fn the_finish_waits_for_the_processes_to_be_gone() {
    let Run { mut client, mut proxy, processes, .. } = Run::running(TOOL).await;
    proxy.send(ResponseFinish, 0, "").await;
    // A proxy that has finished, and does not exit, is killed after the grace.
    processes.killed.cancelled().await;
    client.expect_nothing().await;
    processes.exit(Exit::Signal(9));
    client.next(ResponseFinish).await;
}

#[actix_rt::test]
async fn the_finish_waits_for_every_frame_that_a_stopped_proxy_wrote() {
    let Run { mut client, mut proxy, processes, .. } = Run::running(TOOL).await;
    client.open(TOOL.work.0, "{}").await;
    client.open(STOP, "").await;
    processes.killed.cancelled().await;
    processes.exit(Exit::Signal(9));
    client.expect_nothing().await;
    proxy.respond(TOOL.active.1, "").await;
    proxy.respond(TOOL.inactive.1, r#"{"A":2}"#).await;
    drop(proxy);
    client.expect(Response, TOOL.active.0, "").await;
    client.expect(Response, TOOL.inactive.0, r#"{"A":2}"#).await;
    // The unanswered call gets no finish of its own, which would read as "not served".
    client.next(ResponseFinish).await;
}

#[actix_rt::test]
async fn status_reports_the_start_and_after_the_runs_error_the_real_exit() {
    let mut host = Host::new();
    let mut client = host.request(run_request(TOOL, json!({}))).await;
    let status = client.open(STATUS, "").await;
    client.expect_nothing().await;
    let (proxy, processes, _) = host.start().await;
    let (_, started) = client.json(ChannelResponse, 0).await;
    assert_eq!(started["started"]["pid"], 42);

    drop(proxy);
    client.expect_nothing().await;
    processes.exit(Exit::Status(3));
    assert_eq!(client.error().await, "the container exited with status 3 before it began");
    client.expect(ChannelResponse, 0, r#"{"ended":{"status":3}}"#).await;
    client.expect_finish(status).await;
    client.next(ResponseFinish).await;
}

#[actix_rt::test]
async fn a_status_channel_that_opens_late_still_hears_of_the_start() {
    let (mut run, _, request) = Run::registering(TOOL, SECRETS).await;
    run.client.open(STATUS, "").await;
    assert_eq!(run.client.json(ChannelResponse, 0).await.1["started"]["run"], request["id"]);
}

#[actix_rt::test]
async fn a_death_during_registration_is_the_runs_error() {
    let (Run { mut client, proxy, processes, .. }, ..) = Run::registering(TOOL, SECRETS).await;
    drop(proxy);
    processes.exit(Exit::OutOfMemory);
    assert!(client.error().await.contains("ran out of memory while it was being registered"));
    client.next(ResponseFinish).await;
}

#[actix_rt::test]
async fn a_proxys_error_is_relayed_verbatim_and_is_the_last_of_the_main_stream() {
    for run in [Run::beginning(TOOL).await, Run::running(TOOL).await] {
        let Run { mut client, mut proxy, processes, .. } = run;
        proxy.respond(1, r#"{"z": 1.0, "a":2}"#).await;
        for tag in [0, 1, TOOL.active.1] {
            proxy.respond(tag, "{}").await;
        }
        drop(proxy);
        processes.exit(Exit::Status(1));
        client.expect(Response, ERROR, r#"{"z": 1.0, "a":2}"#).await;
        client.next(ResponseFinish).await;
    }
}

#[actix_rt::test]
async fn a_proxys_error_that_is_not_json_becomes_a_json_string() {
    let mut run = Run::beginning(TOOL).await;
    run.proxy.respond(1, "oh no").await;
    run.client.expect(Response, ERROR, r#""oh no""#).await;
}
