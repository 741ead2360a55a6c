//! Passes a container's [`Sockets`] from its launcher to the provider. They come with the first byte
//! on the proxy's link, which the launcher sends before there is a proxy.

use std::io::Result;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::descriptors;
use crate::runtime::Sockets;

/// IPv6 is last, since a host may lack it.
const FAMILIES: [AddressFamily; 3] =
    [AddressFamily::INET, AddressFamily::INET, AddressFamily::INET6];

/// Call it in the container's network namespace and cgroup. It keeps no copy of the sockets.
pub(super) fn send(link: &OwnedFd) -> Result<()> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let make = |family| socket_with(family, SocketType::STREAM, flags, None).ok();
    let sockets = Vec::from_iter(FAMILIES.into_iter().map_while(make));
    descriptors::send(link, &[0], &Vec::from_iter(sockets.iter().map(AsFd::as_fd)))
}

/// Call it once the launcher has reported the start.
pub(super) fn receive(link: impl AsFd) -> Result<Sockets> {
    let mut sockets = descriptors::receive(link)?.unwrap_or_default().into_iter();
    Ok(Sockets { database: sockets.next(), redirected: [sockets.next(), sockets.next()] })
}
