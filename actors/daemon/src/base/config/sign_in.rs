//! How `purser login` signs in to the server of a tool that has a `url`.

use std::collections::BTreeMap;

use purser_wire::payload::sandbox::Network;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use super::VaultKey;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SignIn {
    /// The tool's `url`.
    pub server: Url,
    /// The tool's `headers`.
    pub headers: BTreeMap<String, String>,
    /// The tool's `ca_file`.
    pub authorities: Vec<CertificateDer<'static>>,
    pub oauth: OAuthConfig,
}

/// The login that one container uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SignedIn {
    pub config: SignIn,
    pub key: VaultKey,
    /// The command that signs in again.
    pub command: String,
}

/// A tool's `oauth` table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OAuthConfig {
    pub grant: GrantType,
    /// Used in place of the issuer that the server names. Issuers are compared as they are written.
    pub issuer: Option<String>,
    pub client_id: Option<String>,
    pub client_secret_key: Option<VaultKey>,
    pub client_metadata_url: Option<String>,
    /// Where the issuer sends the browser. `None` is any free port.
    pub callback: Option<Url>,
    /// Used in place of the scopes that the server asks for.
    pub scopes: Option<Vec<String>>,
    /// Used in place of the resource indicator that the server publishes.
    pub resource: Option<Url>,
    /// Added to the link that the browser opens.
    pub parameters: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GrantType {
    /// A user agrees in a browser.
    #[default]
    AuthorizationCode,
    /// The client signs in as itself.
    ClientCredentials,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the sign-in leads to {0}, which is not HTTPS; if that is your issuer, name it in the tool's `oauth.issuer`"
)]
pub struct InsecureUrl(String);

impl SignIn {
    /// The environment variable that passes [`Self::PLACEHOLDER`] to a bridge that has a login.
    pub const VARIABLE: &str = "PURSER_LOGIN";
    /// What a bridge sends as its token. The broker replaces it only for that bridge's container.
    pub const PLACEHOLDER: &str = "purser-login-placeholder";

    /// A sign-in to `server` with default settings.
    pub fn new(server: Url) -> Self {
        Self {
            server,
            headers: BTreeMap::new(),
            authorities: Vec::new(),
            oauth: OAuthConfig::default(),
        }
    }

    /// The vault key of `agent`'s own login, or with `None`, of the login that agents share.
    pub fn key(tool: &str, agent: Option<&str>) -> Option<VaultKey> {
        let owner = agent.map(|agent| format!(":{agent}")).unwrap_or_default();
        format!("oauth:{tool}{owner}").parse().ok()
    }

    /// The keys in which a login is sought: the agent's own, and then the shared one.
    pub fn keys(tool: &str, agent: Option<&str>) -> impl Iterator<Item = VaultKey> + use<> {
        let own = agent.and_then(|agent| Self::key(tool, Some(agent)));
        own.into_iter().chain(Self::key(tool, None))
    }

    /// The server's URL without its query. A login is used only for the server that it names.
    pub fn server_name(&self) -> String {
        self.server.origin().ascii_serialization() + self.server.path()
    }

    /// What a request to `url` may reach. The server or its issuer chose `url`, so it must be HTTPS
    /// and public unless the config names its origin. A server on loopback may also use other ports.
    pub fn network_for(&self, url: &Url) -> Result<Network, InsecureUrl> {
        let issuer = self.oauth.issuer.as_deref().and_then(|issuer| Url::parse(issuer).ok());
        let is_named = issuer.iter().chain([&self.server]).any(|named| {
            named.origin() == url.origin() || (is_loopback(named) && is_loopback(url))
        });
        match (url.scheme(), url.host_str().zip(url.port_or_known_default())) {
            ("https" | "http", Some((host, port))) if is_named => {
                Ok(Network::Hosts(vec![format!("{}:{port}", host.trim_end_matches('.'))]))
            }
            ("https", Some(_)) => Ok(Network::Public),
            (scheme, _) => Err(InsecureUrl(format!("{scheme}://{}", url.host_str().unwrap_or("")))),
        }
    }
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network(server: &str, issuer: Option<&str>, url: &str) -> Option<Network> {
        let oauth = OAuthConfig { issuer: issuer.map(String::from), ..OAuthConfig::default() };
        let sign_in = SignIn { oauth, ..SignIn::new(server.parse().unwrap()) };
        sign_in.network_for(&url.parse().unwrap()).ok()
    }

    #[test]
    fn a_server_can_lead_only_to_public_https_or_to_an_origin_in_the_config() {
        let only = |host: &str| Some(Network::Hosts(vec![host.into()]));
        let server = "https://a.test/mcp";
        for (url, expected) in [
            ("https://a.test/token", only("a.test:443")),
            ("https://sso.test:8443/token", only("sso.test:8443")),
            ("https://a.test:2376/", Some(Network::Public)),
            ("https://localhost/", Some(Network::Public)),
            ("http://a.test/token", None),
            ("http://localhost:8080/", None),
            ("file:///etc/passwd", None),
            ("javascript:alert(1)", None),
        ] {
            assert_eq!(network(server, Some("https://sso.test:8443"), url), expected, "{url}");
        }
        assert_eq!(network("http://localhost:1", None, "http://[::1]:2"), only("[::1]:2"));
        assert_eq!(network("http://localhost:1", None, "ftp://localhost:2"), None);
    }
}
