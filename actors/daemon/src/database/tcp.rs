//! A connection to an administrator's server, with as much TLS as its URL asks for.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::backend::{Socket, not_postgres};
use super::handshake;
use crate::config::{DatabaseUrl, SslMode};
use crate::provider::tls;

pub(super) async fn connect(url: &DatabaseUrl) -> io::Result<Box<dyn Socket>> {
    let mut socket = TcpStream::connect((&*url.host, url.port)).await?;
    socket.set_nodelay(true)?;
    if url.ssl_mode == SslMode::Disable {
        return Ok(Box::new(socket));
    }
    socket.write_all(&handshake::ssl_request()).await?;
    // Exactly one byte, so that nothing sent in the clear can pass for a part of the session.
    match socket.read_u8().await? {
        b'S' => {}
        b'N' if url.ssl_mode == SslMode::Prefer => return Ok(Box::new(socket)),
        b'N' => return Err(io::Error::other("it offers no TLS, which `sslmode` asks for")),
        _ => return Err(not_postgres()),
    }
    let name = ServerName::try_from(url.host.clone()).map_err(io::Error::other)?;
    let url = url.clone();
    let connector = tokio::task::spawn_blocking(move || connector(&url)).await??;
    Ok(Box::new(connector.connect(name, socket).await?))
}

/// It reads files.
fn connector(url: &DatabaseUrl) -> io::Result<TlsConnector> {
    let roots = url.root_certificates.as_deref();
    if url.ssl_mode == SslMode::VerifyFull {
        return tls::connector(roots);
    }
    tls::connector_with(Arc::new(AnyName {
        issuer: roots.map(|file| tls::verifier(Some(file))).transpose()?,
        algorithms: tls::crypto().signature_verification_algorithms,
    }))
}

/// What libpq checks short of `verify-full`: the issuer if the URL names one, and never the name.
#[derive(Debug)]
struct AnyName {
    issuer: Option<Arc<dyn ServerCertVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        // The name is checked last, once the chain has passed.
        match self.issuer.as_ref().map(|it| it.verify_server_cert(own, chain, name, ocsp, now)) {
            None
            | Some(Err(Error::InvalidCertificate(
                NotValidForName | NotValidForNameContext { .. },
            ))) => Ok(ServerCertVerified::assertion()),
            Some(verdict) => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
