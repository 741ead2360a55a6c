//! Reads the PEM files that the config names for TLS.

use std::path::Path;
use std::{fs, io};

use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};

/// The certificates in a file, of which there is at least one.
pub fn certificates(file: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(file)?).collect();
    match found {
        Ok(found) if found.is_empty() => Err(io::Error::other("the file holds no certificate")),
        found => found.map_err(io::Error::other),
    }
}

/// The first private key in a file.
pub fn private_key(file: &Path) -> io::Result<PrivateKeyDer<'static>> {
    // The parser's errors may quote the file.
    PrivateKeyDer::from_pem_slice(&read(file)?)
        .map_err(|_| io::Error::other("the file holds no private key"))
}

/// Strips a byte-order mark. With one, the parser would not recognise the first `BEGIN` line.
fn read(file: &Path) -> io::Result<Vec<u8>> {
    let bytes = fs::read(file)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}
