//! Opening an authorized link to a remote provider.

use std::io;

use purser_wire::Link;
use rustls::pki_types::ServerName;
use secrecy::SecretString;
use tokio::net::{TcpStream, lookup_host};

use super::tls;
use crate::base::config::RemoteProvider;

pub(super) const REMEDY: &str = "check its `url`, and that `purser provider` runs there";

pub(super) async fn dial(remote: &RemoteProvider, token: &SecretString) -> io::Result<Link> {
    let RemoteProvider { url, ca_file, .. } = remote;
    let socket =
        connect(remote).await.map_err(|error| io::Error::other(format!("{error}; {REMEDY}")))?;
    socket.set_nodelay(true)?;
    if url.is_tls() {
        let ca_file = ca_file.clone();
        let tls = tokio::task::spawn_blocking(move || tls::connector(ca_file.as_deref())).await??;
        let name = ServerName::try_from(url.host().to_owned()).map_err(io::Error::other)?;
        let socket = tls.connect(name, socket).await.map_err(with_remedy)?;
        Link::dial_remote(&url.to_string(), socket, token).await
    } else {
        Link::dial_remote(&url.to_string(), socket, token).await
    }
}

async fn connect(RemoteProvider { url, .. }: &RemoteProvider) -> io::Result<TcpStream> {
    // The resolver could map `localhost` to any address, so without TLS keep only loopback ones.
    let addresses: Vec<_> = lookup_host((url.host(), url.port()))
        .await?
        .filter(|address| url.is_tls() || address.ip().is_loopback())
        .collect();
    TcpStream::connect(&*addresses).await
}

fn with_remedy(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(why)) => io::Error::other(format!(
            "its certificate is not trusted ({why}); set `ca_file` to a copy of that certificate, or of its issuer's"
        )),
        _ => error,
    }
}
