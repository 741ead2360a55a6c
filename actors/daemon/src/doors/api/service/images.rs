//! `images.*`, which only the operator may call.

use futures_util::future::join_all;
use indexmap::IndexMap;
use purser_wire::payload::Failure;
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::inventory::{Claim, Claimed};

use super::Call;
use super::providers::failure;
use crate::base::config::{ContainerConfig, Placement};
use crate::doors::api::methods::*;
use crate::doors::api::{ImageRow, PrunedRow, Pull, USAGE};
use crate::fleet::Fleet;
use crate::fleet::tool::Definition;
use crate::resources::provider::image_store;

pub(super) async fn answer(fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    let entries = fleet.containers().await;
    let entries = entries.ok_or_else(|| Failure::new("daemon", "the daemon is shutting down"))?;
    let (providers, places) = (fleet.providers(), fleet.providers().all());
    // If one provider fails, the others' answers are still sent, and then the error.
    let each = places.iter().map(async |place| {
        let (claims, provider) = (claims(fleet, &entries, place).await, place.name().to_owned());
        if call.method == ImagesPrune::NAME {
            let pruned = providers.prune_images(place, &claims).await.map_err(failure)?;
            return call.respond::<ImagesPrune>([PrunedRow { provider, pruned }]);
        }
        let images = providers.images(place, &claims).await.map_err(failure)?;
        let row = |image| ImageRow { provider: provider.clone(), image };
        call.respond::<ImagesList>(images.into_iter().map(row))
    });
    match call.method {
        ImagesList::NAME | ImagesPrune::NAME => join_all(each).await.into_iter().collect(),
        ImagesPull::NAME => pull(fleet, &entries, call).await,
        _ => Err(call.unknown()),
    }
}

/// The images that one provider must keep, for the config and for the tools that agents declared.
async fn claims(
    fleet: &Fleet,
    entries: &[(String, ContainerConfig)],
    place: &Placement,
) -> Vec<Claim> {
    let entries = entries
        .iter()
        .filter(|(_, entry)| [image_store(entry), &entry.placement].contains(&place))
        .map(|(name, it)| Claim { by: name.clone(), image: Claimed::Source(it.image.clone()) });
    let declared = fleet.tools().await.into_iter().filter_map(|tool| {
        let Definition::Declared(blueprint) = tool.assignment().definition else { return None };
        let image = Claimed::Digest(blueprint.template.image.digest.clone());
        (blueprint.placement == *place).then(|| Claim { by: tool.name().to_owned(), image })
    });
    entries.chain(declared).collect()
}

async fn pull(
    fleet: &Fleet,
    entries: &[(String, ContainerConfig)],
    call: Call<'_>,
) -> Result<(), Failure> {
    let ImagesPull { names } = call.params()?;
    let mut images = IndexMap::<_, (&ContainerConfig, Vec<String>)>::new();
    for (name, entry) in entries {
        if !matches!(entry.image, ImageSource::Host | ImageSource::Rootfs(_)) {
            let key = (entry.image.to_string(), image_store(entry).name());
            images.entry(key).or_insert((entry, Vec::new())).1.push(name.clone());
        }
    }
    let is_named =
        |name: &String, image: &String, users: &[String]| name == image || users.contains(name);
    let is_known =
        |name| images.iter().any(|((image, _), (_, users))| is_named(name, image, users));
    if let Some(name) = names.iter().find(|name| !is_known(name)) {
        let text = format!(
            "{name:?} is no image of the config, and no tool or agent with an image to pull; add it there and run `purser reload`"
        );
        return Err(Failure::new(USAGE, text));
    }
    images.retain(|(image, _), (_, users)| {
        names.is_empty() || names.iter().any(|name| is_named(name, image, users))
    });
    for ((image, _), (entry, used_by)) in images {
        let progress = |done, total| {
            call.respond::<ImagesPull>([Pull::Progress { image: image.clone(), done, total }]).ok();
        };
        let response = match fleet.providers().pull(entry, progress).await {
            Ok((earlier, new)) => Pull::Done { image, earlier, digest: new.digest, used_by },
            Err(error) => Pull::Failed(error.to_string()),
        };
        call.respond::<ImagesPull>([response])?;
    }
    Ok(())
}
