//! Images, and the extension that resolves a config's image name to a digest.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::package::Package;
use super::sandbox::Network;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Image {
    /// The manifest's digest, which is the image's identity.
    pub digest: String,
    /// Repositories that may have the image.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub references: Vec<Reference>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reference {
    /// The registry's host, and its port if it has one.
    pub registry: String,
    /// The repository's path.
    pub name: String,
}

/// An image's location, as the config gives it. Paths are absolute, and on the provider's host.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ImageSource {
    /// A reference such as `ghcr.io/acme/notes:1`.
    Registry(String),
    /// An OCI layout folder.
    Oci {
        folder: PathBuf,
        /// Which of its images; needed only if it holds several.
        tag: Option<String>,
    },
    OciArchive(PathBuf),
    /// What `docker save` writes.
    DockerArchive(PathBuf),
    /// An image of the host's Docker engine, by its name there.
    DockerDaemon(String),
    /// A folder that is used directly as the root file system.
    Rootfs(PathBuf),
    /// The host's `/usr`, read-only, and the few other files that its programs need.
    Host,
    /// Like `Host`, with this package installed.
    Package(Package),
}

impl fmt::Display for ImageSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Registry(reference) => f.write_str(reference),
            Self::Oci { folder, tag: None } => write!(f, "oci:{}", folder.display()),
            Self::Oci { folder, tag: Some(tag) } => write!(f, "oci:{}:{tag}", folder.display()),
            Self::OciArchive(file) => write!(f, "oci-archive:{}", file.display()),
            Self::DockerArchive(file) => write!(f, "docker-archive:{}", file.display()),
            Self::DockerDaemon(name) => write!(f, "docker-daemon:{name}"),
            Self::Rootfs(folder) => write!(f, "rootfs:{}", folder.display()),
            Self::Host => f.write_str("host"),
            Self::Package(package) => package.fmt(f),
        }
    }
}

/// The request of `images::resolve`. Its responses are `[0]`[`Resolving`], the last of which is
/// `Resolved`, or `[1]E`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resolve {
    pub source: ImageSource,
    /// What a package's install may reach, besides its registries.
    #[serde(default)]
    pub network: Network,
    /// If set, a pull of a package ignores its locked versions, and builds nothing if its
    /// dependency tree stays the same.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_upgrade: bool,
}

impl From<ImageSource> for Resolve {
    fn from(source: ImageSource) -> Self {
        Self { source, network: Network::default(), is_upgrade: false }
    }
}

/// A response of `images::resolve`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Resolving {
    /// The digest that the source resolved to before. Only a pull sends this, and the last one
    /// counts.
    Earlier(String),
    /// Layers are being fetched and unpacked. An image that is already there sends none of these.
    Progress {
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// A package is being installed. No progress figure is available.
    Installing,
    /// A line that the install printed, with the registry's credentials masked.
    Output(String),
    /// A host, other than a registry, to which the package's install connected.
    Used(String),
    /// The provider can now run this image.
    Resolved(Image),
}

/// The answer of `images::versions`, whose request is a [`Resolve`], is `[0]` and this, or `[1]E`.
/// It is null for a source that has not been fetched, unless that is a package which names one version.
/// An image's versions are digests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    pub installed: Option<String>,
    pub newest: String,
}

/// The request of `images::revert`, which undoes a pull. The answer is `[0]null` or `[1]E`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revert {
    pub source: ImageSource,
    /// The pull's [`Resolving::Earlier`].
    pub digest: String,
}

/// The request of the oci-manifest and oci-blob channels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    /// The digest of the manifest or the blob.
    pub digest: String,
}

/// How many unread bytes of one blob a sender may have outstanding, on each link.
pub const BLOB_WINDOW: u32 = 4 << 20;
