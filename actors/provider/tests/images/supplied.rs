//! Images that a remote client supplies over the oci channels, and the export that it reads them from.

use bytes::Bytes;
use futures_util::StreamExt;
use purser_provider::Identity;
use purser_wire::Unanswered;
use purser_wire::payload::image::Image;
use purser_wire::payload::{json, tagged, tagged_json};
use serde_json::json;

use crate::harness::Host;
use crate::layout::{Layout, digest, gzip, layer};

const EXPORT: u8 = 133;
const BLOB: u8 = 1;

/// What the daemon's own provider answers to one oci channel.
async fn exported(home: &Host, image: &Image, request: Bytes) -> Vec<Bytes> {
    let (scope, _events) = home.client.open(tagged_json(EXPORT, image));
    scope.open(request).collect().await
}

async fn local_image(names: &[&str]) -> (Host, Image) {
    let home = Host::new();
    let image = home.resolve(&Layout::of(names).source(None)).await;
    (home, image)
}

#[actix_rt::test]
async fn a_supplied_image_is_kept_for_its_identity_and_unknown_to_every_other() {
    let ((home, image), remote) = (local_image(&["a", "b"]).await, Host::new());
    let run_as = async |name, supplies: bool| {
        let mut asked = 0;
        let supply = async |request| {
            asked += 1;
            if supplies { exported(&home, &image, request).await } else { Vec::new() }
        };
        let run = remote.run_supplied(Identity::remote(name), &image, supply).await;
        (run.map(drop).map_err(|failure| failure.to_string()), asked)
    };
    let unknown = run_as("two", false).await;
    assert!(unknown.0.as_ref().is_err_and(|error| error.contains("does not have it")));

    // Five channels: oci-has, the manifest, the configuration and two layers.
    assert_eq!(run_as("one", true).await, (Ok(()), 5));
    assert_eq!(run_as("one", false).await, (Ok(()), 0));
    assert_eq!(run_as("two", false).await, unknown);
    assert_eq!(run_as("two", true).await, (Ok(()), 5));
}

#[actix_rt::test]
async fn a_supplied_part_that_is_altered_cut_short_or_too_long_is_refused() {
    let (home, image) = local_image(&["a"]).await;
    let flip = |piece: &[u8]| [&piece[..piece.len() - 1], &[!piece[piece.len() - 1]]].concat();
    type Damage<'a> = &'a dyn Fn(&[u8]) -> Vec<u8>;
    let cases: [(u8, Damage, &str); 4] = [
        (0, &flip, "does not match"),
        (BLOB, &flip, "does not match"),
        (BLOB, &|piece| piece[1..].to_vec(), "did not send all"),
        (BLOB, &|piece| piece.repeat(2), "does not match"),
    ];
    for (tag, damage, expected) in cases {
        let supply = async |request: Bytes| {
            let is_damaged = request[0] == tag;
            let pieces = exported(&home, &image, request).await.into_iter();
            pieces.map(|piece| if is_damaged { damage(&piece).into() } else { piece }).collect()
        };
        let run = Host::new().run_supplied(Identity::remote("a"), &image, supply).await;
        let error = run.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[actix_rt::test]
async fn an_export_serves_no_blob_of_another_image() {
    let (home, image) = local_image(&["a"]).await;
    home.resolve(&Layout::of(&["private"]).source(None)).await;
    let (scope, _events) = home.client.open(tagged_json(EXPORT, &image));
    for (name, expected) in
        [("a", Ok(gzip(&layer("a")).into())), ("private", Err(Unanswered::NotServed))]
    {
        let wanted = json(&json!({ "digest": digest(&gzip(&layer(name))) }));
        assert_eq!(scope.open(tagged(BLOB, &wanted)).one().await, expected);
    }
}
