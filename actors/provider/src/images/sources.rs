//! Finds the digest to install for a source or a run request.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use oci_spec::distribution::Reference;
use purser_net::Policy;
use purser_wire::payload::image::{self, Image, ImageSource};

use super::ImageError;
use super::archive::Archive;
use super::digest::Digest;
use super::docker;
use super::documents::{self, Manifest};
use super::host_filter::HostFilter;
use super::install::{BlobSource, Installed};
use super::job::Job;
use super::registry::{Access, Repository, parse_reference};
use super::remote::Remote;
use super::supplier::Supplier;

/// A tag is looked up only once, so its pin has a constant stamp.
pub(super) const NO_STAMP: &str = "";

/// Which image a tag stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tag {
    /// The one that it named when it was last looked up.
    AsPinned,
    /// The one that it names now. The pin is updated once that image is installed.
    Latest,
}

impl Job {
    pub(super) async fn resolve(
        &self,
        source: &ImageSource,
        tag: Tag,
        access: Access,
    ) -> Result<Image, ImageError> {
        let mut references = Vec::new();
        let digest = match source {
            ImageSource::Registry(text) => {
                let reference = parse_reference(text)?;
                references.push(image::Reference {
                    registry: reference.registry().to_owned(),
                    name: reference.repository().to_owned(),
                });
                let filter = (access == Access::Public).then(HostFilter::public);
                self.pull(&reference, tag, access, filter).await?.digest
            }
            ImageSource::Oci { folder, tag } => {
                let name = source.to_string();
                let _lock = self.store.lock(&name).await;
                let index: Manifest = documents::read(&folder.join("index.json"), "index.json")?;
                let digest = index.entry_of_layout(tag.as_deref())?;
                let digest = self.install(&BlobSource::Layout(folder), digest).await?.digest;
                self.pin(&name, digest)?;
                digest
            }
            ImageSource::OciArchive(path) => self.load(source, path, Archive::oci_image).await?,
            ImageSource::DockerArchive(path) => {
                let manifest =
                    |archive: &Archive| self.store.keep_bytes(&archive.docker_manifest()?);
                self.load(source, path, manifest).await?
            }
            ImageSource::DockerDaemon(name) => self.copy_from_engine(source, name, tag).await?,
            // These are used in place, or installed by containers.
            ImageSource::Host | ImageSource::Rootfs(_) | ImageSource::Package(_) => {
                return Err(ImageError::NotInStore);
            }
        };
        Ok(Image { digest: digest.to_string(), references })
    }

    /// The digest that a pull would get. Only manifests are fetched.
    pub(super) async fn newest(&self, text: &str, access: Access) -> Result<Digest, ImageError> {
        let reference = parse_reference(text)?;
        let filter = (access == Access::Public).then(HostFilter::public);
        let repository = Repository::new(&reference, access, filter, &self.store.rate_limits)?;
        let digest = match reference.digest() {
            Some(digest) => digest.parse()?,
            None => self.store.keep_bytes(&repository.manifest(None).await?)?,
        };
        let source = BlobSource::Remote(Remote::Registry(&repository));
        Ok(self.manifest_for_this_host(&source, digest).await?.0)
    }

    pub(super) async fn find(
        &self,
        image: &Image,
        network: &Policy,
        client: Option<&Supplier>,
    ) -> Result<Installed, ImageError> {
        let digest: Digest = image.digest.parse()?;
        if let Some(installed) = self.stored(Some(digest)).await? {
            return Ok(installed);
        }
        let mut pulled = Err(ImageError::NotInStore);
        for image::Reference { registry, name } in &image.references {
            pulled = match parse_reference(&format!("{registry}/{name}@{digest}")) {
                // An agent's program may have chosen this reference, so pull it with no login, and
                // only within the run's network.
                Ok(reference) => {
                    let filter = HostFilter::of_run(network.clone());
                    self.pull(&reference, Tag::AsPinned, Access::Anonymous, Some(filter)).await
                }
                Err(error) => Err(error),
            };
            if pulled.is_ok() {
                break;
            }
        }
        match client {
            Some(client) if pulled.is_err() && client.has(image).await? => {
                self.install(&BlobSource::Remote(Remote::Client(client)), digest).await
            }
            _ => pulled,
        }
    }

