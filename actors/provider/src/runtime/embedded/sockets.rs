//! Passes a container's [`Sockets`] from its launcher to the provider. They come with the first byte
//! on the proxy's link, which the launcher sends before there is a proxy.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::cmsg_space;
use rustix::io::Result;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socket_with,
};

use crate::runtime::Sockets;

/// IPv6 is last, since a host may lack it.
const FAMILIES: [AddressFamily; 3] =
    [AddressFamily::INET, AddressFamily::INET, AddressFamily::INET6];

/// Call it in the container's network namespace and cgroup. It keeps no copy of the sockets.
pub(super) fn send(link: &OwnedFd) -> Result<()> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let make = |family| socket_with(family, SocketType::STREAM, flags, None).ok();
    let sockets = Vec::from_iter(FAMILIES.into_iter().map_while(make));
    let sockets = Vec::from_iter(sockets.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(FAMILIES.len()))];
    let mut carried = SendAncillaryBuffer::new(&mut space);
    carried.push(SendAncillaryMessage::ScmRights(&sockets));
    sendmsg(link, &[IoSlice::new(&[0])], &mut carried, SendFlags::NOSIGNAL).map(drop)
}

/// Call it once the launcher has reported the start.
pub(super) fn receive(link: impl AsFd) -> Result<Sockets> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(FAMILIES.len()))];
    let mut carried = RecvAncillaryBuffer::new(&mut space);
    recvmsg(link, &mut [IoSliceMut::new(&mut [0])], &mut carried, RecvFlags::CMSG_CLOEXEC)?;
    let Some(RecvAncillaryMessage::ScmRights(mut sockets)) = carried.drain().next() else {
        return Ok(Sockets::default());
    };
    Ok(Sockets { database: sockets.next(), redirected: [sockets.next(), sockets.next()] })
}
