//! Images in a tar file: an OCI layout, or what `docker save` writes.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use oci_spec::image::MediaType;
use purser_wire::payload::json;
use serde::Deserialize;
use serde_json::json;

use super::ImageError;
use super::digest::Digest;
use super::documents::{self, Manifest};
use super::job::Job;
use super::limits::{Budget, MAX_BYTES};
use super::readers::{Compression, decompressed, for_each_entry};
use super::store::Blob;
use super::unpack::within_root;

/// An image has a few files for each layer. An archive with more than this is no image.
const MAX_FILES: u64 = 10_000;

/// An archive's files, copied to temporary files, since a compressed archive has no random access.
#[derive(Default)]
pub(super) struct Archive {
    files: HashMap<PathBuf, Blob>,
    /// `docker save` writes a layer that occurs twice as a link.
    links: HashMap<PathBuf, PathBuf>,
}

/// An entry of `docker save`'s `manifest.json`, which both its old and its new form have.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

impl Archive {
    pub(super) fn read(file: File, path: &Path, job: &Job) -> Result<Self, ImageError> {
        let mut archive = Self::default();
        let budget = Budget::new(MAX_BYTES, MAX_FILES);
        let read = decompressed(job.watched(file, 2)).and_then(|content| {
            for_each_entry(content, |entry| {
                budget.spend(entry.size())?;
                let name = within_root(&entry.path()?);
                let kind = entry.header().entry_type();
                if let Some(target) = entry.link_name()? {
                    let from = name.parent().filter(|_| kind.is_symlink()).unwrap_or(Path::new(""));
                    archive.links.insert(name.clone(), within_root(&from.join(target)));
                } else if kind.is_file() || kind.is_gnu_sparse() {
                    let blob = job.store.new_blob().and_then(|blob| blob.copy(entry, path));
                    archive.files.insert(name, blob.map_err(io::Error::other)?);
                }
                Ok(())
            })
        });
        read.map_err(|error| ImageError::Archive(path.to_owned(), error))?;
        Ok(archive)
    }

    pub(super) fn blob(&self, digest: Digest) -> Result<&Blob, ImageError> {
        if let Some(blob) = self.files.values().find(|blob| blob.digest == digest) {
            return Ok(blob);
        }
        self.file(&Path::new("blobs/sha256").join(digest.hex()))?;
        Err(ImageError::Mismatch(digest.to_string()))
    }

    fn file(&self, name: &Path) -> Result<&Blob, ImageError> {
        let name = within_root(name);
        let file = self.files.get(self.links.get(&name).unwrap_or(&name));
        file.ok_or_else(|| ImageError::NotInArchive(name.display().to_string()))
    }

    /// The digest of the one image of an OCI layout.
    pub(super) fn oci_image(&self) -> Result<Digest, ImageError> {
        let index = &self.file(Path::new("index.json"))?.path;
        documents::read::<Manifest>(index, "index.json")?.entry_of_layout(None)
    }

    /// Builds an OCI manifest for the one image that `docker save` wrote, since the archive may
    /// have none.
    pub(super) fn docker_manifest(&self) -> Result<bytes::Bytes, ImageError> {
        let list = &self.file(Path::new("manifest.json"))?.path;
        let images: Vec<Saved> = documents::read(list, "manifest.json")?;
        let saved = match &images[..] {
            [saved] => saved,
            [] => return Err(ImageError::Malformed("its manifest.json is empty".to_owned())),
            _ => {
                let tags = images.into_iter().flat_map(|image| image.repo_tags).flatten();
                return Err(ImageError::Several(tags.collect()));
            }
        };

        // The configuration is named for its digest, and lists those of the layers.
        let config = self.file(&saved.config)?;
        let stem = saved.config.file_stem().unwrap_or_default().to_string_lossy();
        if let Ok(named) = format!("sha256:{}", stem.trim_start_matches("sha256:")).parse() {
            Digest::verify(named, config.digest)?;
        }

        let describe = |blob: &Blob, media_type: MediaType| json!({ "digest": blob.digest, "mediaType": media_type, "size": blob.size });
        let layers = saved.layers.iter().map(|name| {
            let layer = self.file(name)?;
            let compression = Compression::of_file(&layer.path);
            let media_type = match compression.map_err(ImageError::storing(&layer.path))? {
                Compression::None => MediaType::ImageLayer,
                Compression::Gzip => MediaType::ImageLayerGzip,
                Compression::Zstd => MediaType::ImageLayerZstd,
            };
            Ok(describe(layer, media_type))
        });
        Ok(json(&json!({
            "config": describe(config, MediaType::ImageConfig),
            "layers": layers.collect::<Result<Vec<_>, ImageError>>()?,
            "mediaType": MediaType::ImageManifest,
            "schemaVersion": 2,
        })))
    }
}
