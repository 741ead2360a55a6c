//! Remote providers, and where a container is placed.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use hyper::Uri;
use purser_wire::payload::broker::is_loopback;
use purser_wire::payload::provider::DEFAULT_PORT;

use super::{ProviderName, VaultKey};

/// Where a container runs. This holds a remote provider's whole config, so that changing that
/// config restarts every container on the provider.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    #[default]
    Embedded,
    /// On a provider that the daemon dials.
    Remote(Arc<RemoteProvider>),
}

impl Placement {
    /// The embedded provider's name in listings and commands. No remote provider may have it.
    pub const EMBEDDED: &str = "embedded";

    pub fn name(&self) -> &str {
        match self {
            Self::Embedded => Self::EMBEDDED,
            Self::Remote(remote) => &remote.name,
        }
    }
}

/// A `[providers.NAME]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteProvider {
    pub name: ProviderName,
    pub url: ProviderUrl,
    /// The vault key of the token that the daemon presents.
    pub token_key: VaultKey,
    /// The certificates to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
}

/// `wss://HOST[:PORT][/PATH]`, or `ws://` to this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderUrl {
    uri: Uri,
    port: u16,
}

/// Why a string is not a [`ProviderUrl`]. No message quotes it, since it may hold a token.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidUrl {
    /// The URL has another scheme, no host, or a bad port.
    #[error("this is not a provider's URL; write \"wss://HOST:{DEFAULT_PORT}\"")]
    Malformed,
    #[error(
        "a provider's URL takes no user or query; keep the token in the vault, under `token_key`"
    )]
    Credential,
    #[error("ws:// would send the token and every secret in plain text; use wss:// off loopback")]
    PlainText,
}

impl ProviderUrl {
    /// Whether it is `wss://`.
    pub fn is_tls(&self) -> bool {
        self.uri.scheme_str() == Some("wss")
    }

    /// A name, or an address without brackets.
    pub(crate) fn host(&self) -> &str {
        self.uri.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub(crate) fn port(&self) -> u16 {
        self.port
    }
}

impl FromStr for ProviderUrl {
    type Err = InvalidUrl;

    fn from_str(text: &str) -> Result<Self, InvalidUrl> {
        let uri: Uri = text.trim().parse().map_err(|_| InvalidUrl::Malformed)?;
        let (Some("ws" | "wss"), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
            return Err(InvalidUrl::Malformed);
        };
        if authority.as_str().contains('@') || uri.query().is_some() {
            return Err(InvalidUrl::Credential);
        }
        let port = match authority.port_u16() {
            _ if authority.host().is_empty() => return Err(InvalidUrl::Malformed),
            Some(port @ 1..) => port,
            None if authority.as_str() == authority.host() => DEFAULT_PORT,
            _ => return Err(InvalidUrl::Malformed),
        };
        let url = Self { uri, port };
        if url.is_tls() || is_loopback(url.host()) { Ok(url) } else { Err(InvalidUrl::PlainText) }
    }
}

impl fmt::Display for ProviderUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.uri.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<(String, u16), InvalidUrl> {
        text.parse().map(|url: ProviderUrl| (url.host().to_owned(), url.port()))
    }

    #[test]
    fn plain_text_goes_only_to_loopback() {
        assert_eq!(parse("ws://[::1]:9"), Ok(("::1".into(), 9)));
        assert_eq!(parse("ws://localhost"), Ok(("localhost".into(), DEFAULT_PORT)));
        for url in ["ws://192.0.2.1", "ws://localhost.example", "ws://0.0.0.0:1"] {
            assert_eq!(parse(url), Err(InvalidUrl::PlainText), "{url}");
        }
    }

    #[test]
    fn a_bad_port_is_refused_rather_than_replaced_by_the_default() {
        for url in ["wss://box:99999", "wss://box:0", "wss://box:x", "https://box", "box:14979"] {
            assert_eq!(parse(url), Err(InvalidUrl::Malformed), "{url}");
        }
        assert_eq!(parse("wss://me:token@box"), Err(InvalidUrl::Credential));
    }
}