    /// Where a cluster's nodes can pull the image. It must be a repository that this store has
    /// pulled from, or that the run's network allows, since a program may have named it.
    pub(super) async fn locate(
        &self,
        image: &Image,
        network: &Policy,
    ) -> Result<(String, Installed), ImageError> {
        let digest: Digest = image.digest.parse()?;
        let pins = self.store.pins()?;
        let pulled: Vec<_> = pins.iter().flat_map(|pin| parse_reference(&pin.source)).collect();
        let filter = || Some(HostFilter::of_run(network.clone()));
        let check = async |image::Reference { registry, name }: &image::Reference| {
            let reference = parse_reference(&format!("{registry}/{name}@{digest}"))?;
            let is_same = |it: &Reference| {
                it.registry() == reference.registry() && it.repository() == reference.repository()
            };
            if !pulled.iter().any(is_same) {
                let repository = Repository::new(
                    &reference,
                    Access::Anonymous,
                    filter(),
                    &self.store.rate_limits,
                )?;
                Remote::Registry(&repository).manifest(digest).await?;
            }
            let installed =
                self.pull(&reference, Tag::AsPinned, Access::Anonymous, filter()).await?;
            let (registry, name) = (reference.registry(), reference.repository());
            Ok((format!("{registry}/{name}@{}", installed.digest), installed))
        };
        let mut located = Err(ImageError::NotInRegistry);
        for reference in &image.references {
            located = check(reference).await;
            if located.is_ok() {
                break;
            }
        }
        located
    }

    /// The image, if the store has all of it.
    async fn stored(&self, digest: Option<Digest>) -> Result<Option<Installed>, ImageError> {
        let Some(digest) = digest else { return Ok(None) };
        match self.install(&BlobSource::Store, digest).await {
            Err(ImageError::NotInStore) => Ok(None),
            installed => installed.map(Some),
        }
    }

    async fn pull(
        &self,
        reference: &Reference,
        tag: Tag,
        access: Access,
        filter: Option<HostFilter>,
    ) -> Result<Installed, ImageError> {
        let name = reference.whole();
        let (_lock, pinned) = self.lock_name(&name, tag).await;
        let named = reference.digest().map(str::parse).transpose()?;
        let known = named.or(pinned);
        let installed = match self.stored(known).await? {
            Some(installed) => installed,
            None => {
                let repository =
                    Repository::new(reference, access, filter, &self.store.rate_limits)?;
                let digest = match known {
                    Some(digest) => digest,
                    None => self.store.keep_bytes(&repository.manifest(None).await?)?,
                };
                self.install(&BlobSource::Remote(Remote::Registry(&repository)), digest).await?
            }
        };
        // Leave an existing pin alone: an explicit pull may have changed it meanwhile.
        if pinned.is_none() {
            self.pin(&name, named.unwrap_or(installed.digest))?;
        }
        Ok(installed)
    }

    async fn copy_from_engine(
        &self,
        source: &ImageSource,
        image: &str,
        tag: Tag,
    ) -> Result<Digest, ImageError> {
        let name = source.to_string();
        let (_lock, pinned) = self.lock_name(&name, tag).await;
        if let Some(installed) = self.stored(pinned).await? {
            return Ok(installed.digest);
        }
        let saved = docker::save(image, self).await?;
        self.progress.expect(saved.size);
        let file = File::open(&saved.path).map_err(ImageError::storing(&saved.path))?;
        drop(saved);
        let archive = Archive::read(file, Path::new(&name), self)?;
        let manifest = self.store.keep_bytes(&archive.docker_manifest()?)?;
        let digest = self.install(&BlobSource::Archive(&archive), manifest).await?.digest;
        self.pin(&name, digest)?;
        Ok(digest)
    }

    /// Locks a name, and returns its pin if `tag` uses pins. An explicit pull takes a separate
    /// lock, so that containers start from the old image while the new one downloads.
    async fn lock_name(&self, name: &str, tag: Tag) -> (impl Sized + use<>, Option<Digest>) {
        match tag {
            Tag::AsPinned => (self.store.lock(name).await, self.store.pinned(name, NO_STAMP)),
            Tag::Latest => (self.store.lock(&format!("pull {name}")).await, None),
        }
    }

    fn pin(&self, name: &str, digest: Digest) -> Result<(), ImageError> {
        match self.store.pinned(name, NO_STAMP) == Some(digest) {
            true => Ok(()),
            false => self.store.pin(name, NO_STAMP, digest),
        }
    }

    /// Reads an archive, unless the file is as it was the last time.
    async fn load(
        &self,
        source: &ImageSource,
        path: &Path,
        manifest: impl FnOnce(&Archive) -> Result<Digest, ImageError>,
    ) -> Result<Digest, ImageError> {
        let name = source.to_string();
        let _lock = self.store.lock(&name).await;
        let file = File::open(path).map_err(ImageError::reading(path))?;
        let state = file.metadata().map_err(ImageError::reading(path))?;
        // Unlike mtime, ctime cannot be set back.
        let stamp =
            format!("{} {} {}.{}", state.ino(), state.len(), state.ctime(), state.ctime_nsec());
        if let Some(installed) = self.stored(self.store.pinned(&name, &stamp)).await? {
            return Ok(installed.digest);
        }
        self.progress.expect(state.len());
        let archive = Archive::read(file, path, self)?;
        let installed = self.install(&BlobSource::Archive(&archive), manifest(&archive)?).await?;
        self.store.pin(&name, &stamp, installed.digest)?;
        Ok(installed.digest)
    }
}
