//! Finds the servers on this machine or its private network that an entry's values name.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use super::{is_in, words};

const LOOPBACK: &str = "localhost 127.0.0.1 [::1]";
const DOCKER_HOST: &str = "host.docker.internal";
/// A value with one of these words in its name is where the server itself listens.
pub(super) const LISTENING: &str = "bind callback listen origin origins redirect";
const USUAL_PORTS: [(&str, u16); 7] = [
    ("http ws", 80),
    ("https wss", 443),
    ("postgres postgresql", 5432),
    ("mysql mariadb", 3306),
    ("redis", 6379),
    ("mongodb", 27017),
    ("bolt neo4j", 7687),
];

pub(super) struct Ports {
    /// Whether the server's `localhost` was this machine. Under Docker it usually is not.
    pub(super) has_host_loopback: bool,
    addresses: BTreeSet<String>,
    /// Hosts that were given without a port, by the name of their variable or option.
    hosts: BTreeMap<String, String>,
    numbers: BTreeMap<String, u16>,
}

impl Ports {
    pub(super) fn new() -> Self {
        let (addresses, hosts, numbers) = Default::default();
        Self { has_host_loopback: true, addresses, hosts, numbers }
    }

    /// Looks at the value of the variable or option `name`.
    pub(super) fn study(&mut self, name: &str, value: &str) {
        let (name, value) = (name.to_lowercase(), value.to_lowercase());
        if words(&name).any(|word| is_in(LISTENING, word)) {
            return;
        }
        self.numbers.extend(value.parse().ok().map(|number| (name.clone(), number)));
        let scheme = value.split_once("://").and_then(|(scheme, _)| words(scheme).next());
        let usual = USUAL_PORTS.iter().find(|(names, _)| scheme.is_some_and(|it| is_in(names, it)));
        for word in value.split(|c: char| !c.is_ascii_alphanumeric() && !".:-[]".contains(c)) {
            let split = word.rsplit_once(':').and_then(|(host, it)| Some((host, it.parse().ok()?)));
            let Some(host) = self.private_host(split.map_or(word, |(host, _)| host)) else {
                continue;
            };
            match split.map(|(_, port)| port).or(usual.map(|(_, port)| *port)) {
                Some(port) => drop(self.addresses.insert(format!("{host}:{port}"))),
                None => drop(self.hosts.insert(name.clone(), host.to_owned())),
            }
        }
    }

    /// The name for `network`, if the default network does not reach this host.
    fn private_host<'a>(&self, host: &'a str) -> Option<&'a str> {
        if is_in(LOOPBACK, host) {
            return self.has_host_loopback.then_some("localhost");
        }
        (host == DOCKER_HOST || host.parse().is_ok_and(|it: Ipv4Addr| it.is_private()))
            .then_some(host)
    }

    /// Each `HOST:PORT`, and each host whose port is unknown.
    pub(super) fn finish(&self) -> (BTreeSet<String>, BTreeSet<String>) {
        let (mut addresses, mut unknown) = (self.addresses.clone(), BTreeSet::new());
        for (name, host) in &self.hosts {
            // `PGHOST` goes with `PGPORT`. A plain `--host` may be where the server listens.
            let start = name.strip_suffix("host").filter(|start| words(start).next().is_some());
            match start.and_then(|start| self.numbers.get(&format!("{start}port"))) {
                Some(port) => addresses.insert(format!("{host}:{port}")),
                None => unknown.insert(host.clone()),
            };
        }
        (addresses, unknown)
    }
}
