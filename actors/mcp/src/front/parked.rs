//! Requests that were answered `input_required`. The server is still at work on them, and the
//! client's retry takes them up where they stand.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::pending;
use std::time::Duration;

use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;
use uuid::Uuid;

use crate::{Dialogue, Question};

/// How long a request waits for its retry. The tool's own timeout runs on meanwhile.
const PATIENCE: Duration = Duration::from_secs(30 * 60);
/// How many of one client's requests may wait.
const MAX_PARKED: usize = 256;

/// What a retry must have in common with the request.
#[derive(Clone, PartialEq)]
pub(super) struct Subject {
    pub(super) client: u64,
    pub(super) exchange: Exchange,
    pub(super) name: Option<String>,
}

struct Parked {
    subject: Subject,
    question: Question,
    retried: oneshot::Sender<()>,
    task: JoinHandle<Option<Dialogue>>,
}

thread_local! {
    static PARKED: RefCell<HashMap<String, Parked>> = RefCell::default();
}

/// Returns the `requestState`.
pub(super) fn park(
    subject: Subject,
    mut dialogue: Dialogue,
    question: Question,
) -> Result<String, McpError> {
    PARKED.with_borrow_mut(|parked| {
        if parked.values().filter(|it| it.subject.client == subject.client).count() >= MAX_PARKED {
            let why = format_args!("{MAX_PARKED} requests wait for input; answer those first");
            return Err(McpError::internal(why));
        }
        let (state, (retried, retry)) = (Uuid::new_v4().to_string(), oneshot::channel());
        let key = state.clone();
        let task = spawn_local(async move {
            let running = async {
                dialogue.run_on().await;
                pending::<()>().await;
            };
            tokio::select! {
                _ = timeout(PATIENCE, retry) => {}
                () = running => {}
            }
            let expired = PARKED.with_borrow_mut(|parked| parked.remove(&key));
            expired.is_none().then_some(dialogue)
        });
        parked.insert(state.clone(), Parked { subject, question, retried, task });
        Ok(state)
    })
}

pub(super) async fn take(subject: &Subject, state: &str) -> Result<(Dialogue, Question), McpError> {
    let unknown = || {
        let why = "the `requestState` is not that of a waiting request; make the request anew";
        McpError::new(McpError::INVALID_PARAMS, why)
    };
    let parked = PARKED.with_borrow_mut(|parked| {
        parked.get(state).filter(|parked| parked.subject == *subject)?;
        parked.remove(state)
    });
    let Parked { question, retried, task, .. } = parked.ok_or_else(unknown)?;
    drop(retried);
    Ok((task.await.ok().flatten().ok_or_else(unknown)?, question))
}
