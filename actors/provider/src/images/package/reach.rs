//! The hosts that an install used or was refused, besides its registries. Its scripts may behave
//! differently when a host is refused, so entries share an install only if their networks would
//! have given the same result.

use std::collections::BTreeSet;

use purser_net::{Policy, allows};
use purser_wire::payload::sandbox::Network;
use serde::{Deserialize, Serialize};

/// The default suits every network. It is used for the records of Purser 0.1.0, which lack this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Reach {
    network: Network,
    pub(super) used: BTreeSet<String>,
    pub(super) refused: BTreeSet<String>,
}

impl Reach {
    pub(super) fn new(network: &Network) -> Self {
        Self { network: network.clone(), ..Self::default() }
    }

    pub(super) fn suits(&self, network: &Network) -> bool {
        self.network == *network
            || (self.used.iter().all(|host| allows(network, host))
                && !self.refused.iter().any(|host| allows(network, host)))
    }

    /// The entry's network, and these hosts too.
    pub(super) fn and(&self, hosts: &BTreeSet<String>) -> Network {
        let hosts = self.network.hosts().iter().chain(hosts).cloned().collect();
        if self.network.has_public() { Network::PublicAnd(hosts) } else { Network::Hosts(hosts) }
    }

    /// Says what was refused, and how to allow it. `None` if nothing was.
    pub(super) fn refusal(&self) -> Option<String> {
        let hosts = Vec::from_iter(self.refused.iter().map(String::as_str));
        let policy = Policy::new(&self.network, true).ok().filter(|_| !hosts.is_empty())?;
        let line = policy.line_allowing_all(hosts.iter().copied());
        Some(format!("the install was refused {}; to allow that, set {line}", hosts.join(", ")))
    }
}
