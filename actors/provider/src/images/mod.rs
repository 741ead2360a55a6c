//! Images: turns a config's `image` into a root that a runtime can mount.
//!
//! Each request is a [`Job`] on a thread of its own, so that neither TLS, hashing nor the disk
//! blocks an actor. A job finds a manifest's digest in a registry or a local source, and then
//! installs what the [`Store`] lacks of it.

mod archive;
mod challenge;
mod collect;
mod digest;
mod docker;
mod documents;
mod error;
mod export;
mod host_filter;
mod install;
mod inventory;
mod job;
mod limits;
mod package;
mod per_identity;
mod rate_limit;
mod readers;
mod registry;
mod remote;
mod sources;
mod store;
mod supplier;
mod unpack;

use std::path::Path;
use std::sync::Arc;

use purser_net::Policy;
use purser_wire::payload::Failure;
use purser_wire::payload::image::{Image, ImageSource, Revert, Versions};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use self::digest::Digest;
pub use self::docker::{DockerError, credential_programs};
pub use self::error::ImageError;
use self::job::{Job, Progress, WeakMap};
pub use self::package::LockFile;
use self::package::Packages;
pub(crate) use self::package::Request as PackageRequest;
pub(crate) use self::per_identity::ImageStores;
pub(crate) use self::registry::Access;
pub(crate) use self::sources::Tag;
use self::store::Store;
pub(crate) use self::supplier::Supplier;
use crate::runtime::{ImageProcess, Root, pod_support};

#[derive(Clone)]
pub(crate) struct Images {
    store: Arc<Store>,
    progress: Arc<WeakMap<Progress>>,
    pub(crate) packages: Arc<Packages>,
    /// Each job holds this lock shared, and a prune holds it exclusively.
    in_use: Arc<RwLock<()>>,
}

impl Images {
    fn open(folder: &Path, keeps_layers: bool) -> Result<Self, ImageError> {
        let store = Arc::new(Store::open(folder, keeps_layers)?);
        let packages = Arc::new(Packages::new(store.clone()));
        Ok(Self { store, progress: Arc::default(), packages, in_use: Arc::default() })
    }

    /// The progress of fetching this source, whichever request is doing the work.
    pub(crate) fn progress(&self, source: &ImageSource) -> Arc<Progress> {
        self.progress.get(&source.to_string())
    }

    /// The digest that this source was last found to have.
    pub(crate) async fn pinned(&self, source: &ImageSource) -> Option<String> {
        let (store, name) = (self.store.clone(), inventory::pin_name(source));
        let pin = tokio::task::spawn_blocking(move || store.read_pin(&name)).await;
        Some(pin.ok()??.digest.to_string())
    }

    /// Asks the registry what a tag names now. `None` for any other source, and before its first pull.
    pub(crate) async fn versions(
        &self,
        source: &ImageSource,
        access: Access,
    ) -> Result<Option<Versions>, Failure> {
        let (ImageSource::Registry(text), Some(installed)) =
            (source.clone(), self.pinned(source).await)
        else {
            return Ok(None);
        };
        let newest = self.run(Arc::default(), async move |job| job.newest(&text, access).await);
        let newest = newest.await.map_err(|error| error.about(source))?;
        Ok(Some(Versions { installed: Some(installed), newest: newest.to_string() }))
    }

    /// Pins a source to the digest that it had before a pull.
    pub(crate) async fn revert(&self, Revert { source, digest }: Revert) -> Result<(), Failure> {
        if let ImageSource::Package(package) = &source {
            return self.packages.revert(package, &digest).await;
        }
        let name = inventory::pin_name(&source);
        let pin = async move |job: &Job| {
            let digest = digest.parse()?;
            if !job.store.blob(digest).exists() {
                return Err(ImageError::NotInStore);
            }
            job.store.pin(&name, sources::NO_STAMP, digest)
        };
        self.run(Arc::default(), pin).await.map_err(|error| error.about(&source))
    }

