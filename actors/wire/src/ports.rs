//! Listens on a container's loopback. Both the proxy and the provider use this.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::net::sockopt::{
    ip_original_dst, ipv6_original_dst, set_tcp_congestion, set_tcp_nodelay,
};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

const BACKLOG: u32 = 1024;

/// The pause after a failed `accept`. It fails when descriptors or memory run out, and an immediate
/// retry would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Binds and listens. Accepted connections inherit the socket options that are set here.
pub fn listen(socket: TcpSocket, address: SocketAddr) -> io::Result<TcpListener> {
    set_tcp_nodelay(&socket, true)?;
    // Loopback has no congestion, and the timers with which BBR paces a sender are costly.
    set_tcp_congestion(&socket, "reno").ok();
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

/// What the program connected to, before its connection was redirected.
pub fn original_destination(stream: &TcpStream) -> Option<SocketAddr> {
    Some(match stream.local_addr().ok()? {
        SocketAddr::V4(_) => ip_original_dst(stream).ok()?.into(),
        SocketAddr::V6(_) => ipv6_original_dst(stream).ok()?.into(),
    })
}
