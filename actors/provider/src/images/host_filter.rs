//! Limits the hosts that a pull may reach. A program or a remote client may have chosen the
//! registry, and the registry chooses its redirects and its token server.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use purser_net::{Policy, Target};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{ClientBuilder, Url, redirect};

#[derive(Clone)]
pub(super) struct HostFilter {
    policy: Policy,
    is_for_run: bool,
    /// The ports requested for each name. The resolver gets no port, so it must check them all.
    ports: Arc<Mutex<HashMap<String, HashSet<u16>>>>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Blocked {
    #[error("{host} is outside the network of the agent that wants it; to allow it, set {line}")]
    Run { host: String, line: String },
    #[error("{host} is not public; to allow it, set allow_private_network = true on the provider")]
    Public { host: String },
}

impl HostFilter {
    pub(super) fn of_run(policy: Policy) -> Self {
        Self { policy, is_for_run: true, ports: Arc::default() }
    }

    pub(super) fn public() -> Self {
        Self { policy: Policy::public(), is_for_run: false, ports: Arc::default() }
    }

    /// Applies the filter to a client's redirects and lookups. The URL of each request must also
    /// pass [`Self::check`].
    pub(super) fn around(&self, client: ClientBuilder) -> ClientBuilder {
        let filter = self.clone();
        let redirects =
            redirect::Policy::custom(move |attempt| match filter.check(attempt.url()) {
                Ok(()) => redirect::Policy::default().redirect(attempt),
                Err(blocked) => attempt.error(blocked),
            });
        // An HTTP proxy would resolve names itself, and so bypass the check.
        client.no_proxy().redirect(redirects).dns_resolver(self.clone())
    }

    pub(super) fn check(&self, url: &Url) -> Result<(), Blocked> {
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or_default();
        let is_allowed = match host.trim_matches(['[', ']']).parse() {
            Ok(ip) => self.policy.permits(Target { name: None, ip, port: Some(port) }),
            Err(_) => {
                self.ports().entry(host.to_owned()).or_default().insert(port);
                self.policy.may_resolve(host)
            }
        };
        if is_allowed { Ok(()) } else { Err(self.blocked(host, port)) }
    }

    fn allowed_addresses(&self, name: &str, mut addresses: Vec<IpAddr>) -> Result<Addrs, Blocked> {
        for &port in self.ports().get(name).ok_or_else(|| self.blocked(name, 443))? {
            let target = |ip| Target { name: Some(name), ip, port: Some(port) };
            addresses.retain(|&ip| self.policy.permits(target(ip)));
            if addresses.is_empty() {
                return Err(self.blocked(name, port));
            }
        }
        Ok(Box::new(addresses.into_iter().map(|ip| SocketAddr::new(ip, 0))))
    }

    fn ports(&self) -> MutexGuard<'_, HashMap<String, HashSet<u16>>> {
        self.ports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn blocked(&self, host: &str, port: u16) -> Blocked {
        let host = format!("{host}:{port}");
        match self.is_for_run {
            true => Blocked::Run { line: self.policy.line_allowing(&host), host },
            false => Blocked::Public { host },
        }
    }
}

impl Resolve for HostFilter {
    fn resolve(&self, name: Name) -> Resolving {
        let filter = self.clone();
        Box::pin(async move {
            let addresses = purser_net::resolve(name.as_str()).await?;
            Ok(filter.allowed_addresses(name.as_str(), addresses)?)
        })
    }
}
