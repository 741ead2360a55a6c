//! SCRAM's channel binding (RFC 5929), which ties a login to the certificate that the server showed.
//! Someone between Purser and the server then cannot pass the login on.

use memchr::memmem;
use postgres_protocol::authentication::sasl::{self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256, Sha384, Sha512};

use super::error::DatabaseError;
use crate::base::config::ChannelBinding;

/// The object identifiers that name a hash in an RSA, an ECDSA and an RSA-PSS signature.
const SHA_384: [&[u8]; 3] = [
    b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x0c",
    b"\x2a\x86\x48\xce\x3d\x04\x03\x03",
    b"\x60\x86\x48\x01\x65\x03\x04\x02\x02",
];
const SHA_512: [&[u8]; 3] = [
    b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x0d",
    b"\x2a\x86\x48\xce\x3d\x04\x03\x04",
    b"\x60\x86\x48\x01\x65\x03\x04\x02\x03",
];

#[derive(Default)]
pub(super) struct Binding {
    pub(super) mode: ChannelBinding,
    /// The server's certificate, if the connection has TLS.
    pub(super) certificate: Option<CertificateDer<'static>>,
}

impl Binding {
    /// Chooses among the SASL mechanisms that the server offers.
    pub(super) fn choose(
        &self,
        offered: &[u8],
    ) -> Result<(&'static str, sasl::ChannelBinding), DatabaseError> {
        let has_plus = offered.split(|&it| it == 0).any(|it| it == SCRAM_SHA_256_PLUS.as_bytes());
        let unbound =
            match self.certificate.as_ref().filter(|_| self.mode != ChannelBinding::Disable) {
                Some(certificate) if has_plus => {
                    let binding = sasl::ChannelBinding::tls_server_end_point(hash(certificate));
                    return Ok((SCRAM_SHA_256_PLUS, binding));
                }
                // This tells the server that the client saw no offer of binding, so the server can
                // detect that an attacker removed its offer.
                Some(_) => sasl::ChannelBinding::unrequested(),
                None => sasl::ChannelBinding::unsupported(),
            };
        self.allow_unbound().map(|()| (SCRAM_SHA_256, unbound))
    }

    pub(super) fn allow_unbound(&self) -> Result<(), DatabaseError> {
        let why = "the server offers no channel binding, which the URL requires; \
                   give it TLS and scram-sha-256, or remove `channel_binding`";
        if self.mode == ChannelBinding::Require {
            Err(DatabaseError::Login(why.into()))
        } else {
            Ok(())
        }
    }
}

/// The certificate's hash, by the function of its own signature but at least SHA-256.
fn hash(certificate: &[u8]) -> Vec<u8> {
    let algorithm = yasna::parse_der(certificate, |certificate| {
        certificate.read_sequence(|parts| {
            parts.next().read_der()?;
            let algorithm = parts.next().read_der()?;
            parts.next().read_der().map(|_signature| algorithm)
        })
    });
    let algorithm = algorithm.unwrap_or_default();
    let names = |hash: [&[u8]; 3]| hash.iter().any(|id| memmem::find(&algorithm, id).is_some());
    if names(SHA_512) {
        Sha512::digest(certificate).to_vec()
    } else if names(SHA_384) {
        Sha384::digest(certificate).to_vec()
    } else {
        Sha256::digest(certificate).to_vec()
    }
}
