//! The certificates that are found in a Java keystore are found again in the one written from them.
#![no_main]

#[path = "../../actors/proxy/src/trust/keystore.rs"]
mod keystore;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let found = keystore::certificates_in(input);
    let written = keystore::jks(&found, "changeit");
    assert!(keystore::certificates_in(&written).starts_with(&found));
});
