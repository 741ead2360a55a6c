//! What one container may resolve and connect to.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use purser_wire::payload::egress::{Host, InvalidHost, Pattern, is_name};
use purser_wire::payload::sandbox::Network;
use tokio::time::timeout;

use crate::destination::HTTP_PORT;
use crate::http_proxy::HttpProxy;
use crate::{LOOPBACK, address, resolve};

/// How long a lookup may take if the HTTP proxy can make it instead. Behind such a proxy, the
/// host's resolver may never answer for a public name.
const PROXIED_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Top-level domains that no public name has, and that private networks use.
const PRIVATE_DOMAINS: [&str; 10] = [
    "arpa",
    "corp",
    "home",
    "internal",
    "intranet",
    "lan",
    "local",
    "localdomain",
    "localhost",
    "svc",
];

/// The destination of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// The name that this host itself resolved to `ip`, in lower case.
    pub name: Option<&'a str>,
    pub ip: IpAddr,
    /// `None` asks whether any port would do.
    pub port: Option<u16>,
}

#[derive(Clone, Debug)]
pub struct Policy {
    network: Network,
    hosts: Vec<Host>,
    may_reach_private: bool,
    is_public: fn(IpAddr) -> bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the network's entry {0:?} is not a host; {1}")]
pub struct InvalidEntry(String, InvalidHost);

/// No message names the host, since a name may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum LocateError {
    #[error("it is outside the network")]
    NotListed,
    #[error("its address {0} is not public")]
    NotPublic(IpAddr),
    #[error(transparent)]
    Unresolved(#[from] io::Error),
}

impl Policy {
    /// Without `may_reach_private`, even a listed host must be public.
    pub fn new(network: &Network, may_reach_private: bool) -> Result<Self, InvalidEntry> {
        let parse = |host: &String| host.parse().map_err(|why| InvalidEntry(host.clone(), why));
        let hosts = network.hosts().iter().map(parse).collect::<Result<_, _>>()?;
        Ok(Self {
            network: network.clone(),
            hosts,
            may_reach_private,
            is_public: address::is_public,
        })
    }

    pub fn public() -> Self {
        Self {
            network: Network::Public,
            hosts: Vec::new(),
            may_reach_private: false,
            is_public: address::is_public,
        }
    }

    /// Whether `name` may be looked up. Even a lookup can leak data to the name's DNS server.
    pub fn may_resolve(&self, name: &str) -> bool {
        self.network.has_public() || self.hosts.iter().any(|host| covers(&host.pattern, name))
    }

    /// The allowed addresses of `host`, which is an address or a name in lower case. The list is empty
    /// if this machine cannot resolve the name but its HTTP proxy may be asked to connect to it.
    pub async fn locate(&self, host: &str, port: Option<u16>) -> Result<Vec<IpAddr>, LocateError> {
        let (name, mut addresses) = match host.parse() {
            Ok(ip) => (None, vec![ip]),
            Err(_) if !self.may_resolve(host) => return Err(LocateError::NotListed),
            Err(_) => (Some(host), self.resolve(host, port).await?),
        };
        let first = addresses.first().copied();
        addresses.retain(|&ip| self.permits(Target { name, ip, port }));
        match first.filter(|_| addresses.is_empty()) {
            Some(ip) if (self.is_public)(ip) => Err(LocateError::NotListed),
            Some(ip) => Err(LocateError::NotPublic(ip)),
            None => Ok(addresses),
        }
    }

    async fn resolve(&self, name: &str, port: Option<u16>) -> io::Result<Vec<IpAddr>> {
        // Whenever there is a proxy for any port, there is one for port 80.
        let is_proxied = HttpProxy::to(name, port.unwrap_or(HTTP_PORT)).is_some();
        if !is_proxied || !self.permits_unresolved(name, port) {
            return resolve(name).await;
        }
        let found = timeout(PROXIED_LOOKUP_TIMEOUT, resolve(name)).await;
        Ok(found.ok().and_then(Result::ok).unwrap_or_default())
    }

