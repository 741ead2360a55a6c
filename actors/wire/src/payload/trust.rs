//! The certificate authorities that a container's programs must trust besides their own.

use serde::{Deserialize, Serialize};

/// Where Debian and Alpine, Fedora, SUSE and LibreSSL keep the system's bundle of authorities.
pub const SYSTEM_BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// A member of a [`BeginRequest`](super::begin::BeginRequest). Both texts are PEM.
#[derive(Debug, Serialize, Deserialize)]
pub struct Trust {
    pub authorities: String,
    /// The public roots, for an image that has no bundle. Most of the variables that name a bundle
    /// replace a program's built-in roots.
    pub roots: String,
}
