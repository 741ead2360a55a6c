//! The routes of a container's own network namespace.

use std::io;
use std::net::IpAddr;

use libc::*;
use purser_net::netlink::{self, Netlink, attribute, message};

use super::nftables::LOOPBACK;

/// A lower priority than any default route that a cluster has given a pod.
const METRIC: u32 = 1 << 30;

/// Makes every address of this family a local one, so that a connection gets as far as the
/// redirect and a datagram is refused at once.
pub(super) fn everything_from(routes: &Netlink, source: IpAddr) -> io::Result<()> {
    let (family, source) = netlink::address(source);
    let header =
        [family, 0, 0, 0, RT_TABLE_MAIN, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL, 0, 0, 0, 0];
    let attributes = [
        attribute(RTA_OIF, &LOOPBACK),
        attribute(RTA_PREFSRC, &source),
        attribute(RTA_PRIORITY, &METRIC.to_ne_bytes()),
    ];
    routes.ask(&message(RTM_NEWROUTE, NLM_F_CREATE, &header, &attributes)).map(drop)
}
