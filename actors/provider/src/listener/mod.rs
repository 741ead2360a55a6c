//! Where daemons elsewhere reach a provider: TCP, then TLS, then WebSocket, then a token.

mod tls;
mod tokens;

use std::cell::RefCell;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use purser_wire::{AuthorizationError, Link, Unauthenticated};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tracing::{debug, warn};

pub use self::tls::Certificate;
use self::tokens::Tokens;
use crate::{Identity, Provider};

/// How long a new connection has to send its token.
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);

/// The pause after a failed accept, which usually means that no descriptor is free.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Why a provider cannot take connections. Each message names the remedy.
#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("cannot listen on {0}: {1}; set another `listen` under [provider]")]
    Bind(SocketAddr, io::Error),
    #[error(
        "on {0}, plain text would show the network every secret; remove `tls = false`, or listen on loopback"
    )]
    PlainText(SocketAddr),
    /// The message omits the path, because the user may have written the token itself there.
    #[error(
        "no token in the file that `tokens.{identity}` names: {why}; make one with `openssl rand -hex 32`, and save it there"
    )]
    Token { identity: String, why: String },
    #[error("{0:?} and {1:?} hold the same token; give each identity its own")]
    SharedToken(PathBuf, PathBuf),
    #[error(
        "cannot use {file:?}: {why}; `cert_file` and `key_file` take a certificate chain and its unencrypted key, in PEM"
    )]
    Certificate { file: PathBuf, why: String },
    #[error("cannot make a certificate at {0:?}: {1}")]
    SelfSigned(PathBuf, io::Error),
}

/// What a dialer is checked against.
pub struct Credentials {
    tokens: Tokens,
    tls: Option<TlsAcceptor>,
}

impl Credentials {
    /// Reads each identity's token file and the certificate. Without a certificate, links are plain
    /// text.
    pub fn read<'a>(
        tokens: impl IntoIterator<Item = (Identity, &'a Path)>,
        certificate: Option<&Certificate>,
    ) -> Result<Self, ListenError> {
        let tls = certificate.map(Certificate::acceptor).transpose()?;
        Ok(Self { tokens: Tokens::read(tokens)?, tls })
    }

    async fn admit(&self, socket: TcpStream) -> Result<(Link, Identity), AuthorizationError> {
        let failed = |error: io::Error| AuthorizationError::Handshake(error.to_string());
        let identify = |token: &_| self.tokens.identify(token);
        socket.set_nodelay(true).map_err(failed)?;
        match &self.tls {
            Some(tls) => {
                Link::accept_remote(tls.accept(socket).await.map_err(failed)?, identify).await
            }
            None => Link::accept_remote(socket, identify).await,
        }
    }
}

/// A provider's open port.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    credentials: RefCell<Rc<Credentials>>,
}

impl Listener {
    /// Starts listening. Plain text is refused off loopback.
    pub async fn bind(address: SocketAddr, credentials: Credentials) -> Result<Self, ListenError> {
        check_privacy(address, &credentials)?;
        let cannot_listen = |error| ListenError::Bind(address, error);
        let socket = TcpListener::bind(address).await.map_err(cannot_listen)?;
        let address = socket.local_addr().map_err(cannot_listen)?;
        Ok(Self { socket, address, credentials: RefCell::new(credentials.into()) })
    }

    /// The address, with the port that was picked for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Replaces the credentials for new connections. Open links stay open.
    pub fn renew(&self, credentials: Credentials) -> Result<(), ListenError> {
        check_privacy(self.address, &credentials)?;
        self.credentials.replace(credentials.into());
        Ok(())
    }

    /// Hands each authorized link to `provider`, until this future is dropped. It is boxed so that
    /// TLS and WebSocket are compiled in this crate.
    pub fn serve<'a>(&'a self, provider: &'a Provider) -> LocalBoxFuture<'a, Infallible> {
        Box::pin(async move {
            let mut unauthenticated = Unauthenticated::new(HANDSHAKE_TIME);
            loop {
                let Ok((socket, peer)) = self.socket.accept().await else {
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                };
                // The handshake ends at the token, which also takes the connection off the list.
                let (_, expired) = unauthenticated.admit().await;
                let credentials = self.credentials.borrow().clone();
                actix::spawn(greet(socket, peer, expired, credentials, provider.clone()));
            }
        })
    }
}

fn check_privacy(address: SocketAddr, credentials: &Credentials) -> Result<(), ListenError> {
    let is_private = credentials.tls.is_some() || address.ip().is_loopback();
    is_private.then_some(()).ok_or(ListenError::PlainText(address))
}

async fn greet(
    socket: TcpStream,
    peer: SocketAddr,
    expired: impl Future<Output = ()>,
    credentials: Rc<Credentials>,
    provider: Provider,
) {
    let admitted = tokio::select! {
        biased;
        admitted = credentials.admit(socket) => admitted,
        () = expired => {
            return debug!(actor = "connection", "turned {peer} away: it sent no token in time");
        }
    };
    match admitted {
        Ok((link, identity)) => {
            debug!(actor = "connection", "{peer} is {identity}");
            // The link is not metered, because a provider that stopped reading would not notice a
            // lost link.
            provider.serve(link, identity);
        }
        Err(why @ AuthorizationError::Unknown) => {
            warn!(actor = "connection", "turned {peer} away: {why}");
        }
        // Port scanners cause these, and would push useful lines out of the log.
        Err(why) => debug!(actor = "connection", "turned {peer} away: {why}"),
    }
}
