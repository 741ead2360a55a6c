//! The provider's end of a pod's link.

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

/// A network policy that is not in force yet drops packets, so a connect is not waited for long.
const CONNECT_TIME: Duration = Duration::from_secs(1);
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

/// What admits the provider to one run's proxy.
pub(super) struct Token(SecretString);

impl Token {
    pub(super) fn new() -> Self {
        Self(format!("{}{}", Uuid::new_v4(), Uuid::new_v4()).into())
    }

    pub(super) fn hash(&self) -> [u8; 32] {
        Sha256::digest(self.0.expose_secret()).into()
    }
}

/// The socket under a link.
pub(super) struct Line(std::net::TcpStream);

impl Line {
    /// The proxy exits at that, and what it has sent can still be read.
    pub(super) fn hang_up(&self) {
        self.0.shutdown(Shutdown::Write).ok();
    }
}

/// The token goes only to the holder of the key of `certificate`, which is PEM.
pub(super) async fn dial(
    address: SocketAddr,
    certificate: &str,
    token: &Token,
) -> io::Result<(Link, Line)> {
    let stream = timeout(CONNECT_TIME, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    let line = Line(stream.as_fd().try_clone_to_owned()?.into());
    let handshake = async {
        let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
        let stream = trusting(certificate)?.connect(name, stream).await?;
        Link::dial_remote(&format!("wss://{address}"), stream, &token.0).await
    };
    Ok((timeout(HANDSHAKE_TIME, handshake).await??, line))
}

fn trusting(certificate: &str) -> io::Result<TlsConnector> {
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
