//! The endpoints other than the two runs.

use bytes::Bytes;
use purser_provider::Identity;
use purser_wire::FrameType::*;
use serde_json::{Value, json};

use crate::harness::*;

async fn only_response(host: &Host, request: Bytes) -> Bytes {
    let mut client = host.request(request).await;
    let response = client.next(Response).await.payload;
    client.next(ResponseFinish).await;
    response
}

#[actix_rt::test]
async fn info_has_no_tag_ignores_trailing_bytes_and_announces_the_sandbox() {
    let info = only_response(&Host::new(), tagged(20, "more")).await;
    assert_eq!(info, r#"{"version":"2.3.0","capabilities":{"sandbox":true}}"#);
}

#[actix_rt::test]
async fn capacity_is_net_of_what_running_containers_reserved() {
    let capacity = async |host: &Host| -> Value {
        serde_json::from_slice(&only_response(host, tagged(21, "")).await).unwrap()
    };
    let mut host = Host::new();
    let before = capacity(&host).await;
    assert!(before["container_disk"].as_u64() > Some(0));
    let _client = host.request(run_request(TOOL, json!({ "disk": u64::MAX }))).await;
    let _container = host.start().await;
    let memory = before["container_memory"].as_u64().unwrap() - 1000;
    assert_eq!(
        capacity(&host).await,
        json!({ "volumes_disk": 0, "images_disk": 0, "container_memory": memory, "container_disk": 0 })
    );
}

#[actix_rt::test]
async fn a_lacking_capability_is_answered_with_its_one_byte() {
    let host = Host::new();
    for (endpoint, byte) in (3..=19).zip([4, 4, 4, 4, 4, 5, 1, 3, 1, 7, 4, 2, 4, 1, 4, 2, 0]) {
        assert_eq!(only_response(&host, tagged(endpoint, "{}")).await[..], [byte], "{endpoint}");
    }
    for endpoint in [22, 23] {
        host.request(tagged(endpoint, "")).await.json(Response, 1).await;
    }
}

#[actix_rt::test]
async fn an_empty_unknown_or_undecodable_request_gets_a_bare_finish() {
    let host = Host::new();
    let unknown_restriction = run_request(TOOL, json!({ "sandbox": { "seccomp": "strict" } }));
    for request in
        [Bytes::new(), tagged(99, ""), tagged(0, "{}"), tagged(130, "{"), unknown_restriction]
    {
        host.request(request).await.next(ResponseFinish).await;
    }
}

#[actix_rt::test]
async fn a_remote_client_may_resolve_no_local_source() {
    let host = Host::new();
    let request = tagged(130, r#"{"source":{"oci-archive":"/srv/a.tar"}}"#);
    let mut client = host.request_as(Identity::remote("a"), request).await;
    assert_eq!(client.json(Response, 1).await.1["kind"], "denied");
}
