//! Leads a container's outgoing TCP connections to its proxy.
//!
//! All of this is inside the container's own network namespace, whose only interface is `lo`. It
//! enforces nothing: without it, a container can reach nothing at all.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::*;
use purser_wire::payload::egress::{Host, REDIRECT_PORT};
use purser_wire::payload::sandbox::Network;

use crate::netlink::{self, Netlink, attribute, message, nested};

/// The index of `lo`, in every namespace.
const LOOPBACK: [u8; 4] = 1_u32.to_ne_bytes();

/// The name of the nftables table and of its one chain.
const NAME: &[u8] = b"purser\0";

/// Returns a warning for the operator if the container is left with loopback alone.
pub(super) fn lead_to_proxy(network: &Network) -> Option<String> {
    if *network == Network::None {
        return None;
    }
    let hosts = network.hosts().iter().filter_map(|host| host.parse::<Host>().ok());
    let ports = hosts.filter_map(|host| host.loopback_port());
    let error = redirect(ports).and_then(|()| route()).err()?;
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

/// In the words of `nft`, in a `nat` chain on the `output` hook of an `inet` table:
///
/// ```text
/// meta l4proto tcp ip daddr != 127.0.0.0/8 redirect to :REDIRECT_PORT
/// meta l4proto tcp ip6 daddr != ::1        redirect to :REDIRECT_PORT
/// meta l4proto tcp th dport PORT           redirect to :REDIRECT_PORT
/// ```
///
/// The attributes' numbers are those of `linux/netfilter/nf_tables.h`.
fn redirect(loopback_ports: impl Iterator<Item = u16>) -> io::Result<()> {
    let elsewhere = |family: i32, offset, loopback: &[u8]| {
        let destination = payload(NFT_PAYLOAD_NETWORK_HEADER, offset, NFT_CMP_NEQ, loopback);
        rule(&[meta(NFT_META_NFPROTO, family), destination].concat())
    };
    let to_port = |port: u16| {
        rule(&payload(NFT_PAYLOAD_TRANSPORT_HEADER, 2, NFT_CMP_EQ, &port.to_be_bytes()))
    };
    let hook = nested(4, &[number(1, NF_INET_LOCAL_OUT), number(2, NF_IP_PRI_NAT_DST)]);
    let chain = [attribute(1, NAME), attribute(3, NAME), hook, attribute(7, b"nat\0")];
    let batch = |edge: i32| message(edge as u16, 0, &[0, 0, 0, NFNL_SUBSYS_NFTABLES as u8], &[]);
    let messages = [
        batch(NFNL_MSG_BATCH_BEGIN),
        create(NFT_MSG_NEWTABLE, &[attribute(1, NAME)]),
        create(NFT_MSG_NEWCHAIN, &chain),
        elsewhere(NFPROTO_IPV4, 16, &[127]),
        elsewhere(NFPROTO_IPV6, 24, &Ipv6Addr::LOCALHOST.octets()),
        loopback_ports.flat_map(to_port).collect(),
        batch(NFNL_MSG_BATCH_END),
    ];
    let tables = Netlink::open(Some(rustix::net::netlink::NETFILTER))?;
    tables.ask(&messages.concat())?;
    // Closing it now would wait for an RCU grace period.
    std::mem::forget(tables);
    Ok(())
}

fn create(kind: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let kind = ((NFNL_SUBSYS_NFTABLES << 8) | kind) as u16;
    message(kind, NLM_F_CREATE, &[NFPROTO_INET as u8, 0, 0, 0], attributes)
}

/// Redirects the TCP connections that meet `condition`.
fn rule(condition: &[u8]) -> Vec<u8> {
    let expressions = [
        meta(NFT_META_L4PROTO, IPPROTO_TCP),
        condition.to_vec(),
        expression("immediate", &[data(2, &REDIRECT_PORT.to_be_bytes())]),
        expression("redir", &[]),
    ];
    create(NFT_MSG_NEWRULE, &[attribute(1, NAME), attribute(2, NAME), nested(4, &expressions)])
}

fn meta(key: i32, value: i32) -> Vec<u8> {
    [expression("meta", &[number(2, key)]), compare(NFT_CMP_EQ, &[value as u8])].concat()
}

fn payload(header: i32, offset: i32, operator: i32, value: &[u8]) -> Vec<u8> {
    let place = [number(2, header), number(3, offset), number(4, value.len() as i32)];
    [expression("payload", &place), compare(operator, value)].concat()
}

fn compare(operator: i32, value: &[u8]) -> Vec<u8> {
    expression("cmp", &[number(2, operator), data(3, value)])
}

/// Each of the expressions here takes its register as attribute 1.
fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    let name = attribute(1, format!("{name}\0").as_bytes());
    nested(1, &[name, nested(2, &[number(1, NFT_REG_1), attributes.concat()])])
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}
