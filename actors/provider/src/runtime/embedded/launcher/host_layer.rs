//! The one layer of the `host` image: all of its root but the folders that are mounted from the host.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, linkat};

use crate::runtime::embedded::layout::Layout;

/// The folders of programs and libraries. All but `/usr` are links on most hosts.
pub(super) const SYSTEM_FOLDERS: [&str; 7] =
    ["usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32"];

/// The folder that holds `purser`, since `/usr` is read-only.
pub(super) const OWN_BIN: &str = "opt/purser/bin";

/// Where the browsers' own packages put them. The rest of `/opt` can hold any program's secrets.
pub(super) const BROWSER_FOLDERS: [&str; 7] = [
    "opt/brave.com/brave",
    "opt/google/chrome",
    "opt/google/chrome-beta",
    "opt/google/chrome-unstable",
    "opt/microsoft/msedge",
    "opt/microsoft/msedge-beta",
    "opt/microsoft/msedge-dev",
];

/// The other host files that programs need, on the Debian, Fedora, SUSE, Arch and Alpine families.
const COPIED: [&str; 24] = [
    "etc/alternatives",
    "etc/ca-certificates/extracted",
    "etc/chromium.d",
    "etc/chromium/master_preferences",
    "etc/crypto-policies/back-ends",
    "etc/fonts",
    "etc/ld.so.cache",
    "etc/locale.alias",
    "etc/localtime",
    "etc/mime.types",
    "etc/os-release",
    "etc/pki/ca-trust/extracted",
    "etc/pki/java",
    "etc/pki/tls/cert.pem",
    "etc/pki/tls/certs",
    "etc/pki/tls/openssl.cnf",
    "etc/protocols",
    "etc/services",
    "etc/ssl/ca-bundle.pem",
    "etc/ssl/cert.pem",
    "etc/ssl/certs",
    "etc/ssl/openssl.cnf",
    "etc/timezone",
    "var/lib/ca-certificates",
];

/// The names of Chromium's and Java's settings that can hold keys and passwords.
const NEVER_COPIED: [&str; 3] = ["apikeys", "management", "net.properties"];

const PASSWD: &str = "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/home/nobody:/bin/sh\n";
const GROUP: &str = "root:x:0:\nnogroup:x:65534:\n";

/// Builds the layer for the daemon's first `host` container. The others wait for that, then share it.
pub(super) fn ensure(layout: &Layout, hidden: &[PathBuf]) -> io::Result<()> {
    let scratch = File::open(layout.scratch())?;
    scratch.lock()?;
    if layout.host_layer().exists() {
        return Ok(());
    }
    let unfinished = tempfile::tempdir_in(layout.scratch())?;
    let layer = unfinished.path().join("layer");
    build(&layer)?;
    // A key or a token may have been left readable among the certificates that were just copied.
    for file in hidden.iter().filter_map(|path| path.canonicalize().ok()) {
        let copy = file.strip_prefix("/").map(|rest| layer.join(rest));
        if let Some(copy) =
            copy.ok().filter(|copy| copy.canonicalize().is_ok_and(|it| it == *copy && it.is_file()))
        {
            fs::remove_file(copy)?;
        }
    }
    fs::rename(layer, layout.host_layer())
}

fn build(layer: &Path) -> io::Result<()> {
    for folder in ["etc", "home", "run", "var/tmp", OWN_BIN] {
        fs::create_dir_all(layer.join(folder))?;
    }
    fs::set_permissions(layer.join("var/tmp"), Permissions::from_mode(0o1777))?;
    for name in SYSTEM_FOLDERS {
        if let Ok(target) = Path::new("/").join(name).read_link() {
            symlink(target, layer.join(name))?;
        }
    }

    copy_settings("/".as_ref(), layer)?;
    let etc = layer.join("etc");
    fs::write(etc.join("passwd"), PASSWD)?;
    fs::write(etc.join("group"), GROUP)?;

    // /proc gives the running binary, even if an upgrade has replaced its file.
    let purser = layer.join(OWN_BIN).join("purser");
    linkat(CWD, "/proc/self/exe", CWD, &purser, AtFlags::SYMLINK_FOLLOW)
        .or_else(|_| fs::copy("/proc/self/exe", &purser).map(drop))
}

fn copy_settings(host: &Path, layer: &Path) -> io::Result<()> {
    let names = host.join("etc").read_dir()?.flatten().map(|entry| entry.file_name());
    // Each distribution's Java has links to a folder such as `/etc/java-17-openjdk`.
    let java = names.filter_map(|name| name.into_string().ok());
    let java = java.filter(|name| name == "java" || name.ends_with("jdk"));
    let mut paths = java.map(|name| format!("etc/{name}")).chain(COPIED.map(String::from));
    paths.try_for_each(|path| copy_public(&host.join(&path), &layer.join(&path)))
}

