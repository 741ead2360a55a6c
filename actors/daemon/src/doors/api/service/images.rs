//! `images.*`, which only the operator may call.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use indexmap::IndexMap;
use purser_wire::payload::Failure;
use purser_wire::payload::image::{ImageSource, Resolving};
use tracing::{error_span, warn};

use super::Call;
use super::providers::failure;
use crate::base::config::ContainerConfig;
use crate::doors::api::methods::*;
use crate::doors::api::{ImageRow, PrunedRow, Pull, USAGE, VersionRow};
use crate::fleet::Fleet;
use crate::fleet::storage::claims;
use crate::resources::provider::image_store;
use crate::run::fault::Fault;

/// Looking up a package's versions needs a container, so only this many run at once.
const LOOK_UPS_AT_ONCE: usize = 4;

pub(super) async fn answer(fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    let entries = fleet.containers().await;
    let entries = entries.ok_or_else(|| Failure::new("daemon", "the daemon is shutting down"))?;
    let (providers, places) = (fleet.providers(), fleet.providers().all());
    // If one provider fails, the others' answers are still sent, and then the error.
    let each = places.iter().map(async |place| {
        let (claims, provider) =
            (claims(&entries, &fleet.tools().await, place), place.name().to_owned());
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
        ImagesVersions::NAME => versions(fleet, &entries, call).await,
        _ => Err(call.unknown()),
    }
}

async fn pull(
    fleet: &Fleet,
    entries: &[(String, ContainerConfig)],
    call: Call<'_>,
) -> Result<(), Failure> {
    let ImagesPull { names, restart } = call.params()?;
    let mut images = IndexMap::<_, (&ContainerConfig, Vec<String>)>::new();
    for (name, entry) in entries {
        if !matches!(entry.image, ImageSource::Host | ImageSource::Rootfs(_)) {
            let key = (entry.image.to_string(), image_store(entry).name());
            let (chosen, users) = images.entry(key).or_insert((entry, Vec::new()));
            users.push(name.clone());
            // A package is installed with this entry's network.
            if names.contains(name) {
                *chosen = entry;
            }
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
        let progress = |step| {
            let image = image.clone();
            let response = match step {
                Resolving::Progress { done, total } => Pull::Progress { image, done, total },
                Resolving::Output(line) => Pull::Installing { image, line },
                _ => Pull::Installing { image, line: String::new() },
            };
            call.respond::<ImagesPull>([response]).ok();
        };
        let user = used_by.iter().find(|user| names.contains(user)).or(used_by.first());
        let span = error_span!(parent: None, "actor", actor = "daemon", tool = user);
        let work = async {
            let pulled = fleet.providers().pull(entry, restart, &span, progress).await;
            let (earlier, new) = pulled.map_err(|error| Fault::from(error).to_string())?;
            let is_new = earlier.as_ref() != Some(&new.digest);
            let is_tried = match (restart, is_new) {
                (false, _) => false,
                (true, true) => move_tools(fleet, entry, &used_by, earlier.clone()).await?,
                (true, false) => catch_up(fleet, entry, &new.digest).await?,
            };
            Ok((earlier, new.digest, is_tried))
        };
        let response = match work.await {
            Ok((earlier, digest, is_tried)) => {
                Pull::Done { image, earlier, digest, used_by, is_tried }
            }
            Err(why) => {
                warn!(parent: &span, "{why}");
                Pull::Failed(why)
            }
        };
        call.respond::<ImagesPull>([response])?;
    }
    Ok(())
}

/// Restarts the tools of these names on the image that was just pulled. If one does not start, they
/// all go back to the `earlier` one. Returns whether there was any tool to restart.
async fn move_tools(
    fleet: &Fleet,
    entry: &ContainerConfig,
    names: &[String],
    earlier: Option<String>,
) -> Result<bool, String> {
    let mut tools = fleet.tools().await;
    tools.retain(|tool| !tool.is_stopped() && names.iter().any(|name| name == tool.name()));
    // A container that was already failing, say for a missing secret, says nothing about the new image.
    let worked: Vec<_> = tools.iter().map(|tool| tool.status().life.fault().is_none()).collect();
    let restart = || join_all(tools.iter().map(|tool| tool.restart()));
    let results = restart().await.into_iter().zip(&worked);
    let mut tests = results.filter(|(_, has_worked)| **has_worked || !worked.contains(&true));
    let Some(fault) = tests.find_map(|(result, _)| result.err()) else {
        return Ok(!tools.is_empty());
    };
    let why = format!("the new version of {} did not start: {fault}", entry.image);
    if let Some(digest) = earlier {
        let reverted = fleet.providers().revert(entry, digest).await;
        reverted.map_err(|error| format!("{why}\nThe old one was not put back: {error}"))?;
        restart().await;
    }
    Err(why)
}

/// Restarts the entry's tool if it still runs an earlier install than `digest`, as it does when another
/// entry has installed the package since it started. Returns whether it was restarted.
async fn catch_up(fleet: &Fleet, entry: &ContainerConfig, digest: &str) -> Result<bool, String> {
    let (name, tools) = (&entry.entry.name, fleet.tools().await);
    let is_behind = tools.iter().any(|it| it.name() == name && it.status().runs_other_than(digest));
    Ok(is_behind && move_tools(fleet, entry, std::slice::from_ref(name), None).await?)
}

async fn versions(
    fleet: &Fleet,
    entries: &[(String, ContainerConfig)],
    call: Call<'_>,
) -> Result<(), Failure> {
    let ImagesVersions { names } = call.params()?;
    let named = names.iter().filter_map(|name| entries.iter().find(|(it, _)| it == name));
    let rows = named.map(async |(name, entry)| {
        let pinned = match &entry.image {
            ImageSource::Package(package) => package.is_exact(),
            ImageSource::Registry(_) => false,
            _ => return None,
        };
        let versions = fleet.providers().versions(entry).await;
        let error = versions.as_ref().err().map(ToString::to_string);
        let (installed, newest) =
            versions.ok().flatten().map(|it| (it.installed, it.newest)).unzip();
        let (name, image, installed) = (name.clone(), entry.image.to_string(), installed.flatten());
        Some(VersionRow { name, image, installed, newest, pinned, error })
    });
    let rows: Vec<_> = stream::iter(rows).buffered(LOOK_UPS_AT_ONCE).collect().await;
    call.respond::<ImagesVersions>(rows.into_iter().flatten())
}
