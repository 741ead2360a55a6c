//! Leads a container's outgoing TCP connections to its proxy.
//!
//! All of this is inside the container's own network namespace, whose only interface is `lo`. It
//! enforces nothing: without it, a container can reach nothing at all.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::*;
use purser_wire::payload::sandbox::Network;

use crate::netlink::{self, Netlink, attribute, message};
use crate::runtime::nftables::{LOOPBACK, commit, redirect};

/// Returns a warning for the operator if the container is left with loopback alone.
pub(super) fn lead_to_proxy(network: &Network) -> Option<String> {
    if *network == Network::None {
        return None;
    }
    let error = commit(&[redirect(network)]).and_then(|()| route()).err()?;
    Some(format!(
        "the container has no network: cannot redirect its connections: {error}; \
        run `sudo modprobe -a nft_chain_nat nft_redir`, or set network = \"none\""
    ))
}

/// Makes every address a local one, so that a connection gets as far as the redirect and a
/// datagram is refused at once.
fn route() -> io::Result<()> {
    let routes = Netlink::open(None)?;
    let everything_from = |source: IpAddr| {
        let (family, source) = netlink::address(source);
        let header =
            [family, 0, 0, 0, RT_TABLE_MAIN, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL, 0, 0, 0, 0];
        let attributes = [attribute(RTA_OIF, &LOOPBACK), attribute(RTA_PREFSRC, &source)];
        routes.ask(&message(RTM_NEWROUTE, NLM_F_CREATE, &header, &attributes))
    };
    everything_from(Ipv4Addr::LOCALHOST.into())?;
    // A host may have IPv6 turned off. Names still lead to IPv6 addresses.
    everything_from(Ipv6Addr::LOCALHOST.into()).ok();

    // With AI_ADDRCONFIG, glibc looks up no IPv4 name while 127.0.0.1 is the only address.
    let header = [[AF_INET as u8, 8, 0, RT_SCOPE_HOST], LOOPBACK].concat();
    let own = attribute(IFA_LOCAL, &[127, 0, 1, 1]);
    routes.ask(&message(RTM_NEWADDR, NLM_F_CREATE, &header, &[own])).map(drop)
}
