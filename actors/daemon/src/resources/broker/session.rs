//! The broker's state for one run. The placeholder of a plain value, such as an API key, is known only
//! here, so it works only from that run's container.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use purser_wire::Scope;
use purser_wire::payload::sandbox::Network;
use purser_wire::payload::secret::Values;
use purser_wire::tags::Tags;
use tokio::sync::Semaphore;

use super::credential::Credential;
use super::route::Destination;
use super::upstream::Upstream;
use super::{Broker, aws};
use crate::base::config::{Brokered, BrokeredHost};
use crate::resources::bindings::Bindings;
use crate::resources::blueprint::Blueprint;
use crate::resources::observations::Observer;
use crate::resources::vault::Holder;

/// How many connections a container may have to the broker, and the broker to servers for it.
pub(super) const MAX_CONNECTIONS: usize = 256;

/// How many of a container's requests may wait for the start of their responses.
pub(super) const MAX_REQUESTS: usize = 1024;

pub(crate) struct Session {
    pub(super) broker: Arc<Broker>,
    secrets: Vec<BrokeredSecret>,
    pub(super) observer: Observer,
    /// The run's scope, and the tags of the channels that the daemon opens on it.
    pub(super) run: OnceCell<(Scope, Tags)>,
    pub(super) upstream: Upstream,
    pub(super) connections: Semaphore,
    pub(super) requests: Semaphore,
    /// The bytes of the bodies that may be in memory to be signed.
    pub(super) signing_memory: Semaphore,
}

pub(super) struct BrokeredSecret {
    pub(super) name: String,
    pub(super) config: Brokered,
    pub(super) credential: Rc<dyn Credential>,
}

impl Session {
    /// `None` if the run has no brokered secret.
    pub(crate) fn new(
        broker: &Arc<Broker>,
        blueprint: &Blueprint,
        holder: &Holder,
        observer: &Observer,
    ) -> Option<Rc<Self>> {
        if blueprint.brokered.is_empty() {
            return None;
        }
        let secrets = blueprint.brokered.iter().map(|(name, config)| BrokeredSecret {
            name: name.clone(),
            config: config.clone(),
            credential: broker.credential(name, config, holder),
        });
        let network = Network::Hosts(blueprint.brokered_hosts());
        Some(Rc::new(Self {
            broker: broker.clone(),
            secrets: secrets.collect(),
            observer: observer.clone(),
            run: OnceCell::new(),
            upstream: Upstream::new(&network, &blueprint.authorities),
            connections: Semaphore::new(MAX_CONNECTIONS),
            requests: Semaphore::new(MAX_REQUESTS),
            signing_memory: Semaphore::new(2 * aws::MAX_BODY),
        }))
    }

    pub(crate) fn attach(&self, scope: Scope, tags: Tags) {
        self.run.get_or_init(|| (scope, tags));
    }

    pub(crate) fn bind(&self, bindings: &Bindings) {
        for secret in &self.secrets {
            secret.credential.bind(bindings.key(&secret.name).cloned());
        }
    }

    /// Replaces each brokered value with what the container may see.
    pub(crate) fn conceal(&self, mut values: Values) -> Result<Values, String> {
        for secret in &self.secrets {
            if let Some(value) = values.get_mut(&secret.name) {
                *value = secret.credential.conceal(value)?;
            }
        }
        Ok(values)
    }

    pub(super) fn lists(&self, host: &str, port: u16) -> bool {
        self.secrets.iter().flat_map(|it| &it.config.hosts).any(|it| it.covers(host, port))
    }

    /// The secrets that may be sent to `to`, each with the entry of its `hosts` that allows it.
    pub(super) fn secrets_for<'a>(
        &'a self,
        to: &'a Destination,
    ) -> impl Iterator<Item = (&'a BrokeredSecret, &'a BrokeredHost)> {
        let allows = |listed: &&BrokeredHost| {
            listed.covers(&to.host, to.port) && (to.is_tls || listed.allows_plain(&to.host))
        };
        self.secrets.iter().filter_map(move |it| Some((it, it.config.hosts.iter().find(allows)?)))
    }
}
