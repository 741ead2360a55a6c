//! What `purser down`, the daemon and the program around it tell each other about an exit.

use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tracing::error;

use super::error::DaemonError;
use crate::resources::vault::{Unsaved, Vault};

/// How long an exit waits until each `purser down` has been sent the outcome.
const REPORT_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(crate) enum Progress {
    #[default]
    NoOutcome,
    /// The containers are stopped, and the daemon keeps running until these are written to disk.
    Stalled(Unsaved),
    /// The process is about to exit.
    Ended(Result<(), String>),
}

#[derive(Default)]
pub struct Shutdown {
    requested: Notify,
    forced: CancellationToken,
    progress: watch::Sender<Progress>,
}

impl Shutdown {
    /// Resolves when the operator has asked for a shutdown, which the daemon's owner carries out.
    pub async fn requested(&self) {
        self.requested.notified().await;
    }

    /// Lets the daemon exit even if that loses a rotation.
    pub fn force(&self) {
        self.forced.cancel();
    }

    /// Requests a shutdown. The exit waits up to [`REPORT_WAIT`] for the receiver to be dropped.
    pub(crate) fn request(&self) -> watch::Receiver<Progress> {
        self.requested.notify_one();
        self.progress.subscribe()
    }

    pub(super) async fn unless_forced(&self, work: impl Future<Output = ()>) {
        self.forced.run_until_cancelled(work).await;
    }

    pub(super) async fn save_unless_forced(
        &self,
        vault: &Vault,
        unsaved: Unsaved,
    ) -> Result<(), DaemonError> {
        error!(
            actor = "daemon",
            "{unsaved}. The daemon exits once it is stored; `purser down --force` or a second SIGINT or SIGTERM loses it"
        );
        self.progress.send_replace(Progress::Stalled(unsaved));
        self.unless_forced(vault.flush()).await;
        vault.unsaved().await.map_or(Ok(()), |lost| Err(DaemonError::Unsaved(lost.keys)))
    }

    pub(crate) async fn report_ended(&self, outcome: Result<(), String>) {
        self.progress.send_replace(Progress::Ended(outcome));
        tokio::time::timeout(REPORT_WAIT, self.progress.closed()).await.ok();
    }
}
