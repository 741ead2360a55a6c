//! Which addresses are public.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::netlink::{self, Netlink, attribute, message};

/// IANA's special-purpose blocks that lead to no public host, and Azure's agent for each machine.
const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

/// The special-purpose blocks within `2000::/3`, by their first two groups. Teredo and 6to4 are
/// among them.
const SPECIAL_V6: [([u16; 2], u32); 4] =
    [([0x2001, 0], 23), ([0x2001, 0xdb8], 32), ([0x2002, 0], 16), ([0x3fff, 0], 20)];

/// Whether the address is routable on the internet, and is not this host's.
pub fn is_public(ip: IpAddr) -> bool {
    is_global(ip) && is_own(unwrapped(ip)).is_ok_and(|is_own| !is_own)
}

pub(crate) fn is_global(ip: IpAddr) -> bool {
    match unwrapped(ip) {
        IpAddr::V4(ip) => !SPECIAL_V4.iter().any(|&(block, length)| {
            (ip.to_bits() ^ u32::from_be_bytes(block)).leading_zeros() >= length
        }),
        IpAddr::V6(ip) => {
            let is_in = |&([first, second], length): &([u16; 2], u32)| {
                let block = Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0);
                (ip.to_bits() ^ block.to_bits()).leading_zeros() >= length
            };
            is_in(&([0x2000, 0], 3)) && !SPECIAL_V6.iter().any(is_in)
        }
    }
}

/// The IPv4 address for which a mapped or a NAT64 address stands.
fn unwrapped(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V6(ip) if matches!(ip.segments(), [0x64, 0xff9b, 0, 0, 0, 0, ..]) => {
            Ipv4Addr::from_bits(ip.to_bits() as u32).into()
        }
        ip => ip.to_canonical(),
    }
}

/// Asks the routing table, which sends nothing and is never out of date.
fn is_own(ip: IpAddr) -> io::Result<bool> {
    /// Where `struct rtmsg` has the route's type.
    const TYPE: usize = 7;
    let (family, ip) = netlink::address(ip);
    let header = [family, ip.len() as u8 * 8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let question = message(libc::RTM_GETROUTE, 0, &header, &[attribute(libc::RTA_DST, &ip)]);
    match Netlink::open(None)?.ask(&question) {
        Ok(route) => Ok(route.get(TYPE) != Some(&libc::RTN_UNICAST)),
        Err(error) if error.kind() == ErrorKind::NetworkUnreachable => Ok(false),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn each(addresses: &str) -> impl Iterator<Item = IpAddr> {
        addresses.split_whitespace().map(|ip| ip.parse().unwrap())
    }

    #[test]
    fn a_special_ipv4_address_is_not_global_in_any_form() {
        let special = "0.0.0.0 0.1.2.3 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1
            168.63.129.16 169.254.0.1 172.16.0.0 172.31.255.255 192.0.0.8 192.168.1.1 198.19.0.1
            224.0.0.1 240.0.0.1 255.255.255.255";
        for ip in each(special) {
            for ip in each(&format!("{ip} ::ffff:{ip} 64:ff9b::{ip} ::{ip} ::ffff:0:{ip}")) {
                assert!(!is_global(ip), "{ip}");
            }
        }
    }

    #[test]
    fn local_multicast_and_tunnelled_ipv6_addresses_are_not_global() {
        let special = ":: ::1 fc00::1 fd12::1 fe80::1 fec0::1 ff02::1 100::1 64:ff9b:1::808:808
            2001::a00:1 2001:db8::1 2002:a00:1::1 3fff::1";
        for ip in each(special) {
            assert!(!is_global(ip), "{ip}");
        }
    }

    #[test]
    fn the_neighbours_of_special_blocks_are_global() {
        let global = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255
            172.32.0.0 198.20.0.0 223.255.255.255 ::ffff:11.0.0.0 64:ff9b::11.0.0.0 2001:200::1
            2003::1";
        for ip in each(global) {
            assert!(is_global(ip), "{ip}");
        }
    }

    #[test]
    fn the_routing_table_knows_loopback_as_this_hosts_own() {
        assert!(is_own(Ipv4Addr::new(127, 1, 2, 3).into()).unwrap());
    }
}
