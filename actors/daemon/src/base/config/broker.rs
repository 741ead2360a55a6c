//! Secrets whose values stay in the daemon, and the hosts that the broker may send them to.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use purser_wire::payload::broker::is_loopback;
use purser_wire::payload::egress::{Host, InvalidHost, PUBLIC_ONLY, Pattern};
use purser_wire::payload::sandbox::Network;
use url::Url;

use super::{ContainerConfig, OAuth, SignedIn};

/// A secret of which the program gets only a placeholder.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Brokered {
    /// The container's connections to these go through the broker.
    pub hosts: Vec<BrokeredHost>,
    /// The placeholder is replaced in a URL's query too, and not only in headers.
    pub in_query: bool,
    pub in_path: bool,
    /// The placeholder is replaced in any header, even one such as `User-Agent`. Set only when the
    /// config, and not a program, chooses the header.
    pub in_any_header: bool,
    pub kind: BrokeredKind,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum BrokeredKind {
    /// The vault's value is sent as it is.
    #[default]
    Key,
    /// The value signs requests to AWS, and is never sent, because anyone can get a host or a bucket
    /// under AWS's domains.
    SigningKey,
    /// The vault's value is a login file, which the daemon refreshes.
    OAuth(Box<OAuth>),
    /// The login that `purser login` made for a `url` tool.
    SignedIn(Box<SignedIn>),
    /// The program has the real value. The broker only records where it appears in requests.
    Watched,
}

impl Brokered {
    pub fn is_watched(&self) -> bool {
        self.kind == BrokeredKind::Watched
    }
}

/// One item of a secret's `hosts`. It is displayed as an entry of `network`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokeredHost {
    /// It always has a port.
    host: Host,
    /// The config says `http://`.
    is_plain: bool,
}

impl BrokeredHost {
    /// The origin of an `https://` or `http://` URL.
    pub fn of_url(url: &str) -> Option<Self> {
        let url = Url::parse(url).ok()?;
        let (name, port) = (url.host_str()?.trim_end_matches('.'), url.port_or_known_default()?);
        format!("{}://{name}:{port}", url.scheme()).parse().ok()
    }

    /// `host` is a name in lower case, or an address without brackets.
    pub fn covers(&self, host: &str, port: u16) -> bool {
        self.host.covers(host, port)
    }

    /// Whether it covers the one host that `other` names.
    pub fn includes(&self, other: &Self) -> bool {
        let port = other.host.port.unwrap_or_default();
        match &other.host.pattern {
            Pattern::Name(name) => self.covers(name, port),
            Pattern::Address(ip) => self.covers(&ip.to_string(), port),
            Pattern::Localhost => self.covers("localhost", port),
            Pattern::Suffix(_) => self.host == other.host,
        }
    }

    /// A copy of this item that covers only `host`. This item must cover `host`.
    pub(crate) fn narrowed(&self, host: &str) -> Self {
        let mut narrowed = self.clone();
        if let pattern @ Pattern::Suffix(_) = &mut narrowed.host.pattern {
            *pattern = Pattern::Name(host.to_owned());
        }
        narrowed
    }

    /// Its shortest form in `hosts`.
    pub fn written(&self) -> String {
        let (scheme, usual) = if self.is_plain { ("http://", ":80") } else { ("", ":443") };
        let (whole, is_name) = (self.to_string(), matches!(self.host.pattern, Pattern::Name(_)));
        format!("{scheme}{}", whole.strip_suffix(usual).filter(|_| is_name).unwrap_or(&whole))
    }

    /// Its entry in `network`. If `network` already lists it as public-only, that form is kept.
    pub fn entry_in(&self, network: &Network) -> String {
        let public = format!("{PUBLIC_ONLY}{self}");
        if network.hosts().contains(&public) { public } else { self.to_string() }
    }

    /// Whether a value may be sent to `host`, which this covers, without TLS.
    pub(crate) fn allows_plain(&self, host: &str) -> bool {
        self.is_plain || is_loopback(host) || host == "host.docker.internal"
    }
}

impl FromStr for BrokeredHost {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        let plain = text.strip_prefix("http://");
        let mut host: Host = plain.or(text.strip_prefix("https://")).unwrap_or(text).parse()?;
        host.port.get_or_insert(if plain.is_some() { 80 } else { 443 });
        let is_plain = plain.is_some();
        (!host.is_public_only).then_some(Self { host, is_plain }).ok_or(InvalidHost::Form)
    }
}

impl fmt::Display for BrokeredHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = self.host.port.unwrap_or_default();
        match &self.host.pattern {
            Pattern::Name(name) => write!(f, "{name}:{port}"),
            Pattern::Suffix(suffix) => write!(f, "*{suffix}:{port}"),
            Pattern::Address(ip) => SocketAddr::new(*ip, port).fmt(f),
            Pattern::Localhost => write!(f, "localhost:{port}"),
        }
    }
}

impl ContainerConfig {
    /// Makes the secret `name` brokered, and adds its hosts to `network`, unless that is `"none"`.
    pub fn broker(&mut self, name: &str, secret: Brokered) {
        if self.network == Network::Public {
            self.network = Network::PublicAnd(Vec::new());
        }
        let hosts: Vec<_> = secret.hosts.iter().map(|host| host.entry_in(&self.network)).collect();
        if let Network::Hosts(listed) | Network::PublicAnd(listed) = &mut self.network {
            for host in hosts {
                if !listed.contains(&host) {
                    listed.push(host);
                }
            }
        }
        self.brokered.insert(name.to_owned(), secret);
    }

    /// The secrets whose real values the program gets.
    pub fn readable_secrets(&self) -> impl Iterator<Item = &str> {
        let names = self.entry.secrets.keys().map(String::as_str);
        names.filter(|name| self.brokered.get(*name).is_none_or(Brokered::is_watched))
    }
}
