//! Asks a provider to resolve or pull an image.

use std::sync::Arc;

use bytesize::ByteSize;
use purser_wire::payload::image::{Image, ImageSource, Resolve, Resolving, Revert, Versions};
use purser_wire::payload::{outcome, tagged_json};
use purser_wire::tags::provider::{IMAGES_PULL, IMAGES_RESOLVE, IMAGES_REVERT, IMAGES_VERSIONS};
use tracing::{Span, info};

use super::{ProviderError, Providers};
use crate::base::config::{ContainerConfig, Placement};
use crate::base::journal;
use crate::base::observation::Observation;

/// How many characters of an install's last line are shown as its progress.
const PROGRESS_WIDTH: usize = 80;

/// Called with the bytes downloaded and the total during a pull, and with `None` at its end. An
/// install has a total of 0.
pub type PullObserver = Arc<dyn Fn(&ImageSource, Option<(u64, u64)>) + Send + Sync>;

/// The provider that resolves an entry's image. The config's files and the Docker engine are on
/// this machine, wherever the container will be.
pub(crate) fn image_store(entry: &ContainerConfig) -> &Placement {
    let is_local = !matches!(entry.image, ImageSource::Registry(_) | ImageSource::Host);
    if is_local { &Placement::Embedded } else { &entry.placement }
}

fn request(entry: &ContainerConfig, is_upgrade: bool) -> Resolve {
    Resolve { source: entry.image.clone(), network: entry.network.clone(), is_upgrade }
}

impl Providers {
    /// Finds the digest of an entry's image. During a download or an install, `waiting` is called
    /// with a description of it.
    pub(crate) async fn resolve(
        &self,
        entry: &ContainerConfig,
        actor: &Span,
        waiting: impl Fn(String),
    ) -> Result<Image, ProviderError> {
        let source = &entry.image;
        let report = |step| match step {
            Resolving::Progress { done, total } => {
                let percent = done.saturating_mul(100).checked_div(total).unwrap_or(0);
                waiting(format!("image {source}, {percent}%"));
            }
            Resolving::Installing => waiting(format!("the install of {source}")),
            Resolving::Output(line) => waiting(format!("the install of {source}: {line}")),
            Resolving::Earlier(_) | Resolving::Used(_) | Resolving::Resolved(_) => {}
        };
        self.get_image(IMAGES_RESOLVE, entry, false, actor, report).await
    }

    /// Asks the registry again for an entry's tag. Returns the previous digest and the current
    /// image.
    pub(crate) async fn pull(
        &self,
        entry: &ContainerConfig,
        is_upgrade: bool,
        actor: &Span,
        progress: impl Fn(Resolving),
    ) -> Result<(Option<String>, Image), ProviderError> {
        let mut earlier = None;
        let report = |step| match step {
            Resolving::Earlier(digest) => earlier = Some(digest),
            step => progress(step),
        };
        let image = self.get_image(IMAGES_PULL, entry, is_upgrade, actor, report).await?;
        if earlier.as_ref() != Some(&image.digest) {
            self.uncollected.add(image_store(entry));
            info!(parent: actor, "image {} is now {}", entry.image, image.digest);
        }
        Ok((earlier, image))
    }

    /// Undoes a pull, before which the entry's image had this digest.
    pub(crate) async fn revert(
        &self,
        entry: &ContainerConfig,
        digest: String,
    ) -> Result<(), ProviderError> {
        let request = Revert { source: entry.image.clone(), digest };
        self.ask_one(image_store(entry), tagged_json(IMAGES_REVERT, &request)).await
    }

    /// `None` if the entry's image has not been fetched, or comes from no registry.
    pub(crate) async fn versions(
        &self,
        entry: &ContainerConfig,
    ) -> Result<Option<Versions>, ProviderError> {
        self.ask_one(image_store(entry), tagged_json(IMAGES_VERSIONS, &request(entry, false))).await
    }

    /// Logs the work in `actor`. `report` gets only the start of each line of output.
    async fn get_image(
        &self,
        endpoint: u8,
        entry: &ContainerConfig,
        is_upgrade: bool,
        actor: &Span,
        mut report: impl FnMut(Resolving),
    ) -> Result<Image, ProviderError> {
        let (place, source, mut observed) = (image_store(entry), &entry.image, None);
        let mut observe = |work: &dyn Fn() -> String, progress| {
            observed.get_or_insert_with(|| {
                info!(parent: actor, "{}", work());
                scopeguard::guard((), move |()| (self.observer)(source, None))
            });
            (self.observer)(source, Some(progress));
        };
        let request = tagged_json(endpoint, &request(entry, is_upgrade));
        let (_scope, mut events) = self.connect(place).await?.open(request);
        while let Some(response) = events.next_response().await {
            let response = outcome::decode(&response).map_err(ProviderError::Refused)?;
            let Ok(mut step) = serde_json::from_slice(&response) else { continue };
            match &mut step {
                Resolving::Resolved(image) => return Ok(image.clone()),
                &mut Resolving::Progress { done, total } => {
                    let work = || format!("fetching image {source}, {}", ByteSize(total));
                    observe(&work, (done, total));
                }
                Resolving::Installing => observe(&|| format!("installing {source}"), (0, 0)),
                Resolving::Output(line) => {
                    info!(target: journal::OUTPUT, parent: actor, "{line}");
                    *line = line.trim().chars().take(PROGRESS_WIDTH).collect();
                }
                Resolving::Used(host) => {
                    let observer = self.observations.observer(vec![source.to_string()]);
                    observer.note(Observation::Host(host.clone()));
                    continue;
                }
                Resolving::Earlier(_) => {}
            }
            report(step);
        }
        Err(ProviderError::no_answer(place))
    }
}
