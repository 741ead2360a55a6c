//! The connections that a provider hands over to the daemon's broker, and does not make itself.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::egress::{Host, Pattern};

/// The response header in which the broker says why it answered a request itself.
pub const ERROR_HEADER: &str = "purser-error";

/// The names under which a program reaches a port that is forwarded to the host's loopback.
pub const LOOPBACK_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// The request of the provider's half of a [`Broker`](crate::tags::Channel::Broker) connection.
#[derive(Debug, Serialize, Deserialize)]
pub struct Handover {
    /// The connection's id. The client sends it, as four bytes, to open its own half.
    pub id: u32,
    /// The name that the program looked up, in lower case, or else the address that it dialed.
    pub host: String,
    pub port: u16,
}

pub fn is_loopback(host: &str) -> bool {
    LOOPBACK_NAMES.contains(&host) || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl Host {
    /// Whether this entry lists `host`, a name in lower case or an address, with this port.
    pub fn covers(&self, host: &str, port: u16) -> bool {
        let is_listed = match &self.pattern {
            Pattern::Name(name) => host == name,
            Pattern::Suffix(suffix) => host.ends_with(suffix) && super::egress::is_name(host),
            Pattern::Address(ip) => host.parse() == Ok(*ip),
            Pattern::Localhost => false,
        };
        let is_forwarded = self.loopback_port().is_some() && LOOPBACK_NAMES.contains(&host);
        (is_listed || is_forwarded) && self.port.is_none_or(|listed| listed == port)
    }
}
