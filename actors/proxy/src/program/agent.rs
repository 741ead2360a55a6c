//! An agent's loops. A *loop* is one stretch of work, from taking messages to the end of the reply.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use purser_wire::Scope;
use purser_wire::payload::agent::{Chunk, Message};
use purser_wire::payload::begin::BeginResponse;
use purser_wire::payload::{Failure, Kind, json};
use tokio_util::sync::CancellationToken;

use super::{native, stock};

#[derive(Clone)]
pub(crate) enum Agent {
    Stock(Rc<stock::Command>),
    Native(Rc<native::Agent>),
}

impl Agent {
    /// Asks the program to start a loop. The returned future relays the loop's output, and sends
    /// nothing until it is polled. `interrupted` ends a stock command's processes.
    pub(crate) async fn start_loop(
        self,
        messages: Vec<Message>,
        chunks: Chunks,
        interrupted: CancellationToken,
    ) -> Result<LocalBoxFuture<'static, ()>, Failure> {
        match self {
            Self::Stock(command) => {
                Ok(command.run(stock::Prompt::of(messages)?, chunks, interrupted).boxed_local())
            }
            Self::Native(agent) => {
                let events = agent.start_loop(&messages).await?;
                Ok(agent.relay(events, chunks).boxed_local())
            }
        }
    }
}

/// Where a loop's output goes. Each send waits for the link, so an agent cannot write faster than
/// its reader reads.
pub(crate) struct Chunks {
    pub(crate) scope: Scope,
    /// Cancelled when a stop ends the program, which is then not reported as a failure.
    pub(crate) stopping: CancellationToken,
}

impl Chunks {
    pub(super) async fn send_raw(&self, chunk: Bytes) {
        self.scope.respond(BeginResponse::Chunk(chunk).encode(Kind::Agent));
        self.scope.flushed().await;
    }

    pub(super) async fn send(&self, chunk: Chunk) {
        // The text may be long, so it is not held while the link is busy.
        let encoded = json(&chunk);
        drop(chunk);
        self.send_raw(encoded).await;
    }

    pub(super) async fn fail(&self, message: Failure) {
        if !self.stopping.is_cancelled() {
            self.send(Chunk::Notification { is_fatal: true, message }).await;
        }
    }
}
