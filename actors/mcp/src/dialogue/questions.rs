//! Matches a client's answers to the questions that were sent to it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use purser_wire::payload::mcp::{Answer, McpError};
use tokio::sync::oneshot;
use uuid::Uuid;

/// The questions that wait for an answer. Ids are random, so only the client that was asked can
/// answer. Clones are the same table.
#[derive(Clone, Default)]
pub struct Questions(Rc<RefCell<HashMap<Uuid, oneshot::Sender<Answer>>>>);

impl Questions {
    /// A new question's id, and its answer. Dropping the future removes the question.
    pub(crate) fn register(&self) -> (Uuid, impl Future<Output = Answer> + use<>) {
        let (id, (reply, answer)) = (Uuid::new_v4(), oneshot::channel());
        self.0.borrow_mut().insert(id, reply);
        let entry =
            scopeguard::guard(self.clone(), move |all| drop(all.0.borrow_mut().remove(&id)));
        let answer = async move {
            let _entry = entry;
            answer.await.map_err(McpError::internal)?
        };
        (id, answer)
    }

    pub(crate) fn answer(&self, id: Uuid, answer: Answer) {
        self.0.borrow_mut().remove(&id).map(|reply| reply.send(answer));
    }
}
