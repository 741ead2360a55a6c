//! Records which client owns each of a tool's tasks. The tool's server sees only one client, so it
//! cannot know that.

use std::time::{Duration, Instant};

use indexmap::IndexMap;
use parking_lot::{Mutex, MutexGuard};
use purser_mcp::task::Task;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Tool;
use super::holds::Hold;
use crate::base::config::AgentName;

/// How many of one agent's tasks a tool remembers. Settled ones are forgotten first.
const MAX_TASKS: usize = 1024;

/// One client of one agent.
#[derive(Clone, PartialEq)]
pub(crate) struct TaskOwner {
    pub(crate) agent: AgentName,
    pub(crate) client: u64,
}

struct Entry {
    owner: TaskOwner,
    made_at: Instant,
    /// Keeps the tool awake until the task is settled, or the server no longer keeps it.
    awake: Option<DropGuard>,
}

/// By the server's id, the oldest first.
#[derive(Default)]
pub(super) struct Tasks(Mutex<IndexMap<String, Entry>>);

impl Tool {
    /// Adds a task. It replaces any task with this id, since a program that restarts may use its ids
    /// again.
    pub(crate) fn add_task(&self, owner: TaskOwner, task: &Task) {
        let mut tasks = self.tasks();
        let own = || tasks.values().enumerate().filter(|(_, it)| it.owner.agent == owner.agent);
        let oldest = own().min_by_key(|(_, it)| it.awake.is_some()).map(|(index, _)| index);
        if let Some(oldest) = oldest.filter(|_| own().count() >= MAX_TASKS) {
            tasks.shift_remove_index(oldest);
        }
        tasks.insert(
            task.id.clone(),
            Entry { owner, made_at: Instant::now(), awake: self.stay_awake_for(task) },
        );
    }

    pub(crate) fn update_task(&self, task: &Task) {
        if let Some(entry) = self.tasks().get_mut(&task.id).filter(|it| it.awake.is_some()) {
            entry.awake = self.stay_awake_for(task);
        }
    }

    /// `None` unless the task is this owner's.
    pub(crate) fn task_made_at(&self, owner: &TaskOwner, id: &str) -> Option<Instant> {
        self.tasks().get(id).filter(|entry| entry.owner == *owner).map(|entry| entry.made_at)
    }

    pub(crate) fn tasks_of(&self, owner: &TaskOwner) -> Vec<String> {
        self.tasks().iter().filter(|(_, it)| it.owner == *owner).map(|(id, _)| id.clone()).collect()
    }

    fn tasks(&self) -> MutexGuard<'_, IndexMap<String, Entry>> {
        self.0.tasks.0.lock()
    }

    fn stay_awake_for(&self, task: &Task) -> Option<DropGuard> {
        if task.is_settled {
            return None;
        }
        let (hold, ttl, settled) = (Hold::of(self), task.ttl, CancellationToken::new());
        actix::spawn(settled.clone().run_until_cancelled_owned(async move {
            let _hold = hold;
            sleep(ttl.unwrap_or(Duration::MAX)).await;
        }));
        Some(settled.drop_guard())
    }
}