    pub fn permits(&self, Target { name, ip, port }: Target) -> bool {
        let ip = ip.to_canonical();
        // DNS block lists answer with the unspecified address, which would lead to this host.
        !ip.is_unspecified() && self.judge(name, Some(ip), port, || (self.is_public)(ip))
    }

    /// Whether the HTTP proxy may be asked for a name whose address is unknown here.
    pub fn permits_unresolved(&self, name: &str, port: Option<u16>) -> bool {
        self.judge(Some(name), None, port, || could_be_public(name))
    }

    /// A wildcard never allows a private address, because under many domains anyone can create a
    /// name for any address.
    fn judge(
        &self,
        name: Option<&str>,
        ip: Option<IpAddr>,
        port: Option<u16>,
        is_public: impl FnOnce() -> bool,
    ) -> bool {
        let has_port = |host: &&Host| host.port.zip(port).is_none_or(|(ours, it)| ours == it);
        let hosts = || self.hosts.iter().filter(has_port);
        let is_named = hosts().any(|host| match &host.pattern {
            Pattern::Address(listed) => ip == Some(*listed),
            Pattern::Localhost => ip.is_some_and(|ip| ip.is_loopback()),
            Pattern::Name(listed) => name == Some(listed) && !host.is_public_only,
            Pattern::Suffix(_) => false,
        });
        let is_covered = name.is_some_and(|name| hosts().any(|host| covers(&host.pattern, name)));
        (is_named && self.may_reach_private)
            || ((is_named || is_covered || self.network.has_public()) && is_public())
    }

    fn allows(&self, host: &str) -> bool {
        let Ok(Host { pattern, port, .. }) = host.parse() else { return false };
        match pattern {
            Pattern::Name(name) => self.judge(Some(&name), None, port, || true),
            Pattern::Address(ip) => self.permits(Target { name: None, ip, port }),
            Pattern::Localhost => self.permits(Target { name: None, ip: LOOPBACK[0], port }),
            Pattern::Suffix(_) => false,
        }
    }

    /// The config line that allows `host` as well.
    pub fn line_allowing(&self, host: &str) -> String {
        self.line_allowing_all([host])
    }

    pub fn line_allowing_all<'a>(&'a self, hosts: impl IntoIterator<Item = &'a str>) -> String {
        let listed = self.network.hosts().iter().map(String::as_str);
        let entries =
            self.network.has_public().then_some("public").into_iter().chain(listed).chain(hosts);
        let also = " and, unless it is public, allow_private_network = true on the provider";
        let also = if self.may_reach_private { "" } else { also };
        format!("network = {:?}{also}", entries.collect::<Vec<_>>())
    }
}

/// Whether `network` allows `host`, which is written like an item of a `network` list. A name is
/// assumed to have a public address.
pub fn allows(network: &Network, host: &str) -> bool {
    Policy::new(network, true).is_ok_and(|policy| policy.allows(host))
}

fn could_be_public(name: &str) -> bool {
    let is_public =
        |top: &str| top.starts_with(char::is_alphabetic) && !PRIVATE_DOMAINS.contains(&top);
    is_name(name) && name.rsplit_once('.').is_some_and(|(_, top)| is_public(top))
}

