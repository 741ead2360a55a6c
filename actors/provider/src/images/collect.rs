//! Removes unused images and packages that can be fetched again, once they take too much space.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::File;
use std::path::PathBuf;
use std::time::SystemTime;

use purser_wire::payload::inventory::{Claim, Pruned};

use super::digest::Digest;
use super::documents::Manifest;
use super::inventory::{Needed, document, parts, remove};
use super::job::blocking;
use super::store::{Pin, Store};
use super::{ImageError, Images};
use crate::disk;

impl Images {
    /// Keeps at most `keep` bytes of unused images, preferring the most recently needed. `running`
    /// is as in `prune`.
    pub(crate) async fn collect(
        &self,
        claims: Vec<Claim>,
        keep: u64,
        running: impl Fn() -> Vec<String>,
    ) -> Result<Pruned, ImageError> {
        // Measuring is slow, so it is done before the store is locked.
        let (store, wanted, in_use) = (self.store.clone(), claims.clone(), running());
        let excess =
            blocking(move || Inventory::of(&store, &wanted, &in_use).map(|it| it.excess(keep)))
                .await?;
        if excess.is_empty() {
            return Ok(Pruned { images: Vec::new(), bytes: 0 });
        }
        let alone = self.alone().await?;
        let (store, running) = (self.store.clone(), running());
        blocking(move || {
            let Inventory { mut kept, spare } = Inventory::of(&store, &claims, &running)?;
            let (mut doomed, mut images) = (HashSet::new(), Vec::new());
            for Spare { digest, parts, sources, .. } in spare {
                if excess.contains(&digest) {
                    doomed.extend(sources.iter().map(|it| store.pin_file(it)).chain(parts));
                    images.extend(sources);
                } else {
                    kept.extend(parts);
                }
            }
            let bytes = remove(&store, alone, |it| doomed.contains(it) && !kept.contains(it))?;
            Ok(Pruned { images, bytes })
        })
        .await
    }
}

struct Inventory {
    /// The entries that must stay.
    kept: HashSet<PathBuf>,
    /// The most recently needed first.
    spare: Vec<Spare>,
}

/// An image or a package that may be removed.
struct Spare {
    digest: Digest,
    parts: Vec<PathBuf>,
    /// The names that are pinned to it. An old version has none.
    sources: Vec<String>,
    last_needed: Option<SystemTime>,
}

impl Inventory {
    fn of(store: &Store, claims: &[Claim], running: &[String]) -> Result<Self, ImageError> {
        let Needed { parts: mut kept, used, unused } = Needed::of(store, claims, running)?;
        // The modification time of an image's top-level document records when it was last needed.
        for pin in &used {
            File::open(store.blob(pin.digest))
                .and_then(|it| it.set_modified(SystemTime::now()))
                .ok();
        }
        let irreplaceable = unused.iter().filter(|pin| !pin.can_be_fetched()).map(|pin| pin.digest);
        for digest in used.iter().filter_map(|pin| pin.earlier).chain(irreplaceable) {
            kept.extend(parts(store, digest)?);
        }

        let mut spare = Vec::new();
        for digest in store.blobs()? {
            let pins = unused.iter().filter(|pin| pin.digest == digest);
            let sources = Vec::from_iter(pins.map(|pin| pin.source.clone()));
            let manifest = document::<Manifest>(&store.blob(digest))?;
            let layers = manifest.map(|it| it.layers).unwrap_or_default();
            // Only an imported image has its packed layers in the store.
            if layers.iter().any(|layer| store.blob(layer.digest).exists()) {
                kept.extend(parts(store, digest)?);
            } else if !layers.is_empty() || !sources.is_empty() || store.package(digest).exists() {
                let last_needed = store.blob(digest).metadata().and_then(|it| it.modified()).ok();
                spare.push(Spare { digest, parts: parts(store, digest)?, sources, last_needed });
            }
        }
        spare.retain(|image| !kept.contains(&store.blob(image.digest)));
        spare.sort_by_key(|image| Reverse(image.last_needed));
        Ok(Self { kept, spare })
    }

    /// The images that do not fit in `room`. A shared layer is counted once, for the first image
    /// that is kept with it.
    fn excess(mut self, mut room: u64) -> HashSet<Digest> {
        let mut excess = HashSet::new();
        for Spare { digest, parts, .. } in self.spare {
            let own = parts.iter().filter(|part| !self.kept.contains(*part));
            match room.checked_sub(own.map(|part| disk::usage(part)).sum()) {
                Some(left) => {
                    room = left;
                    self.kept.extend(parts);
                }
                None => _ = excess.insert(digest),
            }
        }
        excess
    }
}

impl Pin {
    /// `false` for an imported image and for a package from git: the file, the Docker engine or the
    /// commit may be gone.
    fn can_be_fetched(&self) -> bool {
        let (kind, rest) = self.source.split_once(':').unwrap_or_default();
        !["oci", "oci-archive", "docker-archive", "docker-daemon"].contains(&kind)
            && !rest.starts_with("git+")
    }
}
