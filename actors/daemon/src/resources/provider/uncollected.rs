//! The providers whose stores may have gained unused images since their last collection.

use std::collections::HashSet;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::base::config::Placement;

/// A collection waits this long, so that it slows no start.
const DELAY: Duration = Duration::from_secs(2);

/// Limits `seen`, since an agent's program can declare any number of images.
const MAX_SEEN: usize = 1024;

#[derive(Default)]
pub(crate) struct Uncollected {
    places: Mutex<Vec<Placement>>,
    has_any: Notify,
    /// The names of providers, each with the digest of an image that it has run.
    seen: Mutex<HashSet<(String, String)>>,
}

impl Uncollected {
    pub(crate) fn add(&self, place: &Placement) {
        let mut places = self.places.lock();
        if !places.contains(place) {
            places.push(place.clone());
            self.has_any.notify_one();
        }
    }

    /// Adds the provider the first time that it runs this image, since it may have had to fetch it.
    pub(crate) fn note_run(&self, place: &Placement, digest: &str) {
        let mut seen = self.seen.lock();
        if seen.len() >= MAX_SEEN {
            seen.clear();
        }
        if seen.insert((place.name().to_owned(), digest.to_owned())) {
            self.add(place);
        }
    }

    /// Waits until a provider is added, and after [`DELAY`] takes all that were added.
    pub(crate) async fn next(&self) -> Vec<Placement> {
        self.has_any.notified().await;
        tokio::time::sleep(DELAY).await;
        std::mem::take(&mut self.places.lock())
    }
}
