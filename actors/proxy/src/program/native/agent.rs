//! The calls to a native agent: `/run`, `/enqueue` and `/dequeue`.

use std::rc::Rc;

use bytes::Bytes;
use purser_mcp::raw::Object;
use purser_mcp::sse::Events;
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::agent::{Dequeue, Fate, Message};
use purser_wire::payload::{Failure, json};
use serde::Serialize;

use super::http::{self, Port};
use crate::output::{Mark, Output};
use crate::program::Chunks;

pub(crate) struct Agent {
    port: Rc<Port>,
    output: Rc<Output>,
}

impl Agent {
    pub(super) fn new(port: Rc<Port>, output: Rc<Output>) -> Self {
        Self { port, output }
    }

    pub(in crate::program) async fn start_loop(
        &self,
        messages: &[Message],
    ) -> Result<Events, Failure> {
        #[derive(Serialize)]
        struct Run<'a> {
            messages: &'a [Message],
        }
        let unanswered = |error| self.failure(format!("the program did not answer /run: {error}"));
        let answer = self.port.post("/run", json(&Run { messages })).await.map_err(unanswered)?;
        if !answer.status().is_success() {
            return Err(http::refusal(&http::read(answer).await.map_err(unanswered)?));
        }
        Ok(Events::new(answer.into_body(), MAX_MESSAGE))
    }

    pub(in crate::program) async fn relay(self: Rc<Self>, mut events: Events, chunks: Chunks) {
        loop {
            match events.next().await {
                Ok(Some(event)) => {
                    if let Some(chunk) = self.chunk(event) {
                        chunks.send_raw(chunk).await;
                    }
                }
                Ok(None) => return,
                Err(error) => {
                    let cause = format!("the program's reply broke off: {error}");
                    return chunks.fail(self.failure(cause)).await;
                }
            }
        }
    }

    /// Masks secrets in a notification, which carries the agent's errors. An event that is not a
    /// JSON object is logged as output.
    fn chunk(&self, event: Bytes) -> Option<Bytes> {
        let Some(chunk) = Object::parse(&event) else {
            self.output.print(&event);
            return None;
        };
        if chunk.get::<String>("type").is_some_and(|name| name == "notification") {
            let message = self.output.scrub(chunk.get("message").unwrap_or_default());
            return Some(chunk.with("message", &message).to_bytes());
        }
        drop(chunk);
        Some(event)
    }

    /// Offers a message to the running loop. `None` if the loop missed it.
    pub(crate) async fn offer(&self, message: Bytes) -> Option<Fate> {
        let answer = self.port.call("/enqueue", message).await.ok()?;
        if answer.status().is_client_error() {
            return Some(Fate::Failed(http::refusal(&answer)));
        }
        match answer_type(answer.body()).filter(|_| answer.status().is_success())?.as_str() {
            "delivered" => Some(Fate::Delivered),
            "dequeued" => Some(Fate::Dequeued),
            _ => None,
        }
    }

    /// Says whether the running loop withdrew any message.
    pub(crate) async fn dequeue(&self, dequeue: &Dequeue) -> Result<bool, Failure> {
        match self.port.call("/dequeue", json(dequeue)).await {
            Ok(answer) if !answer.status().is_success() => Err(http::refusal(&answer)),
            Ok(answer) => Ok(answer_type(answer.body()).is_some_and(|name| name == "dequeued")),
            Err(error) => {
                Err(self.failure(format!("the program did not answer /dequeue: {error}")))
            }
        }
    }

    fn failure(&self, cause: String) -> Failure {
        self.output.failure(cause, Mark::default())
    }
}

fn answer_type(answer: &[u8]) -> Option<String> {
    Object::parse(answer)?.get("type")
}
