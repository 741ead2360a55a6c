//! Outgoing connections, for the provider, the daemon and the command line.
//!
//! A [`Policy`] says which hosts may be reached. It finds a host's addresses, and a [`Destination`]
//! connects to them, directly or through the HTTP proxy that the environment names.

mod address;
mod authorities;
mod destination;
mod http_proxy;
pub mod netlink;
mod policy;
mod resolver;

use reqwest::{Certificate, Client, ClientBuilder};

pub use self::address::is_public;
pub use self::authorities::{Authorities, pem};
pub use self::destination::{ConnectError, Destination, connect};
pub use self::http_proxy::has_http_proxy;
pub use self::policy::{InvalidEntry, LocateError, Policy, Target, allows};
pub use self::resolver::{LOOPBACK, resolve};

/// A client that uses the host's HTTP proxy and trusts its authorities. It checks no [`Policy`].
pub fn http_client() -> ClientBuilder {
    // It fails only if rustls has a crypto provider already.
    #[expect(deprecated, reason = "it is the provider that the rest of Purser uses")]
    rustls::crypto::ring::default_provider().install_default().ok();
    let private = Authorities::of_host().private.iter();
    let private = private.filter_map(|der| Certificate::from_der(der).ok());
    let client = Client::builder().user_agent(concat!("purser/", env!("CARGO_PKG_VERSION")));
    http_proxy::for_reqwest().fold(client.tls_certs_merge(private), ClientBuilder::proxy)
}
