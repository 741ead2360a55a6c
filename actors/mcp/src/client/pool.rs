//! The connections to a program's HTTP port.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::Instant;

/// A request that is sent just as the server closes an idle connection is lost, and cannot safely be
/// repeated. So this is below the shortest keep-alive among common servers.
const MAX_IDLE_TIME: Duration = Duration::from_millis(1900);
const MAX_IDLE: usize = 64;
/// Until the program listens, the pause between attempts doubles from this up to `LONGEST_PAUSE`.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub(super) type Connection = SendRequest<Full<Bytes>>;

pub(super) struct Pool {
    pub(super) address: SocketAddr,
    idle: RefCell<Vec<(Connection, Instant)>>,
    ever_connected: Cell<bool>,
}

impl Pool {
    pub(super) fn new(address: SocketAddr) -> Self {
        Self { address, idle: RefCell::default(), ever_connected: Cell::new(false) }
    }

    /// A connection that is ready for a request, and whether it has been used before.
    pub(super) async fn take(&self, reuse: bool) -> io::Result<(Connection, bool)> {
        while reuse && let Some(mut connection) = self.last_used() {
            if connection.ready().await.is_ok() {
                return Ok((connection, true));
            }
        }
        let stream = self.connect().await?;
        stream.set_nodelay(true)?;
        self.ever_connected.set(true);
        let (connection, driver) =
            http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        tokio::task::spawn_local(driver);
        Ok((connection, false))
    }

    /// Takes back a connection whose response has been read to its end.
    pub(super) fn put(&self, connection: Connection) {
        let mut idle = self.idle.borrow_mut();
        if idle.len() < MAX_IDLE {
            idle.push((connection, Instant::now()));
        }
    }

    fn last_used(&self) -> Option<Connection> {
        let mut idle = self.idle.borrow_mut();
        let stale = idle.partition_point(|(_, since)| since.elapsed() > MAX_IDLE_TIME);
        idle.drain(..stale);
        idle.pop().map(|(connection, _)| connection)
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        let mut pause = FIRST_PAUSE;
        loop {
            match TcpStream::connect(self.address).await {
                Err(error)
                    if error.kind() == io::ErrorKind::ConnectionRefused
                        && !self.ever_connected.get() => {}
                connected => return connected,
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}
