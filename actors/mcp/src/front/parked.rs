//! Requests that were answered `input_required`. They keep running on the server, and the client's
//! retry resumes them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;
use uuid::Uuid;

use crate::{Dialogue, Question};

/// How long a request waits for its retry. The tool's own timeout still applies.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// How many of one client's requests may wait.
const MAX_PARKED: usize = 256;

/// What a retry must have in common with the request.
#[derive(Clone, PartialEq)]
pub(super) struct RetryKey {
    pub(super) client: u64,
    pub(super) exchange: Exchange,
    pub(super) name: Option<String>,
}

struct Entry {
    retry_key: RetryKey,
    question: Question,
    retried: oneshot::Sender<()>,
    task: JoinHandle<Option<Dialogue>>,
}

/// The waiting requests, by their `requestState`. Clones are the same table.
#[derive(Clone, Default)]
pub(super) struct Parked(Rc<RefCell<HashMap<String, Entry>>>);

impl Parked {
    /// Returns the `requestState`.
    pub(super) fn park(
        &self,
        retry_key: RetryKey,
        mut dialogue: Dialogue,
        question: Question,
    ) -> Result<String, McpError> {
        let mut parked = self.0.borrow_mut();
        if parked.values().filter(|it| it.retry_key.client == retry_key.client).count()
            >= MAX_PARKED
        {
            let why = format_args!("{MAX_PARKED} requests wait for input; answer those first");
            return Err(McpError::internal(why));
        }
        let (state, (retried, retry)) = (Uuid::new_v4().to_string(), oneshot::channel());
        let (table, key) = (Rc::downgrade(&self.0), state.clone());
        let task = spawn_local(async move {
            tokio::select! {
                _ = timeout(RETRY_TIMEOUT, retry) => {}
                () = dialogue.run_to_answer().then(|()| pending()) => {}
            }
            let expired = table.upgrade()?.borrow_mut().remove(&key);
            expired.is_none().then_some(dialogue)
        });
        parked.insert(state.clone(), Entry { retry_key, question, retried, task });
        Ok(state)
    }

    pub(super) async fn take(
        &self,
        retry_key: &RetryKey,
        state: &str,
    ) -> Option<(Dialogue, Question)> {
        self.0.borrow().get(state).filter(|entry| entry.retry_key == *retry_key)?;
        let Entry { question, retried, task, .. } = self.0.borrow_mut().remove(state)?;
        drop(retried);
        Some((task.await.ok()??, question))
    }
}
