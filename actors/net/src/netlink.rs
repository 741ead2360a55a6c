//! A minimal netlink client, to look up a route and to set up a container's network.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

const HEADER_LEN: usize = 16;

pub struct Netlink(OwnedFd);

impl Netlink {
    /// `None` selects `NETLINK_ROUTE`, the protocol for routes and addresses.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?))
    }

    /// Returns the start of the answer's body. The kernel handles the request during the send, and
    /// does not answer a change that succeeds.
    pub fn ask(&self, messages: &[u8]) -> io::Result<Vec<u8>> {
        send(&self.0, messages, SendFlags::empty())?;
        let mut answer = [0; 64];
        match recv(&self.0, &mut answer, RecvFlags::empty()) {
            Err(Errno::AGAIN) => return Ok(Vec::new()),
            received => received?,
        };
        let kind = u16::from_ne_bytes([answer[4], answer[5]]);
        match answer[HEADER_LEN..] {
            [a, b, c, d, ..] if i32::from(kind) == libc::NLMSG_ERROR => {
                Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d])))
            }
            ref body => Ok(body.to_vec()),
        }
    }
}

/// A request whose body is a family's fixed header, then attributes.
pub fn message(kind: u16, flags: i32, header: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    let body = [header, &attributes.concat()].concat();
    let length = (HEADER_LEN + body.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | flags) as u16;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

/// The family's number, and the address as netlink takes it.
pub fn address(ip: IpAddr) -> (u8, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (libc::AF_INET as u8, ip.octets().into()),
        IpAddr::V6(ip) => (libc::AF_INET6 as u8, ip.octets().into()),
    }
}
