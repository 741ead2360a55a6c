//! The nftables rules of a container's own network namespace.
//!
//! The attributes' numbers are those of `linux/netfilter/nf_tables.h`.

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;

use libc::*;
use purser_net::netlink::{Netlink, attribute, message, nested};
use purser_wire::payload::egress::{Host, REDIRECT_PORT};
use purser_wire::payload::sandbox::Network;

/// The interface index of `lo`, which is the same in every namespace.
pub(super) const LOOPBACK: [u8; 4] = 1_u32.to_ne_bytes();

/// The offset of the destination port in a TCP header.
pub(super) const DESTINATION_PORT: i32 = 2;

const TABLE: &[u8] = b"purser\0";

/// A base chain of an `inet` table.
pub(super) struct Chain {
    pub(super) name: &'static CStr,
    pub(super) kind: &'static CStr,
    pub(super) hook: i32,
    pub(super) priority: i32,
    pub(super) policy: i32,
    /// Each rule is a sequence of encoded expressions.
    pub(super) rules: Vec<Vec<u8>>,
}

/// Redirects outgoing TCP connections to the proxy. In the syntax of `nft`:
///
/// ```text
/// meta l4proto tcp ip daddr != 127.0.0.0/8 redirect to :REDIRECT_PORT
/// meta l4proto tcp ip6 daddr != ::1        redirect to :REDIRECT_PORT
/// meta l4proto tcp th dport PORT           redirect to :REDIRECT_PORT
/// ```
pub(super) fn redirect(network: &Network) -> Chain {
    let elsewhere = |family: i32, offset, loopback: &[u8]| {
        let destination = payload(NFT_PAYLOAD_NETWORK_HEADER, offset, NFT_CMP_NEQ, loopback);
        [protocol(IPPROTO_TCP), meta(NFT_META_NFPROTO, &[family as u8]), destination].concat()
    };
    let others = [
        elsewhere(NFPROTO_IPV4, 16, &[127]),
        elsewhere(NFPROTO_IPV6, 24, &Ipv6Addr::LOCALHOST.octets()),
    ];
    let ports = network.hosts().iter().filter_map(|it| it.parse::<Host>().ok()?.loopback_port());
    let conditions = others.into_iter().chain(ports.map(|port| tcp_port(DESTINATION_PORT, port)));
    let to_proxy = [
        expression("immediate", &[data(2, &REDIRECT_PORT.to_be_bytes())]),
        expression("redir", &[]),
    ];
    Chain {
        name: c"redirect",
        kind: c"nat",
        hook: NF_INET_LOCAL_OUT,
        priority: NF_IP_PRI_NAT_DST,
        policy: NF_ACCEPT,
        rules: conditions.map(|condition| [condition, to_proxy.concat()].concat()).collect(),
    }
}

/// Creates the table and all of its chains in one transaction.
pub(super) fn commit(chains: &[Chain]) -> io::Result<()> {
    let batch = |edge: i32| message(edge as u16, 0, &[0, 0, 0, NFNL_SUBSYS_NFTABLES as u8], &[]);
    let table = || attribute(1, TABLE);
    let mut messages = vec![batch(NFNL_MSG_BATCH_BEGIN), create(NFT_MSG_NEWTABLE, &[table()])];
    for Chain { name, kind, hook, priority, policy, rules } in chains {
        let (name, kind) = (name.to_bytes_with_nul(), attribute(7, kind.to_bytes_with_nul()));
        let hook = nested(4, &[number(1, *hook), number(2, *priority)]);
        let chain = [table(), attribute(3, name), hook, number(5, *policy), kind];
        messages.push(create(NFT_MSG_NEWCHAIN, &chain));
        messages.extend(
            rules.chunks(1).map(|rule| {
                create(NFT_MSG_NEWRULE, &[table(), attribute(2, name), nested(4, rule)])
            }),
        );
    }
    messages.push(batch(NFNL_MSG_BATCH_END));
    let tables = Netlink::open(Some(rustix::net::netlink::NETFILTER))?;
    tables.ask(&messages.concat())?;
    // Closing the socket would block for an RCU grace period and delay the container's start.
    std::mem::forget(tables);
    Ok(())
}

fn create(kind: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let kind = ((NFNL_SUBSYS_NFTABLES << 8) | kind) as u16;
    message(kind, NLM_F_CREATE, &[NFPROTO_INET as u8, 0, 0, 0], attributes)
}

#[cfg(feature = "kubernetes")]
pub(super) fn accept() -> Vec<u8> {
    let verdict = nested(2, &[nested(2, &[number(1, NF_ACCEPT)])]);
    nested(1, &[attribute(1, b"immediate\0"), nested(2, &[number(1, NFT_REG_VERDICT), verdict])])
}

pub(super) fn protocol(protocol: i32) -> Vec<u8> {
    meta(NFT_META_L4PROTO, &[protocol as u8])
}

pub(super) fn tcp_port(offset: i32, port: u16) -> Vec<u8> {
    let is_port = payload(NFT_PAYLOAD_TRANSPORT_HEADER, offset, NFT_CMP_EQ, &port.to_be_bytes());
    [protocol(IPPROTO_TCP), is_port].concat()
}

pub(super) fn meta(key: i32, value: &[u8]) -> Vec<u8> {
    [expression("meta", &[number(2, key)]), compare(NFT_CMP_EQ, value)].concat()
}

pub(super) fn payload(header: i32, offset: i32, operator: i32, value: &[u8]) -> Vec<u8> {
    let field = [number(2, header), number(3, offset), number(4, value.len() as i32)];
    [expression("payload", &field), compare(operator, value)].concat()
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
