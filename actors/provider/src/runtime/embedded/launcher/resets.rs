//! Lets the proxy see which ports of the container's loopback refuse a connection.
//!
//! The program must still get its "Connection refused" from the kernel, so these connections cannot
//! be redirected. Opening a raw socket needs a capability that the proxy lacks.

use std::io;
use std::os::fd::OwnedFd;

use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use purser_wire::payload::boot::TCP_OFFSETS;
use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

use super::sys::{self, step};

/// The offsets of two fields of a TCP header.
const SEQUENCE_NUMBER: u32 = 4;
const FLAGS: u32 = 13;

const RST_AND_ACK: u32 = 0x14;

/// The socket for IPv4, and the one for IPv6 if the host has that. They serve only the log, so a
/// container starts without them too.
pub(super) fn sockets() -> Vec<OwnedFd> {
    let families = [AddressFamily::INET, AddressFamily::INET6].into_iter().zip(TCP_OFFSETS);
    families.map_while(|(family, tcp)| socket(family, tcp as u32).ok()).collect()
}

fn socket(family: AddressFamily, tcp: u32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(family, SocketType::RAW, flags, Some(ipproto::TCP))?;
    // Only the reset that answers a SYN has the sequence number 0.
    let mut filter = [
        step(BPF_LD | BPF_B | BPF_ABS, tcp + FLAGS, 0),
        step(BPF_JMP | BPF_JEQ, RST_AND_ACK, 3),
        step(BPF_LD | BPF_W | BPF_ABS, tcp + SEQUENCE_NUMBER, 0),
        step(BPF_JMP | BPF_JEQ, 0, 1),
        step(BPF_RET, u32::MAX, 0),
        step(BPF_RET, 0, 0),
    ];
    sys::attach_filter(&socket, &mut filter)?;
    Ok(fcntl_dupfd_cloexec(socket, sys::FIRST_PRIVATE_FD)?)
}
