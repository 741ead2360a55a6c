//! Passes a container's [`Sockets`] from its launcher to the provider. They come with the first byte
//! on the proxy's link, which the launcher sends before there is a proxy.

use std::io::Result;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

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
    let mut sockets = descriptors::receive(&link)?.unwrap_or_default().into_iter();
    refuse_descriptors(link.as_fd());
    Ok(Sockets { database: sockets.next(), redirected: [sockets.next(), sockets.next()] })
}

/// A descriptor that the proxy sent would be closed on the provider's thread, and closing a socket
/// with `SO_LINGER` blocks. Returns `false` before Linux 6.16, which has no such option.
#[expect(unsafe_code)]
fn refuse_descriptors(link: BorrowedFd<'_>) -> bool {
    const SO_PASSRIGHTS: libc::c_int = 83;
    let (off, length): (*const libc::c_int, _) = (&0, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the descriptor is open, and the pointer and the length describe one integer.
    unsafe {
        libc::setsockopt(link.as_raw_fd(), libc::SOL_SOCKET, SO_PASSRIGHTS, off.cast(), length) == 0
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_link_takes_no_descriptors_after_the_launchers_where_the_kernel_can_refuse_them() {
        let ((ours, theirs), (other, _)) =
            (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let theirs = OwnedFd::from(theirs);
        send(&theirs).unwrap();
        assert!(receive(&ours).unwrap().database.is_some());
        let refusal =
            refuse_descriptors(other.as_fd()).then_some(std::io::ErrorKind::PermissionDenied);
        assert_eq!(send(&theirs).err().map(|error| error.kind()), refusal);
    }
}
