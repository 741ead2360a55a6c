//! The user's registry settings. The installer interprets them itself. Purser passes on those that
//! apply in a container, and scans them for the hosts, files and credentials that they name.

mod npm;
mod pypi;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use purser_wire::payload::Failure;
use purser_wire::payload::package::{Ecosystem, Package, Source};
use purser_wire::payload::sandbox::Network;
use purser_wire::payload::secret::MASK;
use purser_wire::payload::trust::SYSTEM_BUNDLES;
use url::Url;

use super::error::PackageError;
use super::toolchain::{Toolchain, is_system};
use super::user::User;

/// A container's folder that is kept in memory.
const IN_MEMORY: &str = "/dev/shm";

const PROXIES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"];

/// Registries whose files are on another host.
const FILE_HOSTS: [(&str, &str); 4] = [
    ("pypi.org:443", "files.pythonhosted.org:443"),
    ("test.pypi.org:443", "test-files.pythonhosted.org:443"),
    ("npm.pkg.github.com:443", "pkg-npm.githubusercontent.com:443"),
    ("registry.npmmirror.com:443", "cdn.npmmirror.com:443"),
];

/// The suffixes of the keys that hold each kind of value, in lower case and with `-` for `_`.
const CREDENTIAL_KEYS: [&str; 6] = ["auth", "token", "password", "key", "keyfile", "client-cert"];
const PRIVATE_PATH_KEYS: [&str; 3] = ["keyfile", "certfile", "client-cert"];
const PUBLIC_PATH_KEYS: [&str; 6] = ["cafile", "cert", "cert-file", "bundle", "certs", "links"];

/// Some registries put a token in the URL's path. No ordinary path segment is this long.
const SHORTEST_TOKEN: usize = 16;

/// Does not implement `Debug`, because it holds credentials.
#[derive(Clone, Default)]
pub(super) struct Settings {
    /// Each name is one that a shell can export.
    pub(super) variables: BTreeMap<String, String>,
    /// Files' contents, by their paths in the container.
    pub(super) files: BTreeMap<String, String>,
    /// The registries, the proxies and the package's git server, as `HOST:PORT`.
    pub(super) hosts: BTreeSet<String>,
    /// The proxies among `hosts`.
    proxies: BTreeSet<String>,
    /// Whether a package's code is denied the proxies, because they reach hosts that the entry's
    /// network does not allow.
    hides_proxies: bool,
    /// The certificates in the files that the settings name, as PEM. The container's own variables
    /// would override some of these settings.
    pub(super) authorities: BTreeSet<String>,
    public_paths: BTreeSet<PathBuf>,
    private_paths: BTreeSet<PathBuf>,
    credentials: BTreeSet<String>,
}

/// Reads the settings for the package's ecosystem. It blocks.
pub(super) fn read(
    package: &Package,
    toolchain: &Toolchain,
    network: &Network,
    user: &User,
) -> Result<Settings, PackageError> {
    let mut settings = match package.ecosystem() {
        Ecosystem::Npm => npm::read(toolchain.prefix(), user)?,
        Ecosystem::Pypi => pypi::read(user)?,
    };
    // If the provider has an HTTP proxy, it uses that itself and so can check each host. The
    // container then does not get these variables.
    if !purser_net::has_http_proxy() {
        settings.take_variables(user, |name| PROXIES.contains(&&*name.to_uppercase()));
    }
    settings.hides_proxies = !settings.proxies.is_empty() && !network.has_public();
    for (registry, files) in FILE_HOSTS {
        if settings.hosts.contains(registry) {
            settings.hosts.insert(files.to_owned());
        }
    }
    if let Source::Git { url, .. } = package.source() {
        // Python learns a repository's dependencies by running its build code.
        if package.ecosystem() == Ecosystem::Pypi && settings.is_guarded() {
            return Err(PackageError::GuardedGit);
        }
        settings.hosts.extend(Url::parse(url).ok().as_ref().and_then(address));
    }
    Ok(settings)
}

impl Settings {
    /// Whether the settings hold something that no code of a package may get.
    pub(super) fn is_guarded(&self) -> bool {
        !self.credentials.is_empty() || self.hides_proxies
    }

    pub(super) fn registries(&self) -> Network {
        Network::Hosts(self.hosts.difference(&self.proxies).cloned().collect())
    }

