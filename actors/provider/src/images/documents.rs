//! The parts of indexes, manifests and configurations that are needed to run an image.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use oci_spec::image::Arch;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use super::ImageError;
use super::digest::Digest;
use super::limits::MAX_DOCUMENT;
use crate::runtime::ImageProcess;

const TAG: &str = "org.opencontainers.image.ref.name";
/// Marks an attestation, which an index lists as if it were an image.
const REFERENCE_TYPE: &str = "vnd.docker.reference.type";

pub(super) fn read<T: DeserializeOwned>(path: &Path, what: &str) -> Result<T, ImageError> {
    let mut content = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_DOCUMENT + 1).read_to_end(&mut content))
        .map_err(ImageError::reading(path))?;
    check_size(content.len() as u64)?;
    serde_json::from_slice(&content)
        .map_err(|error| ImageError::Malformed(format!("its {what} does not decode: {error}")))
}

pub(super) fn check_size(size: u64) -> Result<(), ImageError> {
    if size > MAX_DOCUMENT {
        let text = format!("a manifest or configuration is over {} MiB", MAX_DOCUMENT >> 20);
        return Err(ImageError::TooLarge(text));
    }
    Ok(())
}

/// Go writes an empty list or map as `null`.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

#[derive(Clone, Deserialize)]
pub(super) struct Descriptor {
    pub(super) digest: Digest,
    pub(super) size: u64,
    platform: Option<Platform>,
    #[serde(default, deserialize_with = "nullable")]
    annotations: HashMap<String, String>,
}

impl Descriptor {
    fn tag(&self) -> Option<&str> {
        self.annotations.get(TAG).map(String::as_str)
    }

    fn is_attestation(&self) -> bool {
        self.annotations.contains_key(REFERENCE_TYPE)
            || self.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn host() -> Self {
        Self { os: "linux".to_owned(), architecture: Arch::default().to_string(), variant: None }
    }

    fn runs_here(&self) -> bool {
        let host = Self::host();
        let fits = |stated: &str, actual: &str| stated.is_empty() || stated == actual;
        fits(&self.os, &host.os) && fits(&self.architecture, &host.architecture)
    }

    fn none_of<'a>(offered: impl IntoIterator<Item = &'a Self>) -> ImageError {
        let offered: Vec<_> = offered.into_iter().map(Self::to_string).collect();
        if offered.is_empty() {
            return ImageError::Malformed("it has neither layers nor a list of images".to_owned());
        }
        ImageError::Platform { wanted: Self::host().to_string(), offered: offered.join(", ") }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os.escape_debug(), self.architecture.escape_debug())
    }
}

/// A manifest if it has a `config`, and otherwise an index. Their media type is optional.
#[derive(Deserialize)]
pub(super) struct Manifest {
    #[serde(rename = "mediaType")]
    pub(super) media_type: Option<String>,
    pub(super) config: Option<Descriptor>,
    #[serde(default, deserialize_with = "nullable")]
    pub(super) layers: Vec<Descriptor>,
    #[serde(default, deserialize_with = "nullable")]
    manifests: Vec<Descriptor>,
}

impl Manifest {
    /// The index's entry for this host. Of several variants, the lowest runs on the most processors.
    pub(super) fn entry_for_this_host(&self) -> Result<&Descriptor, ImageError> {
        let images = || self.manifests.iter().filter(|entry| !entry.is_attestation());
        images()
            .filter(|entry| entry.platform.as_ref().is_none_or(Platform::runs_here))
            .min_by_key(|entry| {
                (entry.platform.is_none(), entry.platform.as_ref().map(|p| &p.variant))
            })
            .ok_or_else(|| Platform::none_of(images().filter_map(|entry| entry.platform.as_ref())))
    }

    /// The entry of a layout's `index.json` that has this tag, or else its only one.
    pub(super) fn entry_of_layout(mut self, tag: Option<&str>) -> Result<Digest, ImageError> {
        self.manifests.retain(|entry| !entry.is_attestation());
        let tags: BTreeSet<_> = self.manifests.iter().filter_map(Descriptor::tag).collect();
        let tags: Vec<_> = tags.into_iter().map(str::to_owned).collect();
        if let Some(tag) = tag {
            // Some tools record the whole reference as the tag.
            let whole = |name: &str| name.rsplit_once(':').is_some_and(|(_, end)| end == tag);
            self.manifests
                .retain(|entry| entry.tag().is_some_and(|name| name == tag || whole(name)));
            if self.manifests.is_empty() {
                return Err(ImageError::NoSuchTag { tag: tag.to_owned(), tags });
            }
        }
        let chosen = self.entry_for_this_host()?;
        let is_rival = |other: &Descriptor| {
            other.digest != chosen.digest
                && (other.tag() != chosen.tag() || other.platform.is_none())
        };
        if self.manifests.iter().any(is_rival) {
            return Err(ImageError::Several(tags));
        }
        Ok(chosen.digest)
    }
}

#[derive(Deserialize)]
pub(super) struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    #[serde(default, deserialize_with = "nullable")]
    config: Process,
    pub(super) rootfs: Rootfs,
}

#[derive(Deserialize)]
pub(super) struct Rootfs {
    /// The digests of the layers once they are decompressed.
    #[serde(deserialize_with = "nullable")]
    pub(super) diff_ids: Vec<Digest>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
}

impl Configuration {
    /// How the program is run, if it can run on this host.
    pub(super) fn process(&self) -> Result<ImageProcess, ImageError> {
        if !self.platform.runs_here() {
            return Err(Platform::none_of([&self.platform]));
        }
        let Process { entrypoint, cmd, env, working_dir, user } = &self.config;
        Ok(ImageProcess {
            entrypoint: entrypoint.clone().unwrap_or_default(),
            cmd: cmd.clone().unwrap_or_default(),
            env: env.clone().unwrap_or_default(),
            workdir: working_dir.clone().filter(|folder| !folder.is_empty()),
            user: user.clone().filter(|user| !user.is_empty()),
        })
    }
}
