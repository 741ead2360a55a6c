//! The certificate authority with which the broker terminates TLS. Its key is made at each start of the
//! daemon, and exists only in the daemon's memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use purser_wire::payload::broker::{LOOPBACK_NAMES, is_loopback};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::TlsAcceptor;

use super::body::BoxError;
use crate::resources::provider::tls::crypto;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Limits the cache, because with a wildcard host a container can ask for any number of names.
const MAX_CACHED: usize = 256;

pub(super) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// By host, with the time of issue.
    issued: Mutex<HashMap<String, (TlsAcceptor, SystemTime)>>,
}

impl Authority {
    pub(super) fn new() -> Self {
        let mut params = CertificateParams::default();
        describe(&mut params, "Purser broker", 3650 * DAY);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        // Python 3.13 refuses an authority without a key usage.
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let issuer = KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(params, key));
        Self { issuer: issuer.expect("the parameters are valid"), issued: Mutex::default() }
    }

    pub(super) fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// A TLS acceptor with a certificate for `host`.
    pub(super) fn acceptor(&self, host: &str) -> Result<TlsAcceptor, BoxError> {
        let mut issued = self.issued.lock();
        if let Some((acceptor, at)) = issued.get(host)
            && at.elapsed().is_ok_and(|age| age < DAY)
        {
            return Ok(acceptor.clone());
        }
        if issued.len() >= MAX_CACHED {
            issued.clear();
        }
        let acceptor = self.issue(host)?;
        issued.insert(host.to_owned(), (acceptor.clone(), SystemTime::now()));
        Ok(acceptor)
    }

    fn issue(&self, host: &str) -> Result<TlsAcceptor, BoxError> {
        let aliases = LOOPBACK_NAMES.into_iter().filter(|it| is_loopback(host) && *it != host);
        let names: Vec<_> = [host].into_iter().chain(aliases).map(str::to_owned).collect();
        let mut params = CertificateParams::new(names)?;
        describe(&mut params, "Purser brokered host", 30 * DAY);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 refuses a certificate without this.
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
        let mut config = ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        // A proxy that waits for a refresh would mistake a session ticket for the start of the answer.
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

/// The validity starts a day early, since a remote provider's clock may be behind.
fn describe(params: &mut CertificateParams, name: &str, lifetime: Duration) {
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    let now = SystemTime::now();
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + lifetime).into());
}
