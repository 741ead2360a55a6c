//! Fetches and unpacks the parts of one image that the store lacks.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use futures_util::future::try_join_all;
use sha2::{Digest as _, Sha256};
use tokio::sync::{Semaphore, watch};

use super::ImageError;
use super::archive::Archive;
use super::digest::Digest;
use super::documents::{self, Configuration, Descriptor, Manifest};
use super::job::{Job, blocking};
use super::limits::{MAX_BYTES, MAX_DOCUMENT, MAX_LAYERS};
use super::readers::{Inspected, decompressed};
use super::remote::Remote;
use super::store::Blob;
use super::unpack::{self, unpack};
use crate::runtime::ImageProcess;

const PARALLEL_DOWNLOADS: usize = 3;
pub(super) const MAX_NESTED_INDEXES: usize = 4;

/// Where blobs come from that the store lacks.
pub(super) enum BlobSource<'a> {
    /// No source: a blob that the store lacks is an error.
    Store,
    Remote(Remote<'a>),
    Layout(&'a Path),
    Archive(&'a Archive),
}

pub(super) struct Installed {
    /// The digest of the manifest for this host.
    pub(super) digest: Digest,
    /// The lowest first.
    pub(super) layers: Vec<PathBuf>,
    pub(super) process: ImageProcess,
}

#[derive(Clone)]
struct Layer {
    packed: Descriptor,
    diff_id: Digest,
    /// Named by chain id, which covers the layers below, because unpacking consults them.
    folder: PathBuf,
}

/// Unlike in the OCI spec, the lowest layer's diff id is hashed too. Otherwise an image could use
/// another's chain id as its diff id.
pub(super) fn chain_ids(diff_ids: &[Digest]) -> impl Iterator<Item = Digest> {
    diff_ids.iter().scan(Digest::of(""), |chain_id, diff_id| {
        *chain_id = Digest::of(format!("{chain_id} {diff_id}"));
        Some(*chain_id)
    })
}

impl Job {
    /// `digest` names a manifest or an index.
    pub(super) async fn install(
        &self,
        source: &BlobSource<'_>,
        digest: Digest,
    ) -> Result<Installed, ImageError> {
        let (digest, config, packed) = self.manifest_for_this_host(source, digest).await?;
        documents::check_size(config.size)?;
        match source {
            BlobSource::Remote(remote) if !self.store.blob(config.digest).exists() => {
                self.store.keep_blob(&remote.blob(&config, self).await?)?;
            }
            _ => self.keep_local(source, config.digest, config.size)?,
        }
        let configuration: Configuration =
            documents::read(&self.store.blob(config.digest), "configuration")?;
        let process = configuration.process()?;
        if !self.store.keeps_layers {
            return Ok(Installed { digest, layers: Vec::new(), process });
        }
        let layers = self.plan(packed, &configuration.rootfs.diff_ids)?;
        self.install_layers(source, &layers).await?;
        let folders = layers.into_iter().map(|layer| layer.folder).collect();
        Ok(Installed { digest, layers: unpack::visible(folders), process })
    }

    pub(super) async fn manifest_for_this_host(
        &self,
        source: &BlobSource<'_>,
        mut digest: Digest,
    ) -> Result<(Digest, Descriptor, Vec<Descriptor>), ImageError> {
        for _ in 0..=MAX_NESTED_INDEXES {
            let path = self.store.blob(digest);
            match source {
                BlobSource::Remote(remote) if !path.exists() => {
                    self.store.keep_bytes(&remote.manifest(digest).await?)?;
                }
                _ => self.keep_local(source, digest, MAX_DOCUMENT)?,
            }
            match documents::read(&path, "manifest")? {
                Manifest { config: Some(config), layers, .. } => {
                    return Ok((digest, config, layers));
                }
                index => digest = index.entry_for_this_host()?.digest,
            }
        }
        Err(ImageError::TooLarge(format!("it nests more than {MAX_NESTED_INDEXES} indexes")))
    }

    /// Makes sure that the store has a blob, without the network. A local image's blobs are all
    /// kept, since no registry could give them to another provider.
    fn keep_local(
        &self,
        source: &BlobSource,
        digest: Digest,
        max_size: u64,
    ) -> Result<(), ImageError> {
        match source {
            _ if self.store.blob(digest).exists() => Ok(()),
            BlobSource::Archive(archive) => self.store.keep_blob(archive.blob(digest)?),
            BlobSource::Layout(folder) => {
                let path = folder.join("blobs/sha256").join(digest.hex());
                let file = File::open(&path).map_err(ImageError::reading(&path))?;
                let blob =
                    self.store.new_blob()?.copy(self.watched(file.take(max_size), 0), &path)?;
                digest.verify(blob.digest)?;
                self.store.keep_blob(&blob)
            }
            BlobSource::Store | BlobSource::Remote(_) => Err(ImageError::NotInStore),
        }
    }

    fn plan(&self, packed: Vec<Descriptor>, diff_ids: &[Digest]) -> Result<Vec<Layer>, ImageError> {
        if packed.is_empty() || packed.len() != diff_ids.len() {
            let (listed, configured) = (packed.len(), diff_ids.len());
            let text =
                format!("its manifest has {listed} layers and its configuration {configured}");
            return Err(ImageError::Malformed(text));
        }
        if packed.len() > MAX_LAYERS {
            return Err(ImageError::TooLarge(format!("it has more than {MAX_LAYERS} layers")));
        }
        if packed.iter().map(|layer| layer.size).fold(0, u64::saturating_add) > MAX_BYTES {
            return Err(ImageError::TooLarge(format!("it is over {}", ByteSize(MAX_BYTES))));
        }
        let layers = packed.into_iter().zip(diff_ids).zip(chain_ids(diff_ids));
        let layers = layers.map(|((packed, &diff_id), chain_id)| Layer {
            packed,
            diff_id,
            folder: self.store.layer(chain_id),
        });
        Ok(layers.collect())
    }

    /// Layers are fetched in parallel, and unpacked from the lowest up.
    async fn install_layers(
        &self,
        source: &BlobSource<'_>,
        layers: &[Layer],
    ) -> Result<(), ImageError> {
        let missing = || layers.iter().filter(|layer| !layer.folder.exists());
        match source {
            BlobSource::Store if missing().next().is_some() => return Err(ImageError::NotInStore),
            BlobSource::Store => return Ok(()),
            _ => self.progress.expect(missing().map(|layer| layer.packed.size).sum()),
        }
        let (downloads, ready) = (&Semaphore::new(PARALLEL_DOWNLOADS), &watch::Sender::new(0));
        let steps = layers.iter().enumerate().map(|(place, layer)| async move {
            let (was_missing, size) = (!layer.folder.exists(), layer.packed.size);
            let lock = self.store.lock(&layer.folder.to_string_lossy()).await;
            let missing = !layer.folder.exists();
            let download = match source {
                BlobSource::Remote(remote) if missing => {
                    let _permit = downloads.acquire().await;
                    Some(remote.blob(&layer.packed, self).await?)
                }
                BlobSource::Remote(_) => None,
                _ => {
                    self.keep_local(source, layer.packed.digest, size)?;
                    self.progress.pass(size * u64::from(missing));
                    None
                }
            };
            ready.subscribe().wait_for(|&layers_ready| layers_ready == place).await.ok();
            if missing {
                let (job, layer, below) = (self.clone(), layer.clone(), layers[..place].to_vec());
                let unpacked = blocking(move || {
                    let _lock = lock;
                    job.unpack_layer(&layer, download, &below)
                });
                unpacked.await?;
            } else if was_missing {
                self.progress.pass(2 * size);
            }
            ready.send_replace(place + 1);
            Ok(())
        });
        try_join_all(steps).await.map(drop)
    }

    /// The folder gets the layer's name only after its digest is verified.
    fn unpack_layer(
        &self,
        layer: &Layer,
        download: Option<Blob>,
        below: &[Layer],
    ) -> Result<(), ImageError> {
        let stored = self.store.blob(layer.packed.digest);
        let packed = download.as_ref().map_or(&*stored, |blob| &blob.path);
        let below = below.iter().map(|layer| layer.folder.clone()).collect();
        let target = self.store.new_layer()?;
        let mut hasher = Sha256::new();
        let hash = |read: &[u8]| -> io::Result<()> {
            hasher.update(read);
            Ok(())
        };
        File::open(packed)
            .and_then(|file| decompressed(self.watched(file, 1)))
            .map(|tar| Inspected(self.watched(tar, 0), hash))
            .and_then(|tar| unpack(tar, target.path(), below, &self.budget))
            .map_err(|error| ImageError::Unpack(layer.packed.digest.to_string(), error))?;
        layer.diff_id.verify(hasher.into())?;
        self.store.keep_layer(target, &layer.folder)
    }
}
