//! The files in which Java keeps its trusted certificates.

use sha1::{Digest, Sha1};

/// Both formats of `cacerts`, JKS and PKCS #12 with no password, hold each certificate as plain DER.
/// A certificate starts with two sequences, and then has its version or else its serial number.
pub(super) fn certificates_in(mut store: &[u8]) -> Vec<&[u8]> {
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
pub(super) fn jks(certificates: &[&[u8]], password: &str) -> Vec<u8> {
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
