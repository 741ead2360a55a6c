//! Opens the link from the provider to the proxy in a pod.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use purser_wire::Link;
use purser_wire::payload::pod::SERVER_NAME;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use uuid::Uuid;

/// Short, because packets to a new pod are dropped until its network policy applies, and a new
/// attempt is then faster than TCP's own retries.
const CONNECT_TIME: Duration = Duration::from_secs(1);
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

/// The random token with which the provider authenticates to one run's proxy.
pub(super) struct Token(SecretString);

impl Token {
    pub(super) fn new() -> Self {
        Self(format!("{}{}", Uuid::new_v4(), Uuid::new_v4()).into())
    }

    pub(super) fn hash(&self) -> [u8; 32] {
        Sha256::digest(self.0.expose_secret()).into()
    }
}

/// A second handle to a link's TCP socket.
pub(super) struct LinkSocket(std::net::TcpStream);

impl LinkSocket {
    /// Makes the proxy exit. What it has sent so far can still be read.
    pub(super) fn shut_down_writes(&self) {
        self.0.shutdown(Shutdown::Write).ok();
    }
}

/// Connects, checks that the peer has the key of `certificate` (PEM), and only then sends the token.
pub(super) async fn dial(
    address: SocketAddr,
    certificate: &str,
    token: &Token,
) -> io::Result<(Link, LinkSocket)> {
    let stream = timeout(CONNECT_TIME, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    let socket = LinkSocket(stream.as_fd().try_clone_to_owned()?.into());
    let handshake = async {
        let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
        let stream = connector_trusting(certificate)?.connect(name, stream).await?;
        Link::dial_remote(&format!("wss://{address}"), stream, &token.0).await
    };
    Ok((timeout(HANDSHAKE_TIME, handshake).await??, socket))
}

fn connector_trusting(certificate: &str) -> io::Result<TlsConnector> {
    let certificate = CertificateDer::from_pem_slice(certificate.as_bytes());
    let mut roots = RootCertStore::empty();
    roots.add(certificate.map_err(io::Error::other)?).map_err(io::Error::other)?;
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is small")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let config = ClientConfig::builder_with_provider(crypto)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}