fn covers(pattern: &Pattern, name: &str) -> bool {
    match pattern {
        Pattern::Name(listed) => name == listed,
        Pattern::Suffix(suffix) => name.ends_with(suffix),
        Pattern::Localhost => name == "localhost",
        Pattern::Address(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUBLIC: &str = "11.0.0.1";
    const PRIVATE: &str = "10.0.0.1";

    fn policy(network: Network) -> Policy {
        Policy { is_public: address::is_global, ..Policy::new(&network, true).unwrap() }
    }

    fn list(hosts: &[&str]) -> Policy {
        policy(Network::Hosts(hosts.iter().map(ToString::to_string).collect()))
    }

    fn permits(policy: &Policy, name: &str, ip: &str, port: u16) -> bool {
        let name = Some(name).filter(|name| !name.is_empty());
        policy.permits(Target { name, ip: ip.parse().unwrap(), port: Some(port) })
    }

    #[test]
    fn public_judges_the_address_whatever_its_name() {
        let public = policy(Network::Public);
        assert!(permits(&public, "", PUBLIC, 22) && permits(&public, "a.test", PUBLIC, 443));
        assert!(!permits(&public, "a.test", PRIVATE, 443));
    }

    #[test]
    fn none_resolves_and_permits_nothing() {
        let none = policy(Network::None);
        assert!(!none.may_resolve("a.test") && !permits(&none, "", PUBLIC, 443));
    }

    #[test]
    fn a_wildcard_covers_the_public_names_below_its_domain() {
        let list = list(&["*.Example.test"]);
        assert!(list.may_resolve("a.b.example.test"));
        for name in ["example.test", "badexample.test", "a.example.test.other"] {
            assert!(!list.may_resolve(name) && !permits(&list, name, PUBLIC, 443), "{name}");
        }
        assert!(permits(&list, "a.example.test", PUBLIC, 443));
        assert!(!permits(&list, "a.example.test", PRIVATE, 443));
        assert!(!permits(&list, "", PUBLIC, 443));
    }

    #[test]
    fn a_name_or_an_address_opens_a_private_host_on_its_own_port() {
        let list = list(&["db.test:5432", "10.0.0.2", "[fd00::1]:80", "localhost:81"]);
        assert!(
            permits(&list, "db.test", PRIVATE, 5432) && !permits(&list, "db.test", PRIVATE, 22)
        );
        assert!(!permits(&list, "db.test", "0.0.0.0", 5432));
        assert!(permits(&list, "", "10.0.0.2", 22) && permits(&list, "", "::ffff:10.0.0.2", 22));
        assert!(permits(&list, "", "fd00::1", 80) && !permits(&list, "", "fd00::1", 81));
        assert!(permits(&list, "", "::1", 81) && !permits(&list, "", "127.0.0.1", 80));
    }

    #[test]
    fn a_name_that_is_listed_as_public_leads_to_no_private_address() {
        let list = list(&["public:a.test:443", "public:443"]);
        assert!(list.may_resolve("a.test") && permits(&list, "a.test", PUBLIC, 443));
        assert!(!permits(&list, "a.test", PRIVATE, 443) && !permits(&list, "a.test", PUBLIC, 80));
        assert!(permits(&list, "public", PRIVATE, 443) && !list.allows("b.test:443"));
    }

    #[test]
    fn a_remote_clients_list_leads_only_to_public_addresses_unless_the_provider_allows_more() {
        let network = Network::Hosts(vec!["db.test".into(), "localhost:81".into()]);
        for is_allowed in [false, true] {
            let list = Policy::new(&network, is_allowed).unwrap();
            let list = Policy { is_public: address::is_global, ..list };
            assert!(permits(&list, "db.test", PUBLIC, 80));
            assert_eq!(permits(&list, "db.test", PRIVATE, 80), is_allowed);
            assert_eq!(permits(&list, "", "127.0.0.1", 81), is_allowed);
        }
    }

    #[test]
    fn a_name_with_no_address_is_judged_by_the_list_and_by_its_domain() {
        let public = policy(Network::Public);
        assert!(public.permits_unresolved("a.test", Some(443)));
        for name in ["wiki", "a.localhost", "db.corp", "a.b.internal", "a.1", "a.test/b"] {
            assert!(!public.permits_unresolved(name, Some(443)), "{name}");
        }
        let list = list(&["wiki:80", "*.a.test:443", "*.corp"]);
        let permits = |name, port| list.permits_unresolved(name, Some(port));
        assert!(permits("wiki", 80) && permits("b.a.test", 443));
        assert!(!permits("wiki", 81) && !permits("b.a.test", 80));
        assert!(!permits("b.test", 443) && !permits("db.corp", 443));
    }

    #[test]
    fn the_suggested_line_keeps_what_is_allowed_already() {
        let both = policy(Network::PublicAnd(vec!["a.test".into()]));
        assert_eq!(both.line_allowing("b:1"), r#"network = ["public", "a.test", "b:1"]"#);
        assert_eq!(policy(Network::None).line_allowing("b"), r#"network = ["b"]"#);
    }
}
