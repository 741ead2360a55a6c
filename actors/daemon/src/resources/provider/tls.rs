//! Verifies the TLS certificate of a remote provider or a database server.

use std::io;
use std::path::Path;
use std::sync::Arc;

use purser_wire::pem;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use tokio_rustls::TlsConnector;

/// Trusts the certificates in `ca_file`, or else the system's. It blocks to read them.
pub(crate) fn connector(ca_file: Option<&Path>) -> io::Result<TlsConnector> {
    let trust = match ca_file {
        Some(file) => Trust::in_file(file)?,
        None => {
            let system = rustls_platform_verifier::Verifier::new(crypto());
            Trust::new(Vec::new(), Some(Arc::new(system.map_err(io::Error::other)?)))
        }
    };
    trust.connector()
}

/// Checks what libpq checks below `verify-full`: the issuer if there is a `ca_file`, never the
/// name.
pub(crate) fn connector_for_any_name(ca_file: Option<&Path>) -> io::Result<TlsConnector> {
    let trust = ca_file.map_or_else(|| Ok(Trust::new(Vec::new(), None)), Trust::in_file)?;
    Trust { checks_name: false, ..trust }.connector()
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is small and quick to build"
)]
pub(crate) fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[derive(Debug)]
struct Trust {
    /// A server that presents one of these is trusted under any host name. A provider that
    /// generates its own certificate does not know by which name it will be reached.
    listed: Vec<CertificateDer<'static>>,
    /// Verifies any other certificate. With `None`, every certificate is accepted.
    chains: Option<Arc<dyn ServerCertVerifier>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Trust {
    fn new(
        listed: Vec<CertificateDer<'static>>,
        chains: Option<Arc<dyn ServerCertVerifier>>,
    ) -> Self {
        Self {
            listed,
            chains,
            checks_name: true,
            algorithms: crypto().signature_verification_algorithms,
        }
    }

    fn in_file(file: &Path) -> io::Result<Self> {
        let unusable = |why: &dyn std::fmt::Display| {
            io::Error::other(format!("cannot use the certificates in {}: {why}", file.display()))
        };
        let listed = pem::certificates(file).map_err(|error| unusable(&error))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(listed.iter().cloned());
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto());
        Ok(Self::new(listed, Some(chains.build().map_err(|error| unusable(&error))?)))
    }

    fn connector(self) -> io::Result<TlsConnector> {
        let config = ClientConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self))
            .with_no_client_auth();
        Ok(Arc::new(config).into())
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let Some(chains) = self.chains.as_ref().filter(|_| !self.listed.contains(own)) else {
            return Ok(ServerCertVerified::assertion());
        };
        match chains.verify_server_cert(own, intermediates, name, ocsp, now) {
            // The name is checked last, once the chain has passed.
            Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if !self.checks_name =>
            {
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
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
