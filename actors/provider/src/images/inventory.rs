//! Lists the store's images, and removes unused ones.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use purser_wire::payload::image::ImageSource;
use purser_wire::payload::inventory::{Claim, Claimed, ListedImage, Pruned};
use serde::de::DeserializeOwned;
use tokio::sync::OwnedRwLockWriteGuard;
use tokio::time::{sleep, timeout};

use super::digest::Digest;
use super::documents::{self, Configuration, Manifest};
use super::install::{MAX_NESTED_INDEXES, chain_ids};
use super::job::blocking;
use super::registry::parse_reference;
use super::store::{Pin, Store, remove_tree};
use super::{ImageError, Images};
use crate::disk;

/// How long a prune waits for a moment in which no image is being fetched.
const PRUNE_TIMEOUT: Duration = Duration::from_secs(5);

impl Images {
    /// `running` has the digests of the images that containers have.
    pub(crate) async fn list(
        &self,
        claims: Vec<Claim>,
        running: Vec<String>,
    ) -> Result<Vec<ListedImage>, ImageError> {
        let store = self.store.clone();
        blocking(move || {
            let row = |pin: Pin| {
                let digest = pin.digest.to_string();
                let used_by = claims.iter().filter(|claim| pin.matches(claim));
                Ok(ListedImage {
                    used_by: used_by.map(|claim| claim.by.clone()).collect(),
                    bytes: parts(&store, pin.digest)?.iter().map(|part| disk::usage(part)).sum(),
                    version: super::package::version(&store, pin.digest),
                    running: running.contains(&digest),
                    name: pin.source,
                    digest,
                })
            };
            store.pins()?.into_iter().map(row).collect()
        })
        .await
    }

    /// Removes all that is neither claimed nor running. `running` is called while the store is
    /// locked, so a starting container either is in that list or fetches its image again.
    pub(crate) async fn prune(
        &self,
        claims: Vec<Claim>,
        running: impl FnOnce() -> Vec<String>,
    ) -> Result<Pruned, ImageError> {
        let alone = self.alone().await?;
        let (store, running) = (self.store.clone(), running());
        blocking(move || {
            let Needed { parts, unused, .. } = Needed::of(&store, &claims, &running)?;
            store.unfinished().clear();
            let bytes = remove(&store, alone, |entry| !parts.contains(entry))?;
            Ok(Pruned { images: unused.into_iter().map(|pin| pin.source).collect(), bytes })
        })
        .await
    }

    /// Waits until no image is being fetched. New fetches then wait until the guard is dropped.
    pub(super) async fn alone(&self) -> Result<OwnedRwLockWriteGuard<()>, ImageError> {
        // Waiting in the lock's queue would block every start until the longest download ends.
        let alone = timeout(PRUNE_TIMEOUT, async {
            loop {
                match self.in_use.clone().try_write_owned() {
                    Ok(alone) => return alone,
                    Err(_) => sleep(PRUNE_TIMEOUT / 250).await,
                }
            }
        });
        alone.await.map_err(|_| ImageError::Busy)
    }
}

/// The store, divided by whether a claim or a container needs it.
pub(super) struct Needed {
    /// The needed entries.
    pub(super) parts: HashSet<PathBuf>,
    pub(super) used: Vec<Pin>,
    pub(super) unused: Vec<Pin>,
}

impl Needed {
    pub(super) fn of(
        store: &Store,
        claims: &[Claim],
        running: &[String],
    ) -> Result<Self, ImageError> {
        let claimed = claims.iter().filter_map(|claim| match &claim.image {
            Claimed::Digest(digest) => Some(digest),
            Claimed::Source(_) => None,
        });
        let mut roots: Vec<Digest> = claimed.chain(running).flat_map(|it| it.parse()).collect();
        let (used, unused): (Vec<_>, Vec<_>) = store.pins()?.into_iter().partition(|pin| {
            roots.contains(&pin.digest) || claims.iter().any(|claim| pin.matches(claim))
        });
        roots.extend(used.iter().map(|pin| pin.digest));
        let mut needed: HashSet<_> = used.iter().map(|it| store.pin_file(&it.source)).collect();
        for root in roots {
            needed.extend(parts(store, root)?);
        }
        Ok(Self { parts: needed, used, unused })
    }
}

/// Deletes entries, and returns their size. Fetches may resume once the entries are moved out of
/// the store, before the slow deletion.
pub(super) fn remove(
    store: &Store,
    alone: OwnedRwLockWriteGuard<()>,
    picks: impl Fn(&Path) -> bool,
) -> Result<u64, ImageError> {
    let path = store.set_aside(picks)?.keep();
    drop(alone);
    let entries = path.read_dir().into_iter().flatten().flatten();
    let bytes = entries.map(|entry| disk::usage(&entry.path())).sum();
    remove_tree(&path).map_err(ImageError::storing(&path))?;
    Ok(bytes)
}

impl Pin {
    fn matches(&self, claim: &Claim) -> bool {
        match &claim.image {
            Claimed::Source(source) => super::package::source_of(&self.source) == pin_name(source),
            Claimed::Digest(digest) => self.digest.to_string() == *digest,
        }
    }
}

/// The canonical name of a source, so that all spellings of a reference share one pin.
pub(super) fn pin_name(source: &ImageSource) -> String {
    let name = source.to_string();
    match source {
        ImageSource::Registry(text) => parse_reference(text).map_or(name, |it| it.whole()),
        _ => name,
    }
}

/// Every entry of the store that belongs to an image, as far as the stored documents list them.
pub(super) fn parts(store: &Store, mut digest: Digest) -> Result<Vec<PathBuf>, ImageError> {
    let mut parts = vec![store.package(digest)];
    for _ in 0..=MAX_NESTED_INDEXES {
        parts.push(store.blob(digest));
        match document(&store.blob(digest))? {
            Some(Manifest { config: Some(config), layers, .. }) => {
                parts.extend(layers.iter().chain([&config]).map(|it| store.blob(it.digest)));
                if let Some(read) = document::<Configuration>(&store.blob(config.digest))? {
                    parts.extend(chain_ids(&read.rootfs.diff_ids).map(|id| store.layer(id)));
                }
                break;
            }
            index => match index.and_then(|it| Some(it.entry_for_this_host().ok()?.digest)) {
                Some(entry) => digest = entry,
                None => break,
            },
        }
    }
    Ok(parts)
}

/// An unreadable document is an error, because its layers would otherwise seem unused.
pub(super) fn document<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, ImageError> {
    match documents::read(path, "document") {
        Err(ImageError::Source(path, error)) if error.kind() != ErrorKind::NotFound => {
            Err(ImageError::Store(path, error))
        }
        read => Ok(read.ok()),
    }
}
