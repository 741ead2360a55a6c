//! Redirects a container's outgoing TCP connections to its proxy.
//!
//! All of this is inside the container's own network namespace, whose only interface is `lo`. It
//! enforces nothing: without it, a container can reach nothing at all.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};

use libc::*;
use purser_net::netlink::{Netlink, attribute, message};
use purser_wire::payload::sandbox::Network;

use crate::runtime::nftables::{LOOPBACK, commit, redirect};
use crate::runtime::route::everything_from;

/// Returns a warning for the operator if the container is left with loopback alone.
pub(super) fn redirect_to_proxy(network: &Network) -> Option<String> {
    if *network == Network::None {
        return None;
    }
    let error = commit(&[redirect(network)]).and_then(|()| route()).err()?;
    Some(format!(
        "the container has no network: cannot redirect its connections: {error}; \
        run `sudo modprobe -a nft_chain_nat nft_redir`, or set network = \"none\""
    ))
}

fn route() -> io::Result<()> {
    let routes = Netlink::open(None)?;
    everything_from(&routes, Ipv4Addr::LOCALHOST.into())?;
    // A host may have IPv6 turned off. Names with IPv6 addresses still work, because the provider
    // makes the connection.
    everything_from(&routes, Ipv6Addr::LOCALHOST.into()).ok();

    // With AI_ADDRCONFIG, glibc looks up no IPv4 name while 127.0.0.1 is the only address.
    let header = [[AF_INET as u8, 8, 0, RT_SCOPE_HOST], LOOPBACK].concat();
    let own = attribute(IFA_LOCAL, &[127, 0, 1, 1]);
    routes.ask(&message(RTM_NEWADDR, NLM_F_CREATE, &header, &[own])).map(drop)
}
