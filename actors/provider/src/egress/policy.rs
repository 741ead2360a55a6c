//! What one container may resolve and connect to.

use std::net::IpAddr;

use purser_wire::payload::egress::{Host, InvalidHost, Pattern};
use purser_wire::payload::sandbox::Network;

use super::address;
use crate::Identity;

/// The destination of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target<'a> {
    /// The name that the provider itself resolved to `ip`, in lower case.
    pub(crate) name: Option<&'a str>,
    pub(crate) ip: IpAddr,
    /// `None` asks whether any port would do.
    pub(crate) port: Option<u16>,
}

#[derive(Clone, Debug)]
pub(crate) struct Policy {
    network: Network,
    hosts: Vec<Host>,
    may_reach_private: bool,
    is_public: fn(IpAddr) -> bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the network's entry {0:?} is not a host; {1}")]
pub(crate) struct InvalidEntry(String, InvalidHost);

impl Policy {
    pub(crate) fn new(network: &Network, client: &Identity) -> Result<Self, InvalidEntry> {
        let parse = |host: &String| host.parse().map_err(|why| InvalidEntry(host.clone(), why));
        let hosts = network.hosts().iter().map(parse).collect::<Result<_, _>>()?;
        Ok(Self {
            network: network.clone(),
            hosts,
            may_reach_private: client.may_reach_private(),
            is_public: address::is_public,
        })
    }

    pub(crate) fn public() -> Self {
        Self {
            network: Network::Public,
            hosts: Vec::new(),
            may_reach_private: false,
            is_public: address::is_public,
        }
    }

    fn has_public(&self) -> bool {
        matches!(self.network, Network::Public | Network::PublicAnd(_))
    }

    /// A lookup alone can carry data to whoever serves the name.
    pub(crate) fn may_resolve(&self, name: &str) -> bool {
        self.has_public() || self.hosts.iter().any(|host| covers(&host.pattern, name))
    }

    /// A wildcard never allows a private address, because under many domains anyone can create a
    /// name for any address.
    pub(crate) fn permits(&self, Target { name, ip, port }: Target) -> bool {
        let ip = ip.to_canonical();
        let has_port = |host: &&Host| host.port.zip(port).is_none_or(|(ours, it)| ours == it);
        let hosts = || self.hosts.iter().filter(has_port).map(|host| &host.pattern);
        let is_named = hosts().any(|pattern| match pattern {
            Pattern::Address(listed) => *listed == ip,
            Pattern::Localhost => ip.is_loopback(),
            Pattern::Name(listed) => name == Some(listed),
            Pattern::Suffix(_) => false,
        });
        let is_covered = name.is_some_and(|name| hosts().any(|pattern| covers(pattern, name)));
        // Block lists answer with the unspecified address, which would lead to this host.
        (is_named && self.may_reach_private && !ip.is_unspecified())
            || ((is_named || is_covered || self.has_public()) && (self.is_public)(ip))
    }

    /// The config line that allows `host` as well.
    pub(crate) fn line_allowing(&self, host: &str) -> String {
        let listed = self.network.hosts().iter().map(String::as_str);
        let entries = self.has_public().then_some("public").into_iter().chain(listed).chain([host]);
        let also = " and, unless it is public, allow_private_network = true on the provider";
        let also = if self.may_reach_private { "" } else { also };
        format!("network = {:?}{also}", entries.collect::<Vec<_>>())
    }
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
        Policy {
            is_public: address::is_global,
            ..Policy::new(&network, &Identity::embedded()).unwrap()
        }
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
    fn a_remote_clients_list_leads_only_to_public_addresses_unless_the_provider_allows_more() {
        let network = Network::Hosts(vec!["db.test".into(), "localhost:81".into()]);
        for is_allowed in [false, true] {
            let client = Identity::remote("a");
            let client = if is_allowed { client.with_private_network(true) } else { client };
            let list = Policy::new(&network, &client).unwrap();
            let list = Policy { is_public: address::is_global, ..list };
            assert!(permits(&list, "db.test", PUBLIC, 80));
            assert_eq!(permits(&list, "db.test", PRIVATE, 80), is_allowed);
            assert_eq!(permits(&list, "", "127.0.0.1", 81), is_allowed);
        }
    }

    #[test]
    fn the_suggested_line_keeps_what_is_allowed_already() {
        let both = policy(Network::PublicAnd(vec!["a.test".into()]));
        assert_eq!(both.line_allowing("b:1"), r#"network = ["public", "a.test", "b:1"]"#);
        assert_eq!(policy(Network::None).line_allowing("b"), r#"network = ["b"]"#);
    }
}
