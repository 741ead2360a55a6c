//! Questions that were sent out, and whose answers come back by another way. Only one who was
//! asked knows a question's id.

use std::cell::RefCell;
use std::collections::HashMap;

use purser_wire::payload::mcp::{Answer, McpError};
use tokio::sync::oneshot;
use uuid::Uuid;

thread_local! {
    static AWAITED: RefCell<HashMap<Uuid, oneshot::Sender<Answer>>> = RefCell::default();
}

/// A new question's id, and its answer. Dropping the future forgets the question.
pub(crate) fn expect() -> (Uuid, impl Future<Output = Answer>) {
    let (id, (reply, answer)) = (Uuid::new_v4(), oneshot::channel());
    AWAITED.with_borrow_mut(|awaited| awaited.insert(id, reply));
    let entry = Entry(id);
    let answer = async move {
        let _entry = entry;
        answer.await.map_err(McpError::internal)?
    };
    (id, answer)
}

pub(crate) fn fulfil(id: Uuid, answer: Answer) {
    if let Some(reply) = AWAITED.with_borrow_mut(|awaited| awaited.remove(&id)) {
        reply.send(answer).ok();
    }
}

struct Entry(Uuid);

impl Drop for Entry {
    fn drop(&mut self) {
        // Tasks may be dropped after the table, at the thread's end.
        AWAITED.try_with(|awaited| awaited.borrow_mut().remove(&self.0)).ok();
    }
}