    /// The host's files and folders that the settings name.
    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.public_paths.union(&self.private_paths)
    }

    /// What a package's own code may see.
    pub(super) fn for_package_code(&self) -> Self {
        let mut rest = self.clone();
        if std::mem::take(&mut rest.hides_proxies) {
            rest.hosts = &self.hosts - &self.proxies;
            rest.variables.retain(|name, _| !name.to_uppercase().ends_with("_PROXY"));
        }
        if self.is_guarded() {
            rest.variables.retain(|_, value| !self.credentials.iter().any(|it| value.contains(it)));
            rest.files.clear();
            rest.private_paths.clear();
            rest.credentials.clear();
        }
        rest
    }

    pub(super) fn mask(&self, text: &str) -> String {
        self.credentials.iter().fold(text.to_owned(), |text, it| text.replace(it, MASK))
    }

    pub(super) fn scrub(&self, failure: &Failure) -> Failure {
        let output: Vec<_> = failure.output().map(|line| self.mask(line)).collect();
        Failure::new("image", self.mask(&failure.to_string())).with("output", output)
    }

    fn take_variables(&mut self, user: &User, is_wanted: impl Fn(&str) -> bool) {
        let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        for (name, value) in &user.variables {
            if is_wanted(name) && is_plain(name) {
                self.scan(name, value);
                self.variables.insert(name.clone(), value.clone());
            }
        }
    }

    /// Records the hosts, files and credentials in one setting.
    fn scan(&mut self, key: &str, value: &str) {
        let key = key.trim().to_lowercase().replace('_', "-");
        let is = |ends: &[&str]| ends.iter().any(|end| key.ends_with(end));
        let value = value.trim().trim_matches(['"', '\'']);
        if is(&CREDENTIAL_KEYS) {
            self.credential(value);
        }
        // A path may have spaces, and a list of paths has them too.
        for path in value.split_whitespace().chain([value]).map(Path::new) {
            if is(&PRIVATE_PATH_KEYS) {
                self.private_paths.extend(mountable(path));
            } else if is(&PUBLIC_PATH_KEYS) && !is_system_bundle(path) {
                self.public_paths.extend(mountable(path));
                let certificates = path.is_file().then(|| purser_wire::pem::certificates(path));
                self.authorities
                    .extend(certificates.iter().flatten().flatten().map(purser_net::pem));
            }
        }
        let is_proxy = is(&["proxy"]) && !is(&["no-proxy", "noproxy"]);
        for word in value.split_whitespace() {
            let url = match word.find("://") {
                // uv can give an index a name, as `NAME=URL`.
                Some(at) => word[word[..at].rfind('=').map_or(0, |at| at + 1)..].to_owned(),
                // npm's settings turn a proxy off with these words.
                None if is_proxy && !["false", "null"].contains(&word) => format!("http://{word}"),
                None => continue,
            };
            self.scan_url(&url);
            self.proxies
                .extend(Url::parse(&url).ok().filter(|_| is_proxy).as_ref().and_then(address));
        }
    }

    fn scan_url(&mut self, text: &str) {
        // Taken from the text, since a password can keep a URL from parsing.
        let rest = text.split_once("://").map_or(text, |(_, rest)| rest);
        if let Some((login, _)) = rest.rsplit_once('@').filter(|(login, _)| !login.ends_with('/')) {
            self.credential(login);
            self.credential(login.split_once(':').map_or("", |(_, password)| password));
        }
        let Ok(url) = Url::parse(text) else { return };
        if url.scheme() == "file" {
            return self
                .public_paths
                .extend(url.to_file_path().ok().as_deref().and_then(mountable));
        }
        self.credential(url.query().unwrap_or_default());
        for word in url.path().split(['/', '-', '_', '.']) {
            if word.len() >= SHORTEST_TOKEN {
                self.credential(word);
            }
        }
        self.hosts.extend(address(&url));
    }

    fn credential(&mut self, value: &str) {
        if !value.is_empty() {
            self.credentials.insert(value.to_owned());
        }
    }
}

fn address(url: &Url) -> Option<String> {
    Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?))
}

/// The `host` image has the system bundle already, and its copy also holds the private authorities.
fn is_system_bundle(path: &Path) -> bool {
    SYSTEM_BUNDLES.map(Path::new).contains(&path)
}

/// `path`, if it exists and the `host` image lacks it.
fn mountable(path: &Path) -> Option<PathBuf> {
    (path.is_absolute() && path.exists() && !is_system(path)).then(|| path.to_owned())
}

/// The text of a settings file, if there is one, with `~/` at the start of a value expanded.
fn text(path: &Path, user: &User) -> Result<Option<String>, PackageError> {
    let mut text = match fs::read_to_string(path) {
        Ok(text) => text.trim_start_matches('\u{feff}').to_owned(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(PackageError::Settings(path.to_owned(), error)),
    };
    if let Some(home) = &user.home {
        for before in ['=', ' ', '"'] {
            text = text.replace(&format!("{before}~/"), &format!("{before}{}/", home.display()));
        }
    }
    Ok(Some(text))
}

/// The lines of an INI file that are not comments.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.trim_start().starts_with(['#', ';']))
}
