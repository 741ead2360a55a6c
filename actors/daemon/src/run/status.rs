//! What a run shows to its owner.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use purser_wire::payload::secret::Declaration;
use tokio::sync::broadcast;

use crate::run::fault::Fault;

/// How many lines a follower of the output may fall behind.
const LINES_KEPT: usize = 256;

#[derive(Clone, Default)]
pub(crate) struct RunStatus {
    pub(crate) id: Option<String>,
    pub(crate) pid: Option<u32>,
    /// The run has its id and takes work.
    pub(crate) is_open: bool,
    /// What the run is waiting for: a vault key and its holders, or a disk that refuses writes.
    pub(crate) waiting: Option<String>,
    pub(crate) declared: Declaration,
    /// Its program has been ended, and starts again at the next work item.
    pub(crate) is_asleep: bool,
    /// How often work has started the program again.
    pub(crate) wakes: u64,
    /// Why it ended, once every process of it is gone.
    pub(crate) ending: Option<Fault>,
    /// The program's last lines. Watchers are not notified of changes.
    pub(crate) output: VecDeque<String>,
    /// Broadcasts each line. It is created when someone first follows the output.
    pub(super) followers: Arc<OnceLock<broadcast::Sender<String>>>,
    /// The run has work. Watchers are notified only for an agent, whose idle time depends on this.
    pub(crate) is_busy: bool,
}

impl RunStatus {
    /// The lines that the program prints from now on.
    pub(super) fn follow_output(&self) -> broadcast::Receiver<String> {
        self.followers.get_or_init(|| broadcast::Sender::new(LINES_KEPT)).subscribe()
    }

    pub(crate) fn is_followed(&self) -> bool {
        self.followers.get().is_some_and(|it| it.receiver_count() > 0)
    }
}
