//! Holds a pull to a network. A program or a remote client may have chosen the registry, and the
//! registry chooses its redirects and its token server.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{ClientBuilder, Url, redirect};

use crate::egress::{self, Policy, Target};

#[derive(Clone)]
pub(super) struct Fence {
    policy: Policy,
    is_a_runs: bool,
    /// A resolver is not told the port, so an address must be allowed on all that its name had.
    ports: Arc<Mutex<HashMap<String, HashSet<u16>>>>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Outside {
    #[error("{host} is outside the network of the agent that wants it; to allow it, set {line}")]
    Run { host: String, line: String },
    #[error("{host} is not public; to allow it, set allow_private_network = true on the provider")]
    Public { host: String },
}

impl Fence {
    pub(super) fn of_run(policy: Policy) -> Self {
        Self { policy, is_a_runs: true, ports: Arc::default() }
    }

    pub(super) fn public() -> Self {
        Self { policy: Policy::public(), is_a_runs: false, ports: Arc::default() }
    }

    /// The URL of each request must also pass [`Self::check`].
    pub(super) fn around(&self, client: ClientBuilder) -> ClientBuilder {
        let fence = self.clone();
        let redirects = redirect::Policy::custom(move |attempt| match fence.check(attempt.url()) {
            Ok(()) => redirect::Policy::default().redirect(attempt),
            Err(outside) => attempt.error(outside),
        });
        // An HTTP proxy would resolve names unseen.
        client.no_proxy().redirect(redirects).dns_resolver(self.clone())
    }

    pub(super) fn check(&self, url: &Url) -> Result<(), Outside> {
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or_default();
        let is_allowed = match host.trim_matches(['[', ']']).parse() {
            Ok(ip) => self.policy.permits(Target { name: None, ip, port: Some(port) }),
            Err(_) => {
                self.ports().entry(host.to_owned()).or_default().insert(port);
                self.policy.may_resolve(host)
            }
        };
        if is_allowed { Ok(()) } else { Err(self.outside(host, port)) }
    }

    fn judge(&self, name: &str, mut addresses: Vec<IpAddr>) -> Result<Addrs, Outside> {
        for &port in self.ports().get(name).ok_or_else(|| self.outside(name, 443))? {
            let target = |ip| Target { name: Some(name), ip, port: Some(port) };
            addresses.retain(|&ip| self.policy.permits(target(ip)));
            if addresses.is_empty() {
                return Err(self.outside(name, port));
            }
        }
        Ok(Box::new(addresses.into_iter().map(|ip| SocketAddr::new(ip, 0))))
    }

    fn ports(&self) -> MutexGuard<'_, HashMap<String, HashSet<u16>>> {
        self.ports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn outside(&self, host: &str, port: u16) -> Outside {
        let host = format!("{host}:{port}");
        match self.is_a_runs {
            true => Outside::Run { line: self.policy.line_allowing(&host), host },
            false => Outside::Public { host },
        }
    }
}

impl Resolve for Fence {
    fn resolve(&self, name: Name) -> Resolving {
        let fence = self.clone();
        Box::pin(async move {
            let addresses = egress::resolve(name.as_str()).await?;
            Ok(fence.judge(name.as_str(), addresses)?)
        })
    }
}
