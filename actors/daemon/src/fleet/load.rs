//! Limits on one agent's requests. Its own program and its outside clients count together.

use std::sync::Arc;

use purser_wire::payload::mcp::McpError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Together these stay well below a scope's limit on channels. So a program gets a clear error
/// instead of a bare finish, and its checkpoints can still open channels.
const MAX_REQUESTS: usize = 1024;
const MAX_SUBSCRIPTIONS: usize = 1024;

/// How many merged lists are built at once. Each copies every tool's list.
const LISTS_AT_ONCE: usize = 8;

/// Clones share their limits.
#[derive(Clone)]
pub(crate) struct Load {
    requests: Arc<Semaphore>,
    subscriptions: Arc<Semaphore>,
    lists: Arc<Semaphore>,
}

impl Default for Load {
    fn default() -> Self {
        let [requests, subscriptions, lists] =
            [MAX_REQUESTS, MAX_SUBSCRIPTIONS, LISTS_AT_ONCE].map(Semaphore::new).map(Arc::new);
        Self { requests, subscriptions, lists }
    }
}

impl Load {
    pub(crate) fn request(&self) -> Result<OwnedSemaphorePermit, McpError> {
        self.requests.clone().try_acquire_owned().map_err(|_| {
            McpError::internal(format_args!(
                "this agent has {MAX_REQUESTS} requests in flight, which is the limit; wait for an answer"
            ))
        })
    }

    pub(crate) fn subscription(&self) -> Result<OwnedSemaphorePermit, McpError> {
        self.subscriptions.clone().try_acquire_owned().map_err(|_| {
            McpError::internal(format_args!(
                "this agent has {MAX_SUBSCRIPTIONS} subscriptions, which is the limit; drop one"
            ))
        })
    }

    pub(crate) fn turn_to_list(&self) -> impl Future<Output = impl Sized + use<>> + use<> {
        self.lists.clone().acquire_owned()
    }
}
