//! Having a provider get an image.

use std::rc::Rc;

use bytesize::ByteSize;
use purser_wire::payload::image::{Image, ImageSource, Resolve, Resolving};
use purser_wire::payload::{outcome, tagged_json};
use purser_wire::tags;
use tracing::{Span, info};

use super::{ProviderError, Providers};
use crate::config::{ContainerConfig, Placement};

/// Is told how many bytes of an image have come, of how many, and then `None` when the pull is over.
pub type PullObserver = Rc<dyn Fn(&ImageSource, Option<(u64, u64)>)>;

impl Providers {
    /// Finds the digest of an entry's image. While that takes time, `waiting` hears what is waited for.
    pub(crate) async fn resolve(
        &self,
        ContainerConfig { image: source, placement, .. }: &ContainerConfig,
        actor: &Span,
        waiting: impl Fn(String),
    ) -> Result<Image, ProviderError> {
        struct Observed<'a>(&'a PullObserver, &'a ImageSource);
        impl Drop for Observed<'_> {
            fn drop(&mut self) {
                self.0(self.1, None);
            }
        }

        // The config's files are on this machine, wherever the container will be.
        let is_file = !matches!(source, ImageSource::Registry(_) | ImageSource::Host);
        let place = if is_file { &Placement::Embedded } else { placement };
        let request =
            tagged_json(tags::provider::IMAGES_RESOLVE, &Resolve { source: source.clone() });
        let (_scope, mut events) = self.connect(place).await?.open(request);
        let mut observed = None;
        while let Some(response) = events.next_response().await {
            let response = outcome::decode(&response).map_err(ProviderError::Refused)?;
            match serde_json::from_slice(&response) {
                Ok(Resolving::Resolved(image)) => return Ok(image),
                Ok(Resolving::Progress { done, total }) => {
                    observed.get_or_insert_with(|| {
                        info!(parent: actor, "fetching image {source}, {}", ByteSize(total));
                        Observed(&self.observer, source)
                    });
                    (self.observer)(source, Some((done, total)));
                    waiting(format!(
                        "image {source}, {}%",
                        done.saturating_mul(100).checked_div(total).unwrap_or(0)
                    ));
                }
                Ok(Resolving::Installing) => {
                    info!(parent: actor, "installing {source}");
                    waiting(format!("the install of {source}"));
                }
                Err(_) => {}
            }
        }
        Err(ProviderError::left(place))
    }
}
