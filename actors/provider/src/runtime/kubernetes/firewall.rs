//! Leaves a pod's network namespace no way in or out but the link.
//!
//! A NetworkPolicy says the same, but many clusters ignore those, most let a pod reach its node
//! anyway, and one may come into force after the pod has started.

use std::io;
use std::net::Ipv6Addr;

use libc::*;
use purser_wire::payload::pod::LINK_PORT;
use purser_wire::payload::sandbox::Network;

use crate::netlink::Netlink;
use crate::runtime::nftables::{
    Chain, DESTINATION_PORT, LOOPBACK, accept, commit, meta, payload, protocol, redirect, tcp_port,
};
use crate::runtime::route::everything_from;

/// Its place in a TCP header.
const SOURCE_PORT: i32 = 0;

/// ICMPv6's neighbour solicitation and advertisement, without which IPv6 carries no link.
const NEIGHBOUR_DISCOVERY: [u8; 2] = [135, 136];

/// In the words of `nft`, in two chains that drop the rest, and after the redirect:
///
/// ```text
/// input:        iif lo; tcp dport LINK_PORT; icmp; icmpv6
/// postrouting:  oif lo; tcp sport LINK_PORT; icmpv6 type { 135, 136 }
/// ```
///
/// The proxy holds that port for as long as there is a program.
pub(super) fn raise(network: &Network) -> io::Result<()> {
    let inward = [
        meta(NFT_META_IIF, &LOOPBACK),
        tcp_port(DESTINATION_PORT, LINK_PORT),
        protocol(IPPROTO_ICMP),
        protocol(IPPROTO_ICMPV6),
    ];
    let discovery = NEIGHBOUR_DISCOVERY.map(|kind| {
        let is_kind = payload(NFT_PAYLOAD_TRANSPORT_HEADER, 0, NFT_CMP_EQ, &[kind]);
        [protocol(IPPROTO_ICMPV6), is_kind].concat()
    });
    let outward = [[meta(NFT_META_OIF, &LOOPBACK), tcp_port(SOURCE_PORT, LINK_PORT)], discovery];
    let only = |name, hook, conditions: &[Vec<u8>]| Chain {
        name,
        kind: c"filter",
        hook,
        priority: NF_IP_PRI_FILTER,
        policy: NF_DROP,
        rules: conditions.iter().map(|it| [it.clone(), accept()].concat()).collect(),
    };
    // Most pods have no route for IPv6, which their provider may still reach. Some have it off.
    everything_from(&Netlink::open(None)?, Ipv6Addr::LOCALHOST.into()).ok();
    commit(&[
        only(c"in", NF_INET_LOCAL_IN, &inward),
        only(c"out", NF_INET_POST_ROUTING, outward.as_flattened()),
        // Even with no network, since a dropped connection would hang where a refused one fails.
        redirect(network),
    ])
}
