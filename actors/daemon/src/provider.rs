//! The daemon's view of a provider: something that hands out links.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use bytesize::ByteSize;
use futures_util::future::LocalBoxFuture;
use purser_wire::payload::image::{Image, ImageSource, Resolve, Resolving};
use purser_wire::payload::provider::Info;
use purser_wire::payload::{Failure, outcome, tagged, tagged_json};
use purser_wire::{Client, Link, tags};
use tracing::{Span, info};

/// Opens a new link to a provider, authorized if it needs to be.
pub type Dial = Box<dyn Fn() -> LocalBoxFuture<'static, io::Result<Link>>>;

/// Is told how many bytes of an image have come, of how many, and then `None` when the pull is over.
pub type PullObserver = Rc<dyn Fn(&ImageSource, Option<(u64, u64)>)>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum ProviderError {
    #[error("its provider cannot be reached: {0}")]
    Unreachable(String),
    #[error(
        "its provider does not enforce Purser's sandbox, so nothing is run there; use `purser provider`"
    )]
    NoSandbox,
    #[error(transparent)]
    Image(Failure),
}

impl ProviderError {
    pub(crate) fn needs_operator(&self) -> bool {
        !matches!(self, Self::Unreachable(_))
    }

    fn left() -> Self {
        Self::Unreachable("it left without an answer".to_owned())
    }
}

pub(crate) struct Provider {
    dial: Dial,
    observer: PullObserver,
    enforces_sandbox: Cell<bool>,
}

impl Provider {
    pub(crate) fn new(dial: Dial, observer: PullObserver) -> Self {
        Self { dial, observer, enforces_sandbox: Cell::new(false) }
    }

    /// A connection of its own for one run, so that back-pressure on it reaches no other.
    pub(crate) async fn connect(&self) -> Result<Client, ProviderError> {
        let link =
            (self.dial)().await.map_err(|error| ProviderError::Unreachable(error.to_string()))?;
        let client = Client::start(link);
        // A provider that does not know the member would ignore it, and run the container unconfined.
        if !self.enforces_sandbox.get() {
            let (_scope, mut events) = client.open(tagged(tags::provider::INFO, &[]));
            let info = events.next_response().await.ok_or_else(ProviderError::left)?;
            self.enforces_sandbox.set(
                serde_json::from_slice::<Info>(&info).is_ok_and(|info| info.capabilities.sandbox),
            );
        }
        self.enforces_sandbox.get().then_some(client).ok_or(ProviderError::NoSandbox)
    }

    /// Has the provider get an image. While that takes time, `waiting` hears what is waited for.
    pub(crate) async fn resolve(
        &self,
        source: &ImageSource,
        actor: &Span,
        waiting: impl Fn(String),
    ) -> Result<Image, ProviderError> {
        struct Observed<'a>(&'a Provider, &'a ImageSource);
        impl Drop for Observed<'_> {
            fn drop(&mut self) {
                (self.0.observer)(self.1, None);
            }
        }

        let request =
            tagged_json(tags::provider::IMAGES_RESOLVE, &Resolve { source: source.clone() });
        let (_scope, mut events) = self.connect().await?.open(request);
        let mut observed = None;
        while let Some(response) = events.next_response().await {
            match serde_json::from_slice(&outcome::decode(&response).map_err(ProviderError::Image)?)
            {
                Ok(Resolving::Resolved(image)) => return Ok(image),
                Ok(Resolving::Progress { done, total }) => {
                    observed.get_or_insert_with(|| {
                        info!(parent: actor, "fetching image {source}, {}", ByteSize(total));
                        Observed(self, source)
                    });
                    (self.observer)(source, Some((done, total)));
                    waiting(format!(
                        "image {source}, {}%",
                        done.saturating_mul(100).checked_div(total).unwrap_or(0)
                    ));
                }
                Err(_) => {}
            }
        }
        Err(ProviderError::left())
    }
}
