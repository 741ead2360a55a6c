//! Blocks all traffic into and out of a pod, except the link between provider and proxy.
//!
//! The NetworkPolicy in `deploy/` is not enough. Many clusters do not enforce policies, most still
//! let a pod reach its node, and a policy may take effect only after the pod has started.

use std::io;
use std::net::Ipv6Addr;

use libc::*;
use purser_net::netlink::Netlink;
use purser_wire::payload::pod::LINK_PORT;
use purser_wire::payload::sandbox::Network;

use crate::runtime::nftables::{
    Chain, DESTINATION_PORT, LOOPBACK, accept, commit, meta, payload, protocol, redirect, tcp_port,
};
use crate::runtime::route::everything_from;

/// The offset of the source port in a TCP header.
const SOURCE_PORT: i32 = 0;

/// ICMPv6's neighbour solicitation and advertisement, which a link over IPv6 needs.
const NEIGHBOUR_DISCOVERY: [u8; 2] = [135, 136];

/// Installs the redirect to the proxy, and two chains that accept only these packets (in the syntax
/// of `nft`):
///
/// ```text
/// input:        iif lo; tcp dport LINK_PORT; icmp; icmpv6
/// postrouting:  oif lo; tcp sport LINK_PORT; icmpv6 type { 135, 136 }
/// ```
///
/// The program cannot use `LINK_PORT`, because the proxy listens on it until the container ends.
pub(super) fn install(network: &Network) -> io::Result<()> {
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
    // Most pods have no IPv6 route. Add one, so that IPv6 connections reach the redirect and the
    // provider can dial them. This fails where IPv6 is turned off, which is harmless.
    everything_from(&Netlink::open(None)?, Ipv6Addr::LOCALHOST.into()).ok();
    commit(&[
        only(c"in", NF_INET_LOCAL_IN, &inward),
        only(c"out", NF_INET_POST_ROUTING, outward.as_flattened()),
        // Also for `network = "none"`: the proxy refuses a connection at once, while one whose
        // packets are dropped would hang.
        redirect(network),
    ])
}
