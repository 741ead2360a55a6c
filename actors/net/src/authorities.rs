//! The certificate authorities that this host trusts.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use purser_wire::payload::trust::SYSTEM_BUNDLES;
use purser_wire::pem::certificates;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use tracing::warn;

/// The variables by which users name their company's authority.
const VARIABLES: [&str; 4] =
    ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];

/// The folders in which Debian and Alpine, Fedora, Arch and SUSE ship the public roots.
const PUBLIC_ROOTS: [&str; 4] = [
    "/usr/share/ca-certificates/mozilla",
    "/usr/share/pki/ca-trust-source",
    "/usr/share/ca-certificates/trust-source",
    "/usr/share/pki/trust",
];

pub struct Authorities {
    /// The trusted authorities that the distribution does not ship, and that a program's built-in
    /// list may lack.
    pub private: Vec<CertificateDer<'static>>,
    /// The system's own bundle, as PEM.
    pub bundle: String,
}

impl Authorities {
    /// The first call reads some small files, and later calls return the same.
    pub fn of_host() -> &'static Self {
        static HOST: LazyLock<Authorities> = LazyLock::new(|| {
            let named = VARIABLES.into_iter().filter_map(env::var_os).filter(|it| !it.is_empty());
            let bundle = SYSTEM_BUNDLES.into_iter().map(Path::new).find(|it| it.is_file());
            Authorities::read(bundle, named.map(PathBuf::from), &PUBLIC_ROOTS.map(Path::new))
        });
        &HOST
    }

    fn read(bundle: Option<&Path>, named: impl Iterator<Item = PathBuf>, public: &[&Path]) -> Self {
        let shipped = public.iter().flat_map(fs::read_dir).flatten().flatten();
        let mut known: HashSet<_> =
            shipped.flat_map(|file| certificates(&file.path())).flatten().collect();
        let files: BTreeSet<_> = named.chain(bundle.map(Path::to_owned)).collect();
        let trusted = files.iter().flat_map(|file| {
            let skipped = |error: &_| warn!("cannot read the authorities in {file:?}: {error}");
            certificates(file).inspect_err(skipped).unwrap_or_default()
        });
        // Some programs refuse a whole bundle for one damaged certificate.
        let is_valid = |it: &CertificateDer| RootCertStore::empty().add(it.clone()).is_ok();
        Self {
            private: trusted.filter(|it| known.insert(it.clone()) && is_valid(it)).collect(),
            bundle: bundle.and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default(),
        }
    }
}

pub fn pem(certificate: &CertificateDer) -> String {
    let lines: String =
        certificate.chunks(48).map(|it| BASE64_STANDARD.encode(it) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_installed_or_named_is_private_unless_the_distribution_ships_it() {
        let new = |_| rcgen::generate_simple_self_signed([]).unwrap().cert.der().clone();
        let [public, installed, named] = [(); 3].map(new);
        let (shipped, etc) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let [bundle, file, missing] = ["a", "b", "c"].map(|name| etc.path().join(name));
        fs::write(shipped.path().join("root.crt"), pem(&public)).unwrap();
        fs::write(&bundle, pem(&public) + &pem(&installed)).unwrap();
        let damaged = CertificateDer::from(&named[1..]);
        fs::write(&file, [&public, &installed, &damaged, &named].map(pem).concat()).unwrap();

        let found =
            Authorities::read(Some(&bundle), [file, missing].into_iter(), &[shipped.path()]);
        assert_eq!(found.private, [installed, named]);

        fs::write(&bundle, pem(&public)).unwrap();
        let plain = Authorities::read(Some(&bundle), [].into_iter(), &[shipped.path()]);
        assert!(plain.private.is_empty() && plain.bundle == pem(&public));
    }
}
