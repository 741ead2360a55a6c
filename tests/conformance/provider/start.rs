//! From the request to the id.

use purser_provider::Identity;
use purser_wire::FrameType::*;
use purser_wire::payload::Failure;
use serde_json::{Value, json};

use crate::harness::*;

async fn refusal(identity: Identity, members: Value) -> String {
    let mut host = Host::new();
    let mut client = host.request_as(identity, run_request(TOOL, members)).await;
    let error = client.error().await;
    client.next(ResponseFinish).await;
    assert!(host.starts.try_recv().is_err());
    error
}

fn volumes(volumes: &[(Value, &[&str])]) -> Value {
    let volume = |(source, path): &_| json!({ "source": source, "path": path, "read_only": false });
    volumes.iter().map(volume).collect()
}

#[actix_rt::test]
async fn the_begin_carries_the_arguments_verbatim_and_the_template() {
    for kind in [AGENT, TOOL] {
        let mut host = Host::new();
        let request = r#"{"image":{"digest":"d"},"template":"9c","memory":1,"disk":1,
            "arguments":{"b": 1.50, "a":[]},"sandbox":{"image":"host","network":"none"}}"#;
        let _client = host.request(tagged(kind.endpoint, request)).await;
        let expected = r#"{"arguments":{"b": 1.50, "a":[]},"template":"9c"}"#;
        assert_eq!(host.start().await.2, tagged(kind.endpoint, expected));
    }
}

#[actix_rt::test]
async fn the_runtime_gets_the_ceilings_and_volumes_may_lie_inside_each_other() {
    let mut host = Host::new();
    let volumes =
        volumes(&[(json!({ "named": "a@b" }), &["a"]), (json!({ "host": "/b" }), &["a", "b"])]);
    let folders = [["a", "c"], ["a", "c"]];
    let sandbox =
        json!({ "image": "host", "pids": 5, "volumes": volumes, "memory_folders": folders });
    let _client = host.request(run_request(TOOL, json!({ "sandbox": sandbox }))).await;
    let spec = host.starts.recv().await.unwrap().spec;
    assert_eq!((spec.root.is_host(), spec.memory, spec.disk), (true, 1000, 2000));
    let sandbox = spec.sandbox;
    assert_eq!(
        (sandbox.pids, sandbox.volumes.len(), sandbox.memory_folders.len()),
        (Some(5), 2, 1)
    );
}