    /// Refuses a local source if the runtime pulls images itself, from registries.
    pub(crate) fn check_source(&self, source: &ImageSource) -> Result<(), Failure> {
        if pod_support::is_local(source) && !self.store.keeps_layers {
            return Err(ImageError::NotInRegistry.about(source));
        }
        Ok(())
    }

    /// Gets an image and returns its digest. Dropping the future stops the work.
    pub(crate) async fn resolve(
        &self,
        source: &ImageSource,
        tag: Tag,
        access: Access,
    ) -> Result<Image, Failure> {
        let resolved = match in_place(source).await {
            Ok(Some(_)) => {
                Ok(Image { digest: Digest::of(source.to_string()).to_string(), references: vec![] })
            }
            Ok(None) => {
                let (progress, source) = (self.progress(source), source.clone());
                self.run(progress, async move |job| job.resolve(&source, tag, access).await).await
            }
            Err(error) => Err(error),
        };
        resolved.map_err(|error| error.about(source))
    }

    /// Finds a run request's image. It tries `source`, the store, a registry that the run's network
    /// allows, and the client, in that order.
    pub(crate) async fn find(
        &self,
        image: &Image,
        source: Option<&ImageSource>,
        network: Policy,
        client: Option<Supplier>,
    ) -> Result<(Root, ImageProcess), Failure> {
        if !self.store.keeps_layers {
            return self.locate(image, source, network).await;
        }
        match source {
            Some(ImageSource::Host) => {
                return Ok((self.packages.host().await, ImageProcess::default()));
            }
            Some(ImageSource::Package(package)) => {
                return self.packages.find(image).await.map_err(|error| error.about(package));
            }
            _ => {}
        }
        if let Some(source) = source
            && let Some(root) = in_place(source).await.map_err(|error| error.about(source))?
        {
            return Ok((root, ImageProcess::default()));
        }
        let wanted = image.clone();
        let found = self.run(Arc::default(), async move |job| {
            job.find(&wanted, &network, client.as_ref()).await
        });
        let installed = found.await.map_err(|error| error.about(&image.digest.escape_debug()))?;
        Ok((Root::Layers(installed.layers), installed.process))
    }

    /// Like `find`, for a runtime that pulls images itself.
    async fn locate(
        &self,
        image: &Image,
        source: Option<&ImageSource>,
        network: Policy,
    ) -> Result<(Root, ImageProcess), Failure> {
        source.map_or(Ok(()), |source| self.check_source(source))?;
        if source == Some(&ImageSource::Host) {
            return Ok((Root::Host, ImageProcess::default()));
        }
        let wanted = image.clone();
        let found = self.run(Arc::default(), async move |job| job.locate(&wanted, &network).await);
        let (reference, installed) =
            found.await.map_err(|error| error.about(&image.digest.escape_debug()))?;
        Ok((Root::Registry(reference), installed.process))
    }

    pub(crate) async fn keep_from_pruning(&self) -> OwnedRwLockReadGuard<()> {
        self.in_use.clone().read_owned().await
    }

    async fn run<T: Send + 'static>(
        &self,
        progress: Arc<Progress>,
        work: impl AsyncFnOnce(&Job) -> Result<T, ImageError> + Send + 'static,
    ) -> Result<T, ImageError> {
        let in_use = self.keep_from_pruning().await;
        let work = async move |job: &Job| {
            let _in_use = in_use;
            work(job).await
        };
        Job::run(self.store.clone(), progress, work).await
    }
}

/// The root of an image that is used in place, without the store.
async fn in_place(source: &ImageSource) -> Result<Option<Root>, ImageError> {
    match source {
        ImageSource::Host => Ok(Some(Root::Host)),
        ImageSource::Rootfs(folder) => {
            drop(tokio::fs::read_dir(folder).await.map_err(ImageError::reading(folder))?);
            Ok(Some(Root::Folder(folder.clone())))
        }
        _ => Ok(None),
    }
}
