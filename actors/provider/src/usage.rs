//! The disk and memory that a client uses: `stored_images::list` and `prune`, and
//! `containers::memory`.

use purser_wire::Scope;
use purser_wire::payload::inventory::{Claim, Claimed};
use purser_wire::payload::{Failure, json, outcome};
use purser_wire::tags::provider::IMAGES_PRUNE;

use crate::{Identity, Provider};

pub(crate) fn images(provider: &Provider, client: &Identity, tag: u8, body: &[u8], scope: Scope) {
    let Ok(claims) = serde_json::from_slice::<Vec<Claim>>(body) else { return };
    let (provider, client) = (provider.clone(), client.clone());
    let answer = async move {
        let images = provider.images.of(&client).await?;
        let running = || provider.running.images(&client);
        if tag == IMAGES_PRUNE {
            let name = |claim: &Claim| match &claim.image {
                Claimed::Source(source) => Some(source.to_string()),
                Claimed::Digest(_) => None,
            };
            images.packages.unlock_all_but(claims.iter().filter_map(name).collect()).await?;
        }
        let answer = match tag {
            IMAGES_PRUNE => images.prune(claims, running).await.map(|pruned| json(&pruned)),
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