#[actix_rt::test]
async fn a_bad_request_is_the_runs_error_and_starts_nothing() {
    let fuse = |mounts: &[(&[&str], &str)]| {
        let mount = |(path, id): &_| json!({ "container_path": path, "id": id });
        json!({ "fuse_directory_mounts": mounts.iter().map(mount).collect::<Value>() })
    };
    let sandbox = |list: &[(Value, &[&str])]| json!({ "sandbox": { "volumes": volumes(list) } });
    let named = || json!({ "named": "a" });
    let mut folder_at_volume = sandbox(&[(named(), &["a"])]);
    folder_at_volume["sandbox"]["memory_folders"] = json!([["a"]]);
    for (members, expected) in [
        (fuse(&[(&[], "1")]), "mounted at `/`"),
        (fuse(&[(&["a", ".."], "1")]), r#"".." cannot be part of a path"#),
        (fuse(&[(&["a"], "1"), (&["a"], "2")]), "two mounts are at /a"),
        (
            fuse(&[(&["a", "b"], "1"), (&["a-"], "2"), (&["a"], "3")]),
            "/a/b lies inside the one at /a",
        ),
        (fuse(&[(&["a"], "1"), (&["b"], "1")]), r#"have the id "1""#),
        (json!({ "volume_mounts": [{ "volume_name": "v" }] }), r#"no volume named "v""#),
        (sandbox(&[(named(), &[])]), "mounted at `/`"),
        (sandbox(&[(named(), &["a"]), (named(), &["a"])]), "two mounts are at /a"),
        (folder_at_volume, "two mounts are at /a"),
        (sandbox(&[(json!({ "named": "../a" }), &["a"])]), "cannot name a volume"),
        (sandbox(&[(json!({ "host": "a" }), &["a"])]), "is relative"),
        (json!({ "disk": 0 }), "`disk` ceiling must be above zero"),
        (json!({ "sandbox": {} }), "is not a digest"),
        (json!({ "sandbox": { "image": { "rootfs": "/no/such" } } }), r#"cannot read "/no/such""#),
    ] {
        let error = refusal(Identity::embedded(), members).await;
        assert!(error.contains(expected), "{error}");
    }
}

#[actix_rt::test]
async fn a_remote_client_may_name_no_host_path_and_no_local_image() {
    for sandbox in [
        json!({ "volumes": volumes(&[(json!({ "host": "/srv" }), &["a"])]) }),
        json!({ "image": { "rootfs": "/srv" } }),
        json!({ "image": "host" }),
    ] {
        let error = refusal(Identity::remote("a"), json!({ "sandbox": sandbox })).await;
        assert!(error.starts_with("a remote provider does not"), "{error}");
    }
}

#[actix_rt::test]
async fn the_runtimes_failure_is_the_runs_error() {
    let mut host = Host::new();
    let mut client = host.request(run_request(AGENT, json!({}))).await;
    let starting = host.starts.recv().await.unwrap();
    assert!(starting.outcome.send(Err(Failure::new("runtime", "no room"))).is_ok());
    assert_eq!(client.error().await, "no room");
    client.next(ResponseFinish).await;
    host.provider.drained().await;
}

#[actix_rt::test]
async fn channels_opened_early_are_served_after_the_id_in_their_order() {
    for kind in [AGENT, TOOL] {
        let (mut run, feed) = Run::feeding(kind).await;
        let early = [(kind.work, "1"), (kind.feed, "2"), (kind.work, "3")];
        for ((tag, _), body) in early {
            run.client.open(tag, body).await;
        }
        run.expect_nothing().await;
        run.proxy.answer(feed, 0, "").await;
        run.client.json(Response, 0).await;
        for ((_, tag), body) in early {
            run.proxy.expect(ChannelRequest, tag, body).await;
        }
    }
}

#[actix_rt::test]
async fn a_held_channel_that_is_cancelled_is_finished_and_never_relayed() {
    let mut run = Run::beginning(TOOL).await;
    let call = run.client.open(TOOL.work.0, "{}").await;
    let cancel = run.client.open(CANCEL, call.to_be_bytes()).await;
    run.client.expect_finish(cancel).await;
    run.client.expect_finish(call).await;
    run.proxy.respond(0, "{}").await;
    run.client.json(Response, 0).await;
    run.expect_nothing().await;
}

#[actix_rt::test]
async fn output_and_checkpoints_flow_from_begun_on_with_the_credit_given_meanwhile() {
    let mut run = Run::beginning(TOOL).await;
    run.client.open(TOOL.work.0, "{}").await;
    let output = run.client.open(OUTPUT, "").await;
    let credit = run.client.open(CREDIT, [output, 9].map(u32::to_be_bytes).concat()).await;
    run.client.expect_finish(credit).await;
    let too_early = run.proxy.open(CHECKPOINT, "{}").await;
    run.proxy.expect_finish(too_early).await;
    run.expect_nothing().await;

    run.proxy.respond(0, SECRETS).await;
    run.client.json(ChannelRequest, TOOL.registration).await;
    let output = run.proxy.expect(ChannelRequest, OUTPUT, "").await;
    run.proxy.expect(ChannelRequest, CREDIT, [output, 9].map(u32::to_be_bytes).concat()).await;
    run.client.open(CHECKPOINT, "").await;
    run.proxy.expect(ChannelRequest, CHECKPOINT, "").await;
    run.proxy.open(CHECKPOINT, "{}").await;
    run.client.expect(ChannelRequest, CHECKPOINT, "{}").await;
}

#[actix_rt::test]
async fn a_begun_that_does_not_decode_is_the_runs_error() {
    let mut run = Run::beginning(AGENT).await;
    run.proxy.respond(0, "{").await;
    assert!(run.client.error().await.contains("does not decode"));
    run.expect_kill_and_finish().await;
}
