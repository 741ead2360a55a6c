//! Asks a provider to resolve or pull an image.

use std::rc::Rc;

use bytesize::ByteSize;
use purser_wire::payload::image::{Image, ImageSource, Resolve, Resolving};
use purser_wire::payload::{outcome, tagged_json};
use purser_wire::tags::provider::{IMAGES_PULL, IMAGES_RESOLVE};
use tracing::{Span, info};

use super::{ProviderError, Providers};
use crate::base::config::{ContainerConfig, Placement};

/// Called with the bytes downloaded and the total during a pull, and with `None` at its end.
pub type PullObserver = Rc<dyn Fn(&ImageSource, Option<(u64, u64)>)>;

/// The provider that resolves an entry's image. The config's files and the Docker engine are on
/// this machine, wherever the container will be.
pub(crate) fn image_store(entry: &ContainerConfig) -> &Placement {
    let is_local = !matches!(entry.image, ImageSource::Registry(_) | ImageSource::Host);
    if is_local { &Placement::Embedded } else { &entry.placement }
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
        let (source, mut observed) = (&entry.image, None);
        let report = |step| match step {
            Resolving::Progress { done, total } => {
                observed.get_or_insert_with(|| {
                    info!(parent: actor, "fetching image {source}, {}", ByteSize(total));
                    scopeguard::guard((), move |()| (self.observer)(source, None))
                });
                (self.observer)(source, Some((done, total)));
                let percent = done.saturating_mul(100).checked_div(total).unwrap_or(0);
                waiting(format!("image {source}, {percent}%"));
            }
            Resolving::Installing => {
                info!(parent: actor, "installing {source}");
                waiting(format!("the install of {source}"));
            }
            Resolving::Earlier(_) | Resolving::Resolved(_) => {}
        };
        self.get_image(IMAGES_RESOLVE, entry, report).await
    }

    /// Asks the registry again for an entry's tag. Returns the previous digest and the current
    /// image.
    pub(crate) async fn pull(
        &self,
        entry: &ContainerConfig,
        progress: impl Fn(u64, u64),
    ) -> Result<(Option<String>, Image), ProviderError> {
        let mut earlier = None;
        let report = |step| match step {
            Resolving::Earlier(digest) => earlier = Some(digest),
            Resolving::Progress { done, total } => progress(done, total),
            _ => {}
        };
        let image = self.get_image(IMAGES_PULL, entry, report).await?;
        if earlier.as_ref() != Some(&image.digest) {
            info!(actor = "daemon", "image {} is now {}", entry.image, image.digest);
        }
        Ok((earlier, image))
    }

    async fn get_image(
        &self,
        endpoint: u8,
        entry: &ContainerConfig,
        mut report: impl FnMut(Resolving),
    ) -> Result<Image, ProviderError> {
        let place = image_store(entry);
        let request = tagged_json(endpoint, &Resolve { source: entry.image.clone() });
        let (_scope, mut events) = self.connect(place).await?.open(request);
        while let Some(response) = events.next_response().await {
            let response = outcome::decode(&response).map_err(ProviderError::Refused)?;
            match serde_json::from_slice(&response) {
                Ok(Resolving::Resolved(image)) => return Ok(image),
                Ok(step) => report(step),
                Err(_) => {}
            }
        }
        Err(ProviderError::no_answer(place))
    }
}
