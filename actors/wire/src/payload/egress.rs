//! The egress scope, on which a proxy asks its provider to look up names and open connections. Also
//! the entries of a [`Network`](super::sandbox::Network)'s list of hosts.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::secret::MASK;

/// The address in a container's `/etc/resolv.conf`. The proxy answers DNS queries there.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

/// The loopback port to which a runtime redirects a container's outgoing TCP connections. It is
/// above the kernel's default range of ephemeral ports.
pub const REDIRECT_PORT: u16 = 61001;

/// The loopback port on which a program connects to its database.
pub const DATABASE_PORT: u16 = 81;

/// The most database connections that one container may have open. Further ones wait to be
/// accepted. The daemon has a lower limit, which it reports with an error.
pub const MAX_DATABASE_CONNECTIONS: usize = 128;

/// A prefix for a name in a list of hosts. It allows only that name's public addresses.
pub const PUBLIC_ONLY: &str = "public:";

/// The most observations of connections that are recorded for one entry. A run reports no more
/// hosts than this.
pub const MAX_OBSERVATIONS: usize = 512;

/// The request of [`LOOKUP`](crate::tags::egress::LOOKUP).
#[derive(Serialize, Deserialize)]
pub struct Lookup {
    /// The host name, with no final dot.
    pub name: String,
    /// The part of `name` that holds secrets' values, from the first such byte to the last.
    pub secret: Option<Range<usize>>,
}

impl Lookup {
    /// The name with its secret part masked, for logs. The rest shows where the secret was being
    /// sent.
    pub fn label(&self) -> String {
        let Some(Range { start, end }) = self.secret else { return self.name.clone() };
        let (before, after) = (self.name.get(..start), self.name.get(end..));
        [before.unwrap_or_default(), MASK, after.unwrap_or_default()].concat()
    }
}

/// The request of [`RECORDS`](crate::tags::egress::RECORDS).
#[derive(Serialize, Deserialize)]
pub struct RecordLookup {
    pub lookup: Lookup,
    pub kind: RecordKind,
}

/// The DNS records, besides addresses, that a container can look up. `mongodb+srv://` needs both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum RecordKind {
    Srv,
    Txt,
}

/// The request of [`DIAL`](crate::tags::egress::DIAL).
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Dial {
    pub id: u32,
    /// What the program connected to.
    pub address: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub pattern: Pattern,
    /// `None` means every port.
    pub port: Option<u16>,
    /// The host has the prefix [`PUBLIC_ONLY`].
    pub is_public_only: bool,
}

/// What comes before a [`Host`]'s port. Names are in lower case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pattern {
    Name(String),
    /// Every name that ends in this suffix. The suffix starts with a dot.
    Suffix(String),
    /// This address, never in its IPv4-mapped form.
    Address(IpAddr),
    /// `localhost`: the provider's loopback, in either family.
    Localhost,
}

/// Why a string is not a [`Host`]. Each message says what to write instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidHost {
    #[error("write NAME, *.NAME or an IP address, with an optional :PORT and no scheme or path")]
    Form,
    /// A loopback entry needs a port, because the container keeps its other loopback ports.
    #[error("name the port of the host's loopback, as in \"localhost:5432\"")]
    LoopbackWithoutPort,
}

impl Host {
    /// The port, if this entry forwards a port of the container's loopback to the provider's.
    pub fn loopback_port(&self) -> Option<u16> {
        self.port.filter(|_| self.pattern.is_loopback())
    }
}

impl Pattern {
    fn is_loopback(&self) -> bool {
        *self == Self::Localhost || matches!(self, Self::Address(ip) if ip.is_loopback())
    }

    fn of_name(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        match text.strip_prefix("*.") {
            Some(parent) => is_name(parent).then(|| Self::Suffix(format!(".{parent}"))),
            None if text == "localhost" => Some(Self::Localhost),
            None => is_name(&text).then_some(Self::Name(text)),
        }
    }
}

impl FromStr for Host {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        if let Some(Ok(host @ Self { pattern: Pattern::Name(_), .. })) =
            text.strip_prefix(PUBLIC_ONLY).filter(|it| !it.starts_with(PUBLIC_ONLY)).map(str::parse)
        {
            return Ok(Self { is_public_only: true, ..host });
        }
        let address = |ip: IpAddr| Some(Pattern::Address(ip.to_canonical()));
        let (pattern, port) = if let Ok(ip) = text.parse() {
            (address(ip), None)
        } else if let Ok(socket) = text.parse::<SocketAddr>() {
            (address(socket.ip()), Some(socket.port()))
        } else if let Some((name, port)) = text.split_once(':') {
            (Pattern::of_name(name), Some(port.parse().map_err(|_| InvalidHost::Form)?))
        } else {
            (Pattern::of_name(text), None)
        };
        match (pattern.ok_or(InvalidHost::Form)?, port) {
            (_, Some(0)) => Err(InvalidHost::Form),
            (pattern, None) if pattern.is_loopback() => Err(InvalidHost::LoopbackWithoutPort),
            (pattern, port) => Ok(Self { pattern, port, is_public_only: false }),
        }
    }
}

/// Whether this is a host's name, with no final dot.
pub fn is_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    // Digits and dots alone are a mistyped address.
    name.len() <= 253
        && name.split('.').all(is_label)
        && name.contains(|c: char| c.is_ascii_alphabetic())
}
