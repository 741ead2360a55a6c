//! `providers_outgoing.*` and `volumes.*`.

use std::iter::repeat_with;

use futures_util::future::join_all;
use purser_wire::payload::Failure;
use purser_wire::payload::inventory::ListedVolume;

use super::Call;
use crate::base::config::Placement;
use crate::doors::api::methods::*;
use crate::doors::api::{ProviderRow, USAGE, VolumeRow};
use crate::fleet::Fleet;
use crate::fleet::storage::VolumeUse;
use crate::resources::provider::{ProviderError, Providers};

pub(super) async fn answer(fleet: &Fleet, call: Call<'_>) -> Result<(), Failure> {
    let providers = fleet.providers();
    match call.method {
        ProvidersList::NAME => {
            let places = providers.all();
            let in_reach = places.iter().filter(|place| call.authority.reaches_named(place.name()));
            call.respond::<ProvidersList>(join_all(in_reach.map(|it| row(providers, it))).await)
        }
        ProvidersGet::NAME => {
            let ProvidersGet { provider } = call.params()?;
            call.require(&provider)?;
            call.respond::<ProvidersGet>([row(providers, &find(providers, &provider)?).await])
        }
        VolumesGet::NAME => {
            let VolumesGet { name, provider } = call.params()?;
            call.respond::<VolumesGet>([volume(fleet, provider, &name, call).await?])
        }
        VolumesStat::NAME => {
            let VolumesStat { name, provider } = call.params()?;
            let found = volume(fleet, provider, &name, call).await?;
            call.respond::<VolumesStat>([found.volume.bytes])
        }
        VolumesList::NAME => {
            let VolumesList { provider } = call.params()?;
            let chosen = provider.map(|name| find(providers, &name)).transpose()?;
            list_volumes(fleet, &chosen.map_or_else(|| providers.all(), |it| vec![it]), call).await
        }
        VolumesDelete::NAME => {
            let VolumesDelete { name, provider } = call.params()?;
            call.require(&name)?;
            let place = find(providers, provider.as_deref().unwrap_or(Placement::EMBEDDED))?;
            match providers.delete_volume(&place, name.clone()).await {
                Err(ProviderError::Refused(why)) if why.kind() == Some("missing") => {
                    Err(no_volume(&place, &name))
                }
                deleted => deleted.map(|()| call.audit(&name)).map_err(failure),
            }
        }
        _ => Err(call.unknown()),
    }
}

fn find(providers: &Providers, name: &str) -> Result<Placement, Failure> {
    let unknown = || Failure::new(USAGE, format_args!("the config has no provider {name:?}"));
    providers.all().into_iter().find(|place| place.name() == name).ok_or_else(unknown)
}

async fn row(providers: &Providers, place: &Placement) -> ProviderRow {
    let capacity = providers.capacity(place).await;
    ProviderRow {
        name: place.name().to_owned(),
        url: match place {
            Placement::Embedded => None,
            Placement::Remote(remote) => Some(remote.url.to_string()),
        },
        reachable: capacity.is_ok(),
        error: capacity.as_ref().err().map(ToString::to_string),
        capacity: capacity.ok(),
    }
}

async fn volume(
    fleet: &Fleet,
    provider: Option<String>,
    name: &str,
    call: Call<'_>,
) -> Result<VolumeRow, Failure> {
    call.require(name)?;
    let providers = fleet.providers();
    let place = find(providers, provider.as_deref().unwrap_or(Placement::EMBEDDED))?;
    let volumes = providers.volumes(&place).await.map_err(failure)?;
    let volume = volumes.into_iter().find(|volume| volume.name == name);
    let row = volume_rows(fleet, &place, Vec::from_iter(volume)).await.pop();
    row.ok_or_else(|| no_volume(&place, name))
}

async fn volume_rows(
    fleet: &Fleet,
    place: &Placement,
    volumes: Vec<ListedVolume>,
) -> Vec<VolumeRow> {
    let uses = fleet.volume_uses(volumes.iter().map(|it| it.name.clone()).collect()).await;
    let row = |(volume, VolumeUse { limit, is_abandoned }): (ListedVolume, _)| VolumeRow {
        provider: place.name().to_owned(),
        limit,
        abandoned: is_abandoned && !volume.in_use,
        volume,
    };
    volumes
        .into_iter()
        .zip(uses.into_iter().chain(repeat_with(Default::default)))
        .map(row)
        .collect()
}

fn no_volume(place: &Placement, name: &str) -> Failure {
    let provider = place.name();
    let text = format!("provider {provider} has no volume {name:?}; `purser volume ls` lists them");
    Failure::new("missing", text)
}

/// If one provider fails, the others' volumes are still sent, and then the error.
async fn list_volumes(fleet: &Fleet, places: &[Placement], call: Call<'_>) -> Result<(), Failure> {
    let listed = join_all(places.iter().map(|place| fleet.providers().volumes(place))).await;
    for (place, volumes) in places.iter().zip(&listed) {
        let in_reach = volumes.iter().flatten().filter(|it| call.authority.reaches_named(&it.name));
        call.respond::<VolumesList>(volume_rows(fleet, place, in_reach.cloned().collect()).await)?;
    }
    listed.into_iter().try_for_each(|volumes| volumes.map(drop).map_err(failure))
}

pub(super) fn failure(error: ProviderError) -> Failure {
    match error {
        ProviderError::Refused(failure) => failure,
        error => Failure::new("provider", error),
    }
}
