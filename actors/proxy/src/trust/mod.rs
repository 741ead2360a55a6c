//! Makes the container's programs trust extra certificate authorities: a company's, or the broker's.
//!
//! No single setting works for all programs. So the authorities go into the image's own bundle, and
//! into files that each runtime finds through its environment variable.

mod java;
mod keystore;

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use purser_wire::Allocator;
use purser_wire::payload::trust::{self, SYSTEM_BUNDLES};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use crate::file::{ReadError, read_text};

/// Variables whose file a program trusts besides its own roots.
const ADDING: [&str; 2] = ["NODE_EXTRA_CA_CERTS", "DENO_CERT"];

/// Variables whose file a program trusts in place of its own roots.
const REPLACING: [&str; 9] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
];

const FOLDER: &str = "/etc/purser-trust";

/// Used if `/etc` is read-only, full, or a volume.
const SPARE_FOLDER: &str = "/dev/shm/purser-trust";

type Variables = BTreeMap<&'static str, String>;

#[derive(Default)]
pub(crate) struct Trust {
    given: Cell<Option<trust::Trust>>,
    variables: OnceCell<Variables>,
}

pub(crate) struct Program<'a> {
    pub(crate) env: &'a BTreeMap<String, String>,
    pub(crate) executable: &'a Path,
    pub(crate) workdir: &'a Path,
}

impl Trust {
    pub(crate) fn new(given: Option<trust::Trust>) -> Self {
        Self { given: Cell::new(given), variables: OnceCell::new() }
    }

    /// What to add to the program's environment. The first call writes the files. Make that call just
    /// before the program starts, because a variable that the user has set may name a secret's file.
    pub(crate) fn variables(&self, program: &Program) -> &Variables {
        self.variables.get_or_init(|| {
            let Some(given) = self.given.take() else { return Variables::new() };
            let variables = install(&given, program);
            // The copies of the bundles would otherwise be most of an idle proxy's memory.
            drop(given);
            Allocator::trim_the_heap();
            variables.unwrap_or_else(|error| {
                eprintln!(
                    "purser-proxy: cannot add certificate authorities: {error}; raise `disk`"
                );
                Variables::new()
            })
        })
    }
}

fn install(given: &trust::Trust, program: &Program) -> io::Result<Variables> {
    let mut roots = None;
    for path in SYSTEM_BUNDLES {
        let Ok(bundle) = read_text(CWD, path, OFlags::empty()) else { continue };
        // Ignore a failure. The image's bundle is changed only for programs that do not get the
        // variables.
        append(path, &bundle, &given.authorities).ok();
        roots.get_or_insert(bundle);
    }
    let roots = roots.as_ref().unwrap_or(&given.roots);
    let write = |folder| write_files(folder, roots, &given.authorities, program);
    open_in_image("/etc", OFlags::PATH).and_then(|_| write(FOLDER)).or_else(|_| write(SPARE_FOLDER))
}

fn append(path: &str, bundle: &str, authorities: &str) -> io::Result<()> {
    let missing = certificates(authorities).filter(|it| !bundle.contains(it));
    let added: String = missing.flat_map(|it| ["\n", it, "\n"]).collect();
    if added.is_empty() {
        return Ok(());
    }
    open_in_image(path, OFlags::WRONLY | OFlags::APPEND)?.write_all(added.as_bytes())
}

/// Fails for a path in a volume, which may be the host's own file and outlives the container.
fn open_in_image(path: &str, flags: OFlags) -> io::Result<File> {
    Ok(openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_XDEV)?.into())
}

fn write_files(
    folder: &str,
    roots: &str,
    authorities: &str,
    program: &Program,
) -> io::Result<Variables> {
    fs::create_dir_all(folder)?;
    let write = |name: &str, content: &[u8]| {
        let path = format!("{folder}/{name}");
        fs::write(&path, content).map(|()| path)
    };
    let (mut variables, mut unset, mut named) = (Variables::new(), Vec::new(), String::new());
    for name in ADDING.into_iter().chain(REPLACING) {
        match program.file_in(name) {
            Ok(own) => {
                variables.insert(name, write(&format!("{name}.pem"), &join(&[&own, authorities]))?);
                named += &own;
            }
            Err(ReadError::Missing) => unset.push(name),
            Err(why) => eprintln!(
                "purser-proxy: cannot add certificate authorities to {name}, whose file {why}; \
                 name a PEM file there"
            ),
        }
    }
    // A program may prefer a variable that is set here to the one that the user has set, so these
    // files include the user's certificates too.
    let adding = write("authorities.pem", &join(&[&named, authorities]))?;
    let replacing = write("bundle.pem", &join(&[roots, &named, authorities]))?;
    let file = |name| if ADDING.contains(&name) { adding.clone() } else { replacing.clone() };
    variables.extend(unset.into_iter().map(|name| (name, file(name))));

    if let Some(keystore) = java::keystore(program, authorities) {
        variables.insert(java::OPTIONS, java::options(program, &write("cacerts", &keystore)?));
    }
    Ok(variables)
}

impl Program<'_> {
    fn variable(&self, name: &str) -> &str {
        self.env.get(name).map_or("", String::as_str)
    }

    /// The text of the file that the image or the config names in a variable.
    fn file_in(&self, variable: &str) -> Result<String, ReadError> {
        match self.variable(variable) {
            "" => Err(ReadError::Missing),
            path => read_text(CWD, &self.workdir.join(path).to_string_lossy(), OFlags::empty()),
        }
    }
}

/// Each certificate of these texts, once. Anything else, such as a private key, is left out.
fn join(texts: &[&str]) -> Vec<u8> {
    let mut seen = HashSet::new();
    let each = texts.iter().flat_map(|text| certificates(text)).filter(|it| seen.insert(*it));
    each.flat_map(|it| [it, "\n"]).collect::<String>().into()
}

fn certificates(text: &str) -> impl Iterator<Item = &str> {
    const END: &str = "-----END CERTIFICATE-----";
    let pieces = text.split_inclusive(END).filter(|piece| piece.ends_with(END));
    pieces.filter_map(|piece| Some(&piece[piece.find("-----BEGIN CERTIFICATE-----")?..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pem(bodies: &str) -> String {
        let block = |it| format!("-----BEGIN CERTIFICATE-----\n{it}\n-----END CERTIFICATE-----\n");
        bodies.split(' ').map(block).collect()
    }

    #[test]
    fn a_variable_that_is_set_keeps_its_certificates_and_no_other_variable_hides_them() {
        let folder = tempfile::tempdir().unwrap();
        let workdir = folder.path();
        let key = "-----BEGIN PRIVATE KEY-----\nkey\n-----END PRIVATE KEY-----\n";
        fs::write(workdir.join("own.pem"), format!("{key}{}", pem("mine more"))).unwrap();
        let env = [("SSL_CERT_FILE", "own.pem"), ("DENO_CERT", "gone.pem"), ("PIP_CERT", ".")];
        let env = &env.map(|(name, value)| (name.into(), value.into())).into();
        let program = Program { env, executable: Path::new("/"), workdir };

        let to = workdir.to_str().unwrap();
        let variables = write_files(to, &pem("root"), &pem("more"), &program).unwrap();

        let trusted = |name| fs::read_to_string(&variables[name]).unwrap();
        assert_eq!(trusted("SSL_CERT_FILE"), pem("mine more"));
        assert_eq!(trusted("CURL_CA_BUNDLE"), pem("root mine more"));
        assert_eq!(trusted("DENO_CERT"), pem("mine more"));
        assert!(!variables.contains_key("PIP_CERT"), "a folder of certificates stays in use");
    }
}
