//! A finished install, and how it is found in the store.

use std::fs;
use std::path::{Path, PathBuf};

use purser_wire::payload::json;
use purser_wire::payload::package::{self, Ecosystem, Package};
use purser_wire::payload::sandbox::Network;
use serde::{Deserialize, Serialize};

use super::installer::Report;
use super::lock::Locked;
use super::reach::Reach;
use super::toolchain::Toolchain;
use super::tree::Tree;
use crate::images::ImageError;
use crate::images::digest::Digest;
use crate::images::store::Store;

/// Separates the package from a network's hash in the name of an extra pin. A package gets such a
/// pin for each network that its first install does not suit.
const FOR_NETWORK: &str = " --network ";

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    /// A random id, because two installs of one version can differ in their dependencies.
    pub(super) id: String,
    pub(super) package: Package,
    pub(super) toolchain: Toolchain,
    /// Absent from the records of Purser 0.1.0.
    pub(super) tree: Option<Tree>,
    #[serde(default)]
    pub(super) reach: Reach,
    #[serde(flatten)]
    pub(super) report: Report,
}

/// A record, and the pin that names it.
pub(super) struct Install {
    pub(super) pin: String,
    stamp: String,
    pub(super) digest: Digest,
    pub(super) record: Record,
}

impl Install {
    /// The package's installs that may serve this network.
    pub(super) fn all(store: &Store, package: &Package, network: &Network) -> Vec<Self> {
        let read = |name: String| {
            let pin = store.read_pin(&name)?;
            let record = Record::read(store, pin.digest).ok()?;
            Some(Self { pin: name, stamp: pin.stamp, digest: pin.digest, record })
        };
        [package.to_string(), further_pin(package, network)].into_iter().filter_map(read).collect()
    }

    /// Whether it can still run, and is what the lock says.
    pub(super) fn is_current(&self, locked: Option<&Locked>) -> bool {
        let is_it =
            |locked: &Locked| locked.stamp(&self.record.platform()) == Some(self.stamp.clone());
        self.record.toolchain.exists() && locked.is_none_or(is_it)
    }
}

pub(super) fn further_pin(package: &Package, network: &Network) -> String {
    format!("{package}{FOR_NETWORK}{}", &Digest::of(json(network)).hex()[..12])
}

/// The source that a pin belongs to.
pub(in crate::images) fn source_of(pin: &str) -> &str {
    pin.split_once(FOR_NETWORK).map_or(pin, |(package, _)| package)
}

impl Record {
    pub(super) fn read(store: &Store, digest: Digest) -> Result<Self, ImageError> {
        let text = fs::read(store.blob(digest)).ok().filter(|_| store.package(digest).is_dir());
        text.and_then(|text| serde_json::from_slice(&text).ok()).ok_or(ImageError::NotInStore)
    }

    pub(super) fn platform(&self) -> String {
        self.toolchain.platform(self.package.ecosystem())
    }

    /// Pins `name` to this record, whose digest is `digest`. The pin's stamp is made from the
    /// record's tree, or from `locked` if the record has no tree.
    pub(super) fn pin(
        &self,
        store: &Store,
        name: &str,
        digest: Digest,
        locked: Option<&Locked>,
    ) -> Result<(), ImageError> {
        let version = &self.report.version;
        let own =
            self.tree.clone().map(|it| Locked::after(None, true, version, self.platform(), it));
        let stamp = own.as_ref().or(locked).and_then(|locked| locked.stamp(&self.platform()));
        store.pin(name, &stamp.unwrap_or_default(), digest)
    }

    /// The folder of its executables.
    pub(super) fn programs(&self) -> PathBuf {
        Path::new(package::FOLDER).join(match self.package.ecosystem() {
            Ecosystem::Npm => "node_modules/.bin",
            Ecosystem::Pypi => "bin",
        })
    }

    /// The package's only executable, or the one that is named after the package. Otherwise a
    /// command that prints an error.
    pub(super) fn command(&self) -> Vec<String> {
        let plain = |name: &str| name.to_lowercase().replace(['_', '.'], "-");
        let name = self.report.name.as_deref().unwrap_or(self.package.name());
        let own_name = plain(name.rsplit('/').next().unwrap_or_default());
        let chosen = match self.report.executables.as_slice() {
            [only] => Some(only),
            several => several.iter().find(|name| plain(name) == own_name),
        };
        if let Some(name) = chosen {
            return vec![format!("{}/{name}", self.programs().display())];
        }
        let advice = format!(
            "the executables of {} are {:?}; say what to run with `command`",
            self.package, self.report.executables
        );
        ["sh", "-c", "echo \"$0\" >&2; exit 127", &advice].map(String::from).into()
    }
}
