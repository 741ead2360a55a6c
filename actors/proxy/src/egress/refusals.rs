//! Reports to the provider the connections that the container's own loopback refuses. That happens
//! when a program expects a server of the host at `localhost`. The log then says how to fix it.

use std::collections::BTreeSet;
use std::os::fd::{FromRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io, iter};

use purser_wire::payload::boot::{Boot, RESET_FDS, TCP_OFFSETS};
use purser_wire::payload::tagged;
use purser_wire::tags::egress::REFUSED;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Egress;

/// The least time between two reports, since a program may retry a port many times.
const PAUSE: Duration = Duration::from_millis(250);

/// The most resets that are read at once.
const MAX_BATCH: usize = 256;

/// A socket that receives the resets of one address family.
pub(crate) struct Resets {
    socket: OwnedFd,
    tcp_offset: usize,
}

impl Resets {
    /// Takes ownership of the inherited sockets, so call it only once.
    #[expect(unsafe_code)]
    pub(crate) fn inherit(boot: &Boot) -> Vec<Self> {
        let claim = |(fd, tcp_offset)| {
            // SAFETY: the runtime says that it left this descriptor open, and nothing else claims it.
            let socket = unsafe { OwnedFd::from_raw_fd(fd) };
            Self { socket, tcp_offset }
        };
        iter::zip(RESET_FDS, TCP_OFFSETS).take(boot.reset_sockets).map(claim).collect()
    }

    #[expect(unsafe_code)]
    pub(super) async fn report(self, egress: Rc<Egress>) -> io::Result<()> {
        // SAFETY: an `OwnedFd` keeps its descriptor open for as long as it lives.
        let socket = unsafe { AsyncFd::register_with_interest(self.socket, Interest::READABLE) }?;
        let next_port = |socket: &OwnedFd| {
            let mut packet = [0; 64];
            rustix::io::read(socket, &mut packet)?;
            io::Result::Ok(u16::from_be_bytes([
                packet[self.tcp_offset],
                packet[self.tcp_offset + 1],
            ]))
        };
        loop {
            let first = socket.async_io(Interest::READABLE, next_port).await?;
            let more = iter::from_fn(|| next_port(socket.get_ref()).ok()).take(MAX_BATCH);
            let mut ports: BTreeSet<_> = more.chain([first]).collect();
            // Skip the program's own port, which the proxy retries until the program listens.
            ports.retain(|&port| Some(port) != egress.program_port.get());
            if ports.is_empty() {
                continue;
            }
            // A client tries both families for `localhost`, and a server may listen on only one.
            for port in ports.difference(&listening()) {
                egress.scope.open(tagged(REFUSED, &port.to_be_bytes())).one().await.ok();
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}

/// The ports on which something in the container listens.
fn listening() -> BTreeSet<u16> {
    const LISTEN: &str = "0A";
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let port = |row: &str| {
        let [_, local, _, LISTEN, ..] = Vec::from_iter(row.split_whitespace())[..] else {
            return None;
        };
        u16::from_str_radix(local.split_once(':')?.1, 16).ok()
    };
    tables.iter().flatten().flat_map(|table| table.lines().filter_map(port)).collect()
}
