//! Java reads no PEM, so it gets a copy of its own keystore with the authorities added.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use sha1::{Digest, Sha1};

use super::Program;
use crate::file::MAX_FILE;

/// The variable from which every JVM takes options. A later option overrides an earlier one.
pub(super) const OPTIONS: &str = "JAVA_TOOL_OPTIONS";

const STORE: &str = "-Djavax.net.ssl.trustStore=";
const PASSWORD: &str = "-Djavax.net.ssl.trustStorePassword=";

/// The new keystore. `None` if there is no Java, it has the authorities, or its store is encrypted.
pub(super) fn keystore(program: &Program, authorities: &str) -> Option<Vec<u8>> {
    let own = match option(program, STORE) {
        Some(path) => program.workdir.join(path),
        None => cacerts(program)?,
    };
    let mut bytes = Vec::new();
    let file = own.is_file().then(|| File::open(own))?.ok()?;
    file.take(MAX_FILE as u64).read_to_end(&mut bytes).ok()?;
    let known = certificates_in(&bytes);
    let added = Vec::from_iter(CertificateDer::pem_slice_iter(authorities.as_bytes()).flatten());
    let added = Vec::from_iter(added.iter().map(|it| &**it).filter(|it| !known.contains(it)));
    let password = option(program, PASSWORD).unwrap_or("changeit");
    (!known.is_empty() && !added.is_empty()).then(|| jks(&[known, added].concat(), password))
}

/// The value of [`OPTIONS`] that makes Java use this keystore.
pub(super) fn options(program: &Program, keystore: &str) -> String {
    format!("{} {STORE}{keystore}", program.variable(OPTIONS)).trim_start().to_owned()
}

fn option<'a>(program: &'a Program, start: &str) -> Option<&'a str> {
    program.variable(OPTIONS).split_whitespace().rev().find_map(|word| word.strip_prefix(start))
}

/// The keystore of the Java that the program is, or is likely to start.
fn cacerts(program: &Program) -> Option<PathBuf> {
    let at_home = Path::new(program.variable("JAVA_HOME")).join("bin/java");
    let on_path = program.variable("PATH").split(':').map(|folder| Path::new(folder).join("java"));
    let commands = [program.executable.with_file_name("java"), at_home].into_iter().chain(on_path);
    commands.filter_map(|java| java.canonicalize().ok()).find_map(|java| {
        let home = java.parent()?.parent()?;
        let stores =
            ["lib/security/jssecacerts", "lib/security/cacerts", "jre/lib/security/cacerts"];
        stores.into_iter().map(|store| home.join(store)).find(|store| store.is_file())
    })
}

/// Both formats of `cacerts`, JKS and PKCS #12 with no password, hold each certificate as plain
/// DER. One starts with two sequences, and then has its version or else its serial number.
fn certificates_in(mut store: &[u8]) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while let [_, rest @ ..] = store {
        if let [0x30, 0x82, high, low, 0x30, 0x81 | 0x82, ..] = *store
            && let Some((certificate, after)) =
                store.split_at_checked(4 + usize::from(u16::from_be_bytes([high, low])))
            && let [_, _, _, _, _, 0x81, _, 0xa0 | 2, ..]
            | [_, _, _, _, _, 0x82, _, _, 0xa0 | 2, ..] = certificate
        {
            found.push(certificate);
            store = after;
        } else {
            store = rest;
        }
    }
    found
}

/// A keystore in the JKS format, which every version of Java reads, with or without its password.
fn jks(certificates: &[&[u8]], password: &str) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (alias, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&alias.to_string()));
        store.extend(0_u64.to_be_bytes()); // The entry's date.
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend_from_slice(certificate);
    }
    let password = Vec::from_iter(password.encode_utf16().flat_map(u16::to_be_bytes));
    // The format puts this phrase into its checksum.
    let checksum = Sha1::digest([&password[..], b"Mighty Aphrodite", &store].concat());
    store.extend_from_slice(&checksum);
    store
}
