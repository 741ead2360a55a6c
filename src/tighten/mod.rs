//! Works out the narrowest `network` and `hosts` that allow what an entry was seen to do.
//!
//! A proposal allows nothing that the entry may not do already. When in doubt, it leaves a key as
//! it is, and a note says why.

mod secrets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use purser_daemon::api::{Observation, Observed, Place};
use purser_daemon::config::{BrokeredHost, ContainerConfig, EntryKind};
use purser_net::allows;
use purser_wire::payload::egress::{Host, MAX_OBSERVATIONS, PUBLIC_ONLY, Pattern};
use purser_wire::payload::sandbox::Network;
use serde::Serialize;
use toml_edit::DocumentMut;

pub(crate) use self::secrets::SecretKeys;
use crate::config::edit;

#[derive(Debug, Serialize)]
pub(crate) struct Proposal {
    /// `tools` or `agents`.
    pub(crate) kind: &'static str,
    pub(crate) name: String,
    /// When the first thing was observed.
    pub(crate) since: Option<Timestamp>,
    pub(crate) used: Vec<Use>,
    /// `None` leaves the key as it is, and an empty list is `"none"`.
    pub(crate) network: Option<Vec<String>>,
    /// The secrets that change.
    pub(crate) secrets: BTreeMap<String, SecretKeys>,
    pub(crate) notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Use {
    pub(crate) host: String,
    /// The secrets that the broker saw sent to this host. A secret that the program can read may
    /// have been sent there too.
    pub(crate) secrets: BTreeSet<String>,
    /// Only its package's install connected to it.
    pub(crate) is_for_install: bool,
}

/// One kind of request that the broker has read.
struct Request<'a> {
    secret: &'a str,
    host: BrokeredHost,
    place: Place,
}

impl Proposal {
    /// With `watch`, it also has the broker watch the secrets that the program can read.
    pub(crate) fn new(
        kind: EntryKind,
        entry: &ContainerConfig,
        observed: &[Observed],
        watch: bool,
    ) -> Self {
        let name = entry.entry.name.clone();
        let of = |owner: String| observed.iter().find(|it| it.owner == owner);
        let (own, install) = (of(kind.path(&name)), of(entry.image.to_string()));
        let since = own.and_then(|it| Timestamp::from_second(it.since).ok());
        let [own, install] = [own, install].map(|it| it.map_or(&[][..], |it| &it.observations));
        let requests: Vec<_> = own.iter().filter_map(Request::of).collect();
        let used = uses(entry, own, install, &requests);
        let (secrets, notes) = Default::default();
        let mut proposal =
            Self { kind: kind.table(), name, since, used, network: None, secrets, notes };

        let is_unlistable = |it: &Use| it.host.parse::<Host>().is_err();
        let doubt = if entry.entry.env.contains_key(crate::bridge::VARIABLE) {
            "A remote server's tool reaches only its `url`."
        } else if own.len().max(install.len()) >= MAX_OBSERVATIONS {
            "It has used more hosts than are recorded, so it stays as it is."
        } else if proposal.used.iter().any(is_unlistable) {
            "It used a host that cannot be listed, such as one whose name is in a secret, so it stays as it is."
        } else if entry.network == Network::None {
            "It has no network."
        } else if !own.contains(&Observation::Worked) {
            "It has not been seen to answer a message, or a call with no error, so it stays as it is. Use it first."
        } else {
            proposal.tighten_secrets(entry, &requests, watch);
            proposal.tighten_network(entry);
            return proposal;
        };
        proposal.notes.push(doubt.to_owned());
        proposal
    }

    fn tighten_network(&mut self, entry: &ContainerConfig) {
        let (network, listed) = (&entry.network, entry.network.hosts());
        let pattern = |host: &str| host.parse().ok().map(|host: Host| host.pattern);
        let is_address = |host: &str| matches!(pattern(host), Some(Pattern::Address(_)));
        // Keep the listed addresses, because a name that was used may have resolved to one of them.
        let mut wanted: BTreeSet<_> = listed.iter().filter(|it| is_address(it)).cloned().collect();
        for Use { host, .. } in &self.used {
            let is_exact = |item: &&String| {
                !item.starts_with('*') && allows(&Network::Hosts(vec![item.to_string()]), host)
            };
            let exact: Vec<_> = listed.iter().filter(is_exact).cloned().collect();
            // Without the prefix, a name would also be allowed to resolve to private addresses, and
            // the name's owner can point it at any address.
            let only_public = if is_address(host) { "" } else { PUBLIC_ONLY };
            wanted.extend(exact.is_empty().then(|| format!("{only_public}{host}")));
            wanted.extend(exact);
        }
        for (name, secret) in &entry.brokered {
            let stays = |host: &&BrokeredHost| {
                self.secrets.get(name).is_none_or(|keys| keys.watch.contains(&host.written()))
            };
            wanted.extend(secret.hosts.iter().filter(stays).map(|host| host.entry_in(network)));
        }
        let is_same = matches!(network, Network::Hosts(_))
            && wanted == listed.iter().cloned().collect::<BTreeSet<_>>();
        self.network = (!is_same).then(|| wanted.into_iter().collect());
    }

    pub(crate) fn has_changes(&self) -> bool {
        self.network.is_some() || !self.secrets.is_empty()
    }

    /// Writes the proposal into the config. An agent gets keys of its own, and its template and its
    /// preset stay as they are.
    pub(crate) fn write(&self, config: &mut DocumentMut) {
        for (secret, keys) in &self.secrets {
            if let Some(table) = edit::own_secret(config, self.kind, &self.name, secret) {
                keys.write(table);
            }
        }
        match (&self.network, edit::entry(config, self.kind, &self.name)) {
            (Some(hosts), Some(table)) if hosts.is_empty() => {
                edit::set(table, "network", "none".into());
            }
            (Some(hosts), Some(table)) => {
                edit::set_list(table, "network", hosts, |host| host.trim().to_lowercase());
            }
            _ => {}
        }
    }
}

impl<'a> Request<'a> {
    fn of(observation: &'a Observation) -> Option<Self> {
        let Observation::Request { secret, host, place } = observation else { return None };
        Some(Self { secret, host: host.parse().ok()?, place: *place })
    }

    fn has_value(&self) -> bool {
        !matches!(self.place, Place::Nowhere | Place::Unknown)
    }

    fn went_to(&self, host: &str) -> bool {
        host.parse().is_ok_and(|host| self.host.includes(&host))
    }
}

/// The hosts that were used, less those that the config has taken away since.
fn uses(
    entry: &ContainerConfig,
    own: &[Observation],
    install: &[Observation],
    requests: &[Request],
) -> Vec<Use> {
    let mut hosts = BTreeMap::new();
    for (observations, is_for_install) in [(install, true), (own, false)] {
        for observation in observations {
            if let Observation::Host(host) = observation {
                hosts.insert(host, is_for_install);
            }
        }
    }
    // A host with a masked secret cannot be checked.
    hosts.retain(|host, _| match host.parse::<Host>() {
        Ok(_) => allows(&entry.network, host),
        Err(_) => entry.network != Network::None,
    });
    let describe = |(host, is_for_install): (&String, bool)| {
        let sent = requests.iter().filter(|it| it.has_value() && it.went_to(host));
        let secrets = sent.map(|it| it.secret.to_owned()).collect();
        Use { host: host.clone(), secrets, is_for_install }
    };
    hosts.into_iter().map(describe).collect()
}
