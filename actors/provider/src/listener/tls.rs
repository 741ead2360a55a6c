//! The provider's certificate.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use purser_wire::pem;
use rustls::ServerConfig;
use tokio_rustls::TlsAcceptor;

use super::ListenError;
use crate::atomic_file;

/// A certificate chain and its key, as PEM files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    /// The provider's own certificate, then any that lead to its issuer.
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

impl Certificate {
    /// The self-signed one in `state_dir`, which is made at the first call.
    pub fn self_signed(state_dir: &Path) -> Result<Self, ListenError> {
        let own = Self {
            cert_file: state_dir.join("provider.crt"),
            key_file: state_dir.join("provider.key"),
        };
        let make = || {
            let names = ["localhost".to_owned()];
            let made = rcgen::generate_simple_self_signed(names).map_err(io::Error::other)?;
            // Write the certificate last, so that if it exists, its key does too.
            atomic_file::write(state_dir, &own.key_file, made.signing_key.serialize_pem())?;
            atomic_file::write(state_dir, &own.cert_file, made.cert.pem())
        };
        if !own.cert_file.exists() {
            make().map_err(|error| ListenError::SelfSigned(own.cert_file.clone(), error))?;
        }
        Ok(own)
    }

    pub(super) fn acceptor(&self) -> Result<TlsAcceptor, ListenError> {
        let Self { cert_file, key_file } = self;
        let unusable = |file: &Path, why: &dyn Display| ListenError::Certificate {
            file: file.to_owned(),
            why: why.to_string(),
        };
        let chain = pem::certificates(cert_file).map_err(|error| unusable(cert_file, &error))?;
        let key = pem::private_key(key_file).map_err(|error| unusable(key_file, &error))?;
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but is small and quick to build"
        )]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(crypto)
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key));
        Ok(Arc::new(config.map_err(|error| unusable(key_file, &error))?).into())
    }
}
