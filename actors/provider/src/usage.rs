//! The disk and memory that a client uses: `stored_images::list`, `prune` and `collect`, and
//! `containers::memory`.

use bytesize::ByteSize;
use purser_wire::Scope;
use purser_wire::payload::inventory::{Claim, Claimed, Collect, Pruned};
use purser_wire::payload::{Failure, json, outcome};
use purser_wire::tags::provider::{IMAGES_COLLECT, IMAGES_PRUNE};

use crate::{Identity, Provider};

pub(crate) fn images(provider: &Provider, client: &Identity, tag: u8, body: &[u8], scope: Scope) {
    let request = match tag {
        IMAGES_COLLECT => serde_json::from_slice(body),
        _ => serde_json::from_slice(body).map(|claims| Collect { claims, keep: 0 }),
    };
    let Ok(Collect { claims, keep }) = request else { return };
    let (provider, client) = (provider.clone(), client.clone());
    let answer = async move {
        let images = provider.images.of(&client).await?;
        let running = || provider.running.images(&client);
        let answer = match tag {
            IMAGES_PRUNE => {
                let name = |claim: &Claim| match &claim.image {
                    Claimed::Source(source) => Some(source.to_string()),
                    Claimed::Digest(_) => None,
                };
                let names = claims.iter().filter_map(name).collect();
                let pruned = images.prune(claims, running).await;
                // This comes last, so that a damaged lock file does not keep the disk full.
                if let Ok(Pruned { bytes, .. }) = pruned {
                    images.packages.unlock_all_but(names).await.map_err(|why| {
                        let freed = ByteSize(bytes);
                        let text = format!("freed {freed}, but the lock file is not pruned: {why}");
                        Failure::new("image", text)
                    })?;
                }
                pruned.map(|pruned| json(&pruned))
            }
            IMAGES_COLLECT => images.collect(claims, keep, running).await.map(|it| json(&it)),
            _ => images.list(claims, running()).await.map(|listed| json(&listed)),
        };
        answer.map_err(|error| Failure::new("image", error))
    };
    actix::spawn(async move {
        scope.respond(answer.await.map_or_else(|why| outcome::error(&why), |it| outcome::ok(&it)));
    });
}

pub(crate) fn memory(provider: &Provider, client: &Identity, scope: Scope) {
    let measured = provider.runtime.memory(provider.running.ids(client));
    actix::spawn(async move { scope.respond(outcome::ok(&json(&measured.await))) });
}
