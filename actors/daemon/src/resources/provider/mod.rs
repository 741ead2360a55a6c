//! The daemon's providers, and the opening of links to them.

mod dial;
mod images;
mod inventory;
mod relay;
pub(crate) mod tls;
mod uncollected;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use purser_wire::payload::provider::Info;
use purser_wire::payload::{Failure, tagged};
use purser_wire::{Budget, Client, Link, tags, trim_credential};

pub use self::images::PullObserver;
pub(crate) use self::images::image_store;
pub(crate) use self::relay::ImageRelay;
use self::uncollected::Uncollected;
use crate::base::config::{Placement, ProviderName, RemoteProvider, VaultKey};
use crate::resources::observations::Observations;
use crate::resources::vault::Vault;

/// The time limit for connecting to a provider, from the DNS lookup to its answer to `info`.
const DIAL_TIME: Duration = Duration::from_secs(10);

/// Opens a new link to the embedded provider, which serves it on the calling thread.
pub type Dial = Box<dyn Fn() -> LocalBoxFuture<'static, io::Result<Link>> + Send + Sync>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum ProviderError {
    #[error("provider {0} cannot be reached: {1}")]
    Unreachable(String, String),
    #[error(
        "provider {0} needs exactly one token in vault key `{1}`; store it with `purser vault set {1}`"
    )]
    NoToken(ProviderName, VaultKey),
    #[error(
        "provider {0} turned the token away; store the one from its `tokens` with `purser vault set {1}`"
    )]
    TokenRejected(ProviderName, VaultKey),
    #[error(
        "provider {0} does not enforce Purser's sandbox, so nothing is run there; use `purser provider`"
    )]
    NoSandbox(ProviderName),
    #[error(transparent)]
    Refused(Failure),
}

impl ProviderError {
    /// Whether a retry is useless until the operator acts. The other errors can be fixed on the
    /// provider's machine without the daemon being told, so they are retried.
    pub(crate) fn needs_operator(&self) -> bool {
        matches!(self, Self::NoToken(..) | Self::Refused(_))
    }

    fn no_answer(place: &Placement) -> Self {
        Self::Unreachable(
            place.name().to_owned(),
            "it closed the link without an answer".to_owned(),
        )
    }
}

pub(crate) struct Providers {
    embedded: Arc<Dial>,
    remote: Mutex<Vec<Arc<RemoteProvider>>>,
    observer: PullObserver,
    vault: Vault,
    budget: Budget,
    /// What the providers' containers and installs were seen to do.
    pub(crate) observations: Arc<Observations>,
    pub(crate) uncollected: Uncollected,
}

impl Providers {
    pub(crate) fn new(
        embedded: Dial,
        observer: PullObserver,
        vault: Vault,
        budget: Budget,
        observations: Arc<Observations>,
    ) -> Self {
        let (embedded, remote) = (embedded.into(), Mutex::default());
        Self {
            embedded,
            remote,
            observer,
            vault,
            budget,
            observations,
            uncollected: Uncollected::default(),
        }
    }

    /// The memory for messages in flight, which containers share with their agents' clients.
    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    pub(crate) fn configure(&self, remote: &[Arc<RemoteProvider>]) {
        *self.remote.lock() = remote.to_vec();
    }

    /// The embedded provider, then those of the config.
    pub(crate) fn all(&self) -> Vec<Placement> {
        let remote = self.remote.lock().clone().into_iter().map(Placement::Remote);
        [Placement::Embedded].into_iter().chain(remote).collect()
    }

    /// Opens a new connection. Each run has its own, so that back-pressure on one delays no other.
    pub(crate) async fn connect(&self, place: &Placement) -> Result<Client, ProviderError> {
        let unreachable = |why| ProviderError::Unreachable(place.name().to_owned(), why);
        match place {
            Placement::Embedded => {
                (self.embedded)().await.map(Client::start).map_err(|e| unreachable(e.to_string()))
            }
            Placement::Remote(remote) => {
                tokio::time::timeout(DIAL_TIME, self.dial(remote)).await.map_err(|_| {
                    unreachable(format!("{} does not answer; {}", remote.url, dial::REMEDY))
                })?
            }
        }
    }

    async fn dial(&self, remote: &RemoteProvider) -> Result<Client, ProviderError> {
        let RemoteProvider { name, url, token_key, .. } = remote;
        let token = self.vault.get(token_key.clone(), None, None).await.ok();
        let token = token
            .map(|token| trim_credential(&token.expose_text()).into())
            .ok_or_else(|| ProviderError::NoToken(name.clone(), token_key.clone()))?;
        let link = dial::dial(remote, &token).await.map_err(|error| {
            ProviderError::Unreachable(name.to_string(), format!("{url}: {error}"))
        })?;

        // A provider that does not know `sandbox` would ignore it and run the container unconfined.
        // Check on every link, because another provider may have taken over this address.
        let client = Client::start(link.metered(self.budget.share("a remote container's frames")));
        let (_scope, mut events) = client.open(tagged(tags::provider::INFO, &[]));
        let info = events.next_response().await;
        let info =
            info.ok_or_else(|| ProviderError::TokenRejected(name.clone(), token_key.clone()))?;
        let enforces = serde_json::from_slice(&info).is_ok_and(|it: Info| it.capabilities.sandbox);
        enforces.then_some(client).ok_or_else(|| ProviderError::NoSandbox(name.clone()))
    }
}
