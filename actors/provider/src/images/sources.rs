//! From a source or a run request to the digest that is to be installed.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use oci_spec::distribution::Reference;
use purser_wire::payload::image::{self, Image, ImageSource};

use super::ImageError;
use super::archive::Archive;
use super::digest::Digest;
use super::documents::{self, Manifest};
use super::install::{Installed, Origin};
use super::job::Job;
use super::registry::{Repository, parse_reference};
use super::remote::Remote;
use super::supplier::Supplier;

/// A tag is read once, so its pin has no stamp that could change.
pub(super) const FOR_EVER: &str = "";

impl Job {
    pub(super) async fn resolve(&self, source: &ImageSource) -> Result<Image, ImageError> {
        let mut references = Vec::new();
        let digest = match source {
            ImageSource::Registry(text) => {
                let reference = parse_reference(text)?;
                references.push(image::Reference {
                    registry: reference.registry().to_owned(),
                    name: reference.repository().to_owned(),
                });
                self.pull(&reference).await?.digest
            }
            ImageSource::Oci { folder, tag } => {
                let _turn = self.store.turn(&source.to_string()).await;
                let index: Manifest = documents::read(&folder.join("index.json"), "index.json")?;
                let digest = index.entry_of_layout(tag.as_deref())?;
                self.install(&Origin::Layout(folder), digest).await?.digest
            }
            ImageSource::OciArchive(path) => self.load(source, path, Archive::oci_image).await?,
            ImageSource::DockerArchive(path) => {
                let manifest =
                    |archive: &Archive| self.store.keep_bytes(&archive.docker_manifest()?);
                self.load(source, path, manifest).await?
            }
            // These are used where they lie, or installed by containers.
            ImageSource::Host | ImageSource::Rootfs(_) | ImageSource::Package(_) => {
                return Err(ImageError::NotInStore);
            }
        };
        Ok(Image { digest: digest.to_string(), references })
    }

    pub(super) async fn find(
        &self,
        image: &Image,
        client: Option<&Supplier>,
    ) -> Result<Installed, ImageError> {
        let digest: Digest = image.digest.parse()?;
        if let Some(installed) = self.stored(Some(digest)).await? {
            return Ok(installed);
        }
        let mut pulled = Err(ImageError::NotInStore);
        for image::Reference { registry, name } in &image.references {
            pulled = match parse_reference(&format!("{registry}/{name}@{digest}")) {
                Ok(reference) => self.pull(&reference).await,
                Err(error) => Err(error),
            };
            if pulled.is_ok() {
                break;
            }
        }
        match client {
            Some(client) if pulled.is_err() && client.has(image).await? => {
                self.install(&Origin::Remote(Remote::Client(client)), digest).await
            }
            _ => pulled,
        }
    }

    /// The image, if the store has all of it.
    async fn stored(&self, digest: Option<Digest>) -> Result<Option<Installed>, ImageError> {
        let Some(digest) = digest else { return Ok(None) };
        match self.install(&Origin::Store, digest).await {
            Err(ImageError::NotInStore) => Ok(None),
            installed => installed.map(Some),
        }
    }

    async fn pull(&self, reference: &Reference) -> Result<Installed, ImageError> {
        let name = reference.whole();
        let _turn = self.store.turn(&name).await;
        let named = reference.digest().map(str::parse).transpose()?;
        let known = named.or_else(|| self.store.pinned(&name, FOR_EVER));
        if let Some(installed) = self.stored(known).await? {
            return Ok(installed);
        }
        let repository = Repository::new(reference)?;
        let digest = match known {
            Some(digest) => digest,
            None => self.store.keep_bytes(&repository.manifest(None).await?)?,
        };
        let installed =
            self.install(&Origin::Remote(Remote::Registry(&repository)), digest).await?;
        if known.is_none() {
            self.store.pin(&name, FOR_EVER, installed.digest)?;
        }
        Ok(installed)
    }

    /// Reads an archive, unless the file is as it was the last time.
    async fn load(
        &self,
        source: &ImageSource,
        path: &Path,
        manifest: impl FnOnce(&Archive) -> Result<Digest, ImageError>,
    ) -> Result<Digest, ImageError> {
        let name = source.to_string();
        let _turn = self.store.turn(&name).await;
        let file = File::open(path).map_err(ImageError::reading(path))?;
        let state = file.metadata().map_err(ImageError::reading(path))?;
        // Unlike the time of modification, that of the last change cannot be set back.
        let stamp =
            format!("{} {} {}.{}", state.ino(), state.len(), state.ctime(), state.ctime_nsec());
        if let Some(installed) = self.stored(self.store.pinned(&name, &stamp)).await? {
            return Ok(installed.digest);
        }
        self.progress.expect(state.len());
        let archive = Archive::read(file, path, self)?;
        let installed = self.install(&Origin::Archive(&archive), manifest(&archive)?).await?;
        self.store.pin(&name, &stamp, installed.digest)?;
        Ok(installed.digest)
    }
}
