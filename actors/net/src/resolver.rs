//! The host's resolver.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::{io, thread};

use tokio::sync::oneshot;

/// The name by which images that were made for Docker call their host.
const DOCKERS_HOST: &str = "host.docker.internal";

pub const LOOPBACK: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// A name's addresses. Behind a company's proxy, the host may be unable to resolve public names.
pub async fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    if name == DOCKERS_HOST || name == "localhost" {
        return Ok(LOOPBACK.into());
    }
    // Use a new thread, because stalled lookups could fill the blocking pool that all containers
    // share.
    let (name, (reply, found)) = (name.to_owned(), oneshot::channel());
    thread::Builder::new().spawn(move || reply.send((name, 0).to_socket_addrs()).ok())?;
    let addresses = found.await.map_err(io::Error::other)??;
    Ok(addresses.map(|address| address.ip().to_canonical()).collect())
}
