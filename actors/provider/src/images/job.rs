//! One request's work, and what it shares with other requests.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{oneshot, watch};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::ImageError;
use super::limits::Budget;
use super::readers::Inspected;
use super::store::Store;

/// Runs `work` on a thread that may block.
pub(super) async fn blocking<T: Send + 'static, E: From<ImageError> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    spawn_blocking(work).await.map_err(|error| ImageError::Thread(error.into()))?
}

/// The work for one request. It has a thread and a runtime to itself, so it may block.
#[derive(Clone)]
pub(super) struct Job {
    pub(super) store: Arc<Store>,
    pub(super) progress: Arc<Progress>,
    pub(super) budget: Arc<Budget>,
    withdrawn: CancellationToken,
}

impl Job {
    /// Dropping the future ends the work at its next read.
    pub(super) async fn run<T: Send + 'static>(
        store: Arc<Store>,
        progress: Arc<Progress>,
        work: impl AsyncFnOnce(&Self) -> Result<T, ImageError> + Send + 'static,
    ) -> Result<T, ImageError> {
        let job = Self { store, progress, budget: Arc::default(), withdrawn: Default::default() };
        let _withdraw = job.withdrawn.clone().drop_guard();
        let (done, result) = oneshot::channel();
        let thread =
            move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let result = runtime.block_on(job.withdrawn.run_until_cancelled(work(&job)));
                    done.send(result.unwrap_or(Err(ImageError::Cancelled))).ok();
                }
                Err(error) => drop(done.send(Err(ImageError::Thread(error)))),
            };
        std::thread::Builder::new()
            .name("image".into())
            .spawn(thread)
            .map_err(ImageError::Thread)?;
        result.await.map_err(|error| ImageError::Thread(io::Error::other(error)))?
    }

    /// Wraps a reader so that each byte counts as `passes` of progress, and a read fails once the
    /// request is cancelled.
    pub(super) fn watched(&self, source: impl Read, passes: u64) -> impl Read {
        Inspected(source, move |read: &[u8]| {
            if self.withdrawn.is_cancelled() {
                return Err(io::Error::other(ImageError::Cancelled));
            }
            self.progress.pass(read.len() as u64 * passes);
            Ok(())
        })
    }
}

/// Bytes done, and the total. A byte is done after two passes: one fetches it, one unpacks it.
#[derive(Default)]
pub(crate) struct Progress(watch::Sender<Passes>);

#[derive(Default)]
struct Passes {
    made: u64,
    bytes: u64,
}

impl Progress {
    pub(super) fn expect(&self, bytes: u64) {
        self.0.send_modify(|passes| passes.bytes += bytes);
    }

    pub(super) fn pass(&self, bytes: u64) {
        self.0.send_modify(|passes| passes.made += bytes);
    }

    /// Waits until there is something to report other than `last`.
    pub(crate) async fn after(&self, last: (u64, u64)) -> (u64, u64) {
        let report = |passes: &Passes| ((passes.made / 2).min(passes.bytes), passes.bytes);
        let mut passes = self.0.subscribe();
        passes.wait_for(|passes| report(passes) != last).await.map_or(last, |now| report(&now))
    }
}

/// One value for each key, for as long as somebody holds it.
#[derive(Default)]
pub(super) struct WeakMap<T>(Mutex<HashMap<String, Weak<T>>>);

impl<T: Default> WeakMap<T> {
    pub(super) fn get(&self, key: &str) -> Arc<T> {
        let mut values = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        values.retain(|_, value| value.strong_count() > 0);
        values.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let value = Arc::default();
            values.insert(key.to_owned(), Arc::downgrade(&value));
            value
        })
    }
}
