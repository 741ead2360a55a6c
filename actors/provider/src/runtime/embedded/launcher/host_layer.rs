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

/// What programs need of `/etc`, on the Debian, Fedora, Arch and Alpine families.
const FROM_ETC: [&str; 17] = [
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies/back-ends",
    "ld.so.cache",
    "localtime",
    "mime.types",
    "os-release",
    "pki/ca-trust/extracted",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "protocols",
    "services",
    "ssl/ca-bundle.pem",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
];

const PASSWD: &str = "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/home/nobody:/bin/sh\n";
const GROUP: &str = "root:x:0:\nnogroup:x:65534:\n";

/// Builds it for the daemon's first `host` container. The others wait for that, then share it.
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
        let copy = file.strip_prefix("/etc").map(|rest| layer.join("etc").join(rest));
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

    let etc = layer.join("etc");
    for name in FROM_ETC {
        copy_public(&Path::new("/etc").join(name), &etc.join(name))?;
    }
    fs::write(etc.join("passwd"), PASSWD)?;
    fs::write(etc.join("group"), GROUP)?;

    // /proc gives the running binary, even if an upgrade has replaced its file.
    let purser = layer.join(OWN_BIN).join("purser");
    linkat(CWD, "/proc/self/exe", CWD, &purser, AtFlags::SYMLINK_FOLLOW)
        .or_else(|_| fs::copy("/proc/self/exe", &purser).map(drop))
}

/// Copies what every user of the host may read. A mount would also show the private keys that
/// operators keep among their certificates, to a container whose root can read anything.
fn copy_public(from: &Path, to: &Path) -> io::Result<()> {
    let Ok(metadata) = from.symlink_metadata() else { return Ok(()) };
    let others_may = |bits| metadata.permissions().mode() & bits == bits;
    if let Some(parent) = to.parent() {
        fs::create_dir_all(parent)?;
    }
    if metadata.is_symlink() {
        symlink(from.read_link()?, to)?;
    } else if metadata.is_file() && others_may(0o4) {
        fs::copy(from, to)?;
    } else if metadata.is_dir() && others_may(0o5) {
        for entry in from.read_dir()? {
            let name = entry?.file_name();
            copy_public(&from.join(&name), &to.join(&name))?;
        }
    }
    Ok(())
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
}
