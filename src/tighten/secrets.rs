//! A secret gets `hosts` only from requests that the broker has read. Other traffic is encrypted,
//! so a connection to a host does not show what the program sent there.

use std::collections::BTreeSet;

use purser_daemon::api::Place;
use purser_daemon::config::{Brokered, BrokeredHost, BrokeredKind, ContainerConfig};
use purser_wire::payload::secret::Mode;
use serde::Serialize;
use toml_edit::TableLike;

use super::{Proposal, Request};
use crate::config::edit;

/// The ports that usually speak HTTP, each with its scheme in `hosts`. The broker would break
/// another protocol.
const HTTP_PORTS: [(&str, &str); 3] = [(":443", ""), (":8443", ""), (":80", "http://")];

/// A secret's new keys. An empty list is left out, and a flag that is false stays as it is.
#[derive(Debug, Default, PartialEq, Serialize)]
pub(crate) struct SecretKeys {
    pub(crate) hosts: Vec<String>,
    pub(crate) query: bool,
    pub(crate) path: bool,
    pub(crate) watch: Vec<String>,
}

impl SecretKeys {
    pub(super) fn write(&self, table: &mut dyn TableLike) {
        let plain = |host: &str| {
            let host = host.trim().trim_end_matches('/').to_lowercase();
            host.parse().map_or(host, |host: BrokeredHost| host.written())
        };
        for (key, hosts) in [("hosts", &self.hosts), ("watch", &self.watch)] {
            match hosts.is_empty() {
                true => drop(table.remove(key)),
                false => edit::set_list(table, key, hosts, plain),
            }
        }
        for (key, _) in [("query", self.query), ("path", self.path)].iter().filter(|it| it.1) {
            edit::set(table, key, true.into());
        }
    }
}

impl Proposal {
    pub(super) fn tighten_secrets(
        &mut self,
        entry: &ContainerConfig,
        requests: &[Request],
        watch: bool,
    ) {
        for (name, spec) in &entry.entry.secrets {
            let brokered = entry.brokered.get(name);
            let listed = brokered.map_or(&[][..], |it| &it.hosts);
            let requests: Vec<_> = requests.iter().filter(|it| it.secret == name).collect();
            let keys = match brokered {
                _ if spec.mode == Mode::Rotating => {
                    self.note(name, "It rotates, so it cannot have `hosts`.")
                }
                Some(Brokered { kind: BrokeredKind::Key | BrokeredKind::SigningKey, .. }) => {
                    let hosts = self.receivers(&requests, listed);
                    let is_narrower = !hosts.is_empty() && hosts != written(listed);
                    is_narrower.then(|| SecretKeys { hosts, ..SecretKeys::default() })
                }
                Some(login) if !login.is_watched() => None,
                _ => self.readable(name, &requests, listed, watch),
            };
            self.secrets.extend(keys.map(|keys| (name.clone(), keys)));
        }
    }

    /// The keys of a secret whose value the program has. It may be watched at some hosts.
    fn readable(
        &mut self,
        name: &str,
        requests: &[&Request],
        watched: &[BrokeredHost],
        watch: bool,
    ) -> Option<SecretKeys> {
        let has = |place| requests.iter().any(|it| it.place == place);
        let obstacle = [
            (
                Place::Elsewhere,
                "It was sent in a body, or in a header that the broker leaves alone",
            ),
            (Place::Signed, "It was sent in a signed request"),
            (
                Place::Unknown,
                "The broker could not follow it in a WebSocket or a compressed message, or it is no key of 8 bytes or more",
            ),
        ];
        if let Some((_, why)) = obstacle.iter().find(|(place, _)| has(*place)) {
            self.note(name, &format!("{why}, so `hosts` could break the program."));
            return (!watched.is_empty()).then(SecretKeys::default);
        }
        let used: Vec<_> =
            self.used.iter().filter(|it| !it.is_for_install).map(|it| &*it.host).collect();
        let is_unread = |host: &&str| !requests.iter().any(|it| it.went_to(host));
        let unread: Vec<_> = used.iter().copied().filter(is_unread).collect();
        let hosts = self.receivers(requests, watched);
        if !hosts.is_empty() && unread.is_empty() {
            let (query, path) = (has(Place::Query), has(Place::Path));
            return Some(SecretKeys { hosts, query, path, watch: Vec::new() });
        }
        let mut wanted: Vec<_> = used.iter().copied().filter_map(as_http).collect();
        wanted.retain(|host| !watched.iter().any(|it| it.includes(host)));
        let unread = unread.join(", ");
        match (wanted.is_empty(), watch) {
            (false, true) => {
                let watch = written(&[watched, &wanted].concat());
                self.note(
                    name,
                    "Use it as usual while it is watched, and then run `purser tighten` again.",
                );
                Some(SecretKeys { watch, ..SecretKeys::default() })
            }
            (false, false) => self.note(
                name,
                "Where it went was not observed; `purser tighten --watch` finds that out.",
            ),
            _ if unread.is_empty() => self.note(name, "It was not seen in any request."),
            _ => self.note(
                name,
                &format!("It may go to {unread}, where the broker has read no request."),
            ),
        }
    }

    /// The hosts that received the value and that the config still lists.
    fn receivers(&self, requests: &[&Request], listed: &[BrokeredHost]) -> Vec<String> {
        let is_kept = |request: &&&Request| {
            request.has_value()
                && listed.iter().any(|it| it.includes(&request.host))
                && self.used.iter().any(|it| request.went_to(&it.host))
        };
        written(&requests.iter().filter(is_kept).map(|it| it.host.clone()).collect::<Vec<_>>())
    }

    /// Says why a secret gets no `hosts`.
    fn note(&mut self, secret: &str, why: &str) -> Option<SecretKeys> {
        self.notes.push(format!("The program can read {secret}. {why}"));
        None
    }
}

fn as_http(host: &str) -> Option<BrokeredHost> {
    let (_, scheme) = HTTP_PORTS.iter().find(|(port, _)| host.ends_with(port))?;
    format!("{scheme}{host}").parse().ok()
}

fn written(hosts: &[BrokeredHost]) -> Vec<String> {
    hosts.iter().map(BrokeredHost::written).collect::<BTreeSet<_>>().into_iter().collect()
}
