//! Java reads no PEM, so it gets a copy of its own keystore with the authorities added.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;

use super::Program;
use super::keystore::{certificates_in, jks};
use crate::file::MAX_FILE;

/// The variable from which every JVM takes options. A later option overrides an earlier one.
pub(super) const OPTIONS: &str = "JAVA_TOOL_OPTIONS";

const STORE: &str = "-Djavax.net.ssl.trustStore=";
const PASSWORD: &str = "-Djavax.net.ssl.trustStorePassword=";

/// The new keystore. `None` if there is no Java, or if its keystore already has the authorities or
/// is encrypted.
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