/// Copies what every user of the host may read, except private keys. A mount would also show the
/// keys that operators keep among their certificates, to a container whose root can read anything.
fn copy_public(from: &Path, to: &Path) -> io::Result<()> {
    let Ok(metadata) = from.symlink_metadata() else { return Ok(()) };
    if NEVER_COPIED.iter().any(|name| from.ends_with(name)) {
        return Ok(());
    }
    if let Some(parent) = to.parent() {
        fs::create_dir_all(parent)?;
    }
    if metadata.is_symlink() {
        match linked_certificate(from) {
            Some(text) => fs::write(to, text)?,
            None => symlink(from.read_link()?, to)?,
        }
    } else if let Some(contents) = read_public(from) {
        fs::write(to, contents)?;
        fs::set_permissions(to, Permissions::from_mode(metadata.permissions().mode() & 0o755))?;
    } else if metadata.is_dir() && others_may(0o5, from) {
        for entry in from.read_dir()? {
            let name = entry?.file_name();
            copy_public(&from.join(&name), &to.join(&name))?;
        }
    }
    Ok(())
}

/// The certificate that `link` leads to, if it is public and lies outside `/usr`. The link alone
/// might lead nowhere in a container.
fn linked_certificate(link: &Path) -> Option<Vec<u8>> {
    let file = link.canonicalize().ok().filter(|file| !file.starts_with("/usr"))?;
    let is_named_so = file.extension().is_some_and(|it| it == "pem" || it == "crt");
    let is_reachable = file.ancestors().skip(1).all(|folder| others_may(0o1, folder));
    let text = (is_named_so && is_reachable).then(|| read_public(&file))??;
    has_block(&text, "CERTIFICATE").then_some(text)
}

fn read_public(file: &Path) -> Option<Vec<u8>> {
    let contents = (file.is_file() && others_may(0o4, file)).then(|| fs::read(file))?.ok()?;
    (!has_block(&contents, "PRIVATE KEY")).then_some(contents)
}

/// Whether the text has a PEM block of this kind.
fn has_block(text: &[u8], kind: &str) -> bool {
    String::from_utf8_lossy(text).contains(&format!("{kind}-----"))
}

fn others_may(bits: u32, path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.permissions().mode() & bits == bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_everyone_may_read_is_copied() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let certs = from.path().join("certs");
        fs::create_dir_all(certs.join("private")).unwrap();
        for (name, mode) in [("ca.pem", 0o644), ("key.pem", 0o640), ("private/key", 0o644)] {
            fs::write(certs.join(name), name).unwrap();
            fs::set_permissions(certs.join(name), Permissions::from_mode(mode)).unwrap();
        }
        fs::set_permissions(certs.join("private"), Permissions::from_mode(0o710)).unwrap();

        copy_public(&certs, to.path()).unwrap();

        let copied: Vec<_> =
            to.path().read_dir().unwrap().map(|e| e.unwrap().file_name()).collect();
        assert_eq!(copied, ["ca.pem"]);
    }

    #[test]
    fn javas_settings_and_linked_certificates_are_copied_but_no_key_or_password() {
        let public = Permissions::from_mode(0o755);
        let host = tempfile::Builder::new().permissions(public).tempdir_in("/tmp").unwrap();
        let layer = tempfile::tempdir().unwrap();
        let certificate = "-----BEGIN CERTIFICATE-----";
        let files = [
            ("etc/java-17-openjdk/security/java.security", "", true),
            ("etc/java-17-openjdk/management/jmxremote.password", "", false),
            ("var/lib/ca-certificates/java-cacerts", "", true),
            ("etc/ssl/certs/both.pem", "-----BEGIN RSA PRIVATE KEY-----", false),
            ("etc/company/ca.crt", certificate, false),
            ("etc/company/token.pem", "token", false),
            ("etc/closed/hidden.crt", certificate, false),
        ];
        for (path, text, _) in files {
            fs::create_dir_all(host.path().join(path).parent().unwrap()).unwrap();
            fs::write(host.path().join(path), text).unwrap();
        }
        fs::set_permissions(host.path().join("etc/closed"), Permissions::from_mode(0o700)).unwrap();
        let links = ["company/ca.crt", "company/token.pem", "closed/hidden.crt"];
        let link = |target: &str| format!("etc/ssl/certs/{}", target.replace('/', "-"));
        for target in links {
            symlink(format!("../../{target}"), host.path().join(link(target))).unwrap();
        }

        copy_settings(host.path(), layer.path()).unwrap();

        for (path, _, is_copied) in files {
            assert_eq!(layer.path().join(path).exists(), is_copied, "{path}");
        }
        assert_eq!(links.map(|it| layer.path().join(link(it)).exists()), [true, false, false]);
    }
}
