//! The requests and the callers of a run's work items. The machine knows each work item only by its id.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use memchr::memmem;
use purser_mcp::Request;
use purser_mcp::raw::Object;
use purser_mcp::remote::Channels;
use purser_wire::Scope;
use purser_wire::payload::agent::{Dequeue, Fate, Message};
use purser_wire::payload::exec::ExecId;
use purser_wire::payload::json;
use purser_wire::payload::mcp::decode_answer;
use purser_wire::tags::{Channel, Exchange, Tags};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::machine::{Outcome, WorkId, WorkItem, WorkKind};
use crate::base::config::AgentName;

pub(crate) enum Work {
    Exchange {
        request: Request,
        /// The agent whose own program asks.
        caller: Option<AgentName>,
    },
    Message {
        message: Arc<Message>,
        progress: mpsc::UnboundedSender<Progress>,
    },
    /// Keeps the secrets fed for an operator's command.
    Hold {
        exec: ExecId,
        /// Cancelled when the hold has begun.
        begun: CancellationToken,
    },
}

pub(crate) enum Progress {
    /// The message has been sent to the container.
    Sent,
    /// A chunk of the reply, from the loop that took the message.
    Chunk(Fragment),
}

/// A chunk of a reply. It counts against its link's meter, so a slow reader slows the agent down.
pub(crate) struct Fragment {
    pub(crate) chunk: Bytes,
    /// Once this is cancelled, drop the chunk. Holding it could keep the run's last checkpoint from
    /// being read from the link.
    pub(crate) stopping: CancellationToken,
}

#[derive(Default)]
pub(super) struct Workload {
    unfinished: HashMap<WorkId, (Work, oneshot::Sender<Outcome>)>,
    /// The readers of the messages that the agent's present loop has taken.
    readers: Vec<mpsc::UnboundedSender<Progress>>,
    /// The keys of the unfinished messages that have been sent.
    sent: HashMap<WorkId, String>,
    stopping: CancellationToken,
}

impl Workload {
    pub(super) fn add(
        &mut self,
        id: WorkId,
        work: Work,
        reply: oneshot::Sender<Outcome>,
    ) -> WorkItem {
        let item = match &work {
            Work::Message { .. } => WorkItem { kind: WorkKind::Message, caller: None },
            Work::Hold { .. } => WorkItem { kind: WorkKind::Call, caller: None },
            Work::Exchange { request: Request { exchange, .. }, caller } => {
                let is_listing = exchange.is_listing() || *exchange == Exchange::Describe;
                let kind = if is_listing { WorkKind::Listing } else { WorkKind::Call };
                WorkItem { kind, caller: caller.clone() }
            }
        };
        self.unfinished.insert(id, (work, reply));
        item
    }

    /// The request that opens the work item's channel. The only work item that was never added is the probe.
    pub(super) fn take_request(&mut self, id: WorkId, tags: Tags) -> Bytes {
        match self.unfinished.get_mut(&id).map(|(work, _)| work) {
            Some(Work::Exchange { request, .. }) => {
                let encoded = request.encode(tags);
                // Free the parameters. They count against the caller's link, and the work item may
                // outlive the caller.
                request.params = Bytes::new();
                encoded
            }
            Some(Work::Message { message, progress }) => {
                progress.send(Progress::Sent).ok();
                self.sent.insert(id, message.key.clone());
                tags.request(Channel::Enqueue, &json(message))
            }
            Some(Work::Hold { exec, .. }) => tags.request(Channel::Hold, &json(exec)),
            None => Request::plain(Exchange::ListTools, Bytes::from_static(b"null")).encode(tags),
        }
    }

    /// The request that ends a message. `None` if the container does not have it.
    pub(super) fn interruption(&self, id: WorkId, tags: Tags) -> Option<Bytes> {
        let key = self.sent.get(&id)?.clone();
        Some(tags.request(Channel::Interrupt, &json(&Dequeue { key })))
    }

    /// Gives the caller a notification or a question that comes before the answer. `false` if `item`
    /// is the answer.
    pub(super) fn pass_on(&self, id: WorkId, item: &Bytes, scope: &Scope, tags: Tags) -> bool {
        let request = match self.unfinished.get(&id) {
            Some((Work::Exchange { request, .. }, _)) => request,
            Some((Work::Hold { begun, .. }, _)) => {
                begun.cancel();
                return true;
            }
            _ => return false,
        };
        let channels = || Channels::new(scope.clone(), tags);
        request.caller.as_ref().is_some_and(|caller| channels().pass_on(item, caller))
    }

    /// A message that the loop has taken gets the loop's chunks from now on.
    pub(super) fn note_answer(&mut self, id: WorkId, answer: &Bytes) {
        if let Some((Work::Message { progress, .. }, _)) = self.unfinished.get(&id)
            && Fate::decode(answer) == Some(Fate::Delivered)
        {
            self.readers.push(progress.clone());
        }
    }

    pub(super) fn pass_on_chunk(&self, chunk: &Bytes) {
        for reader in &self.readers {
            let fragment = Fragment { chunk: chunk.clone(), stopping: self.stopping.clone() };
            reader.send(Progress::Chunk(fragment)).ok();
        }
    }

    pub(super) fn end_loop(&mut self) {
        self.readers.clear();
    }

    pub(super) fn stop_waiting_for_readers(&self) {
        self.stopping.cancel();
    }

    /// Whether the work item was a successful call, or a message. A program that has only been listed,
    /// or has refused a call, may not have needed its hosts yet.
    pub(super) fn is_use(&self, id: WorkId, outcome: &Outcome) -> bool {
        let Outcome::Answered(answer) = outcome else { return false };
        self.unfinished.get(&id).is_some_and(|(work, _)| match work {
            Work::Exchange { request, .. } => {
                matches!(request.exchange, Exchange::CallTool | Exchange::ReadResource)
                    && decode_answer(answer).is_ok_and(|result| !is_error(&result))
            }
            Work::Message { .. } => true,
            Work::Hold { .. } => false,
        })
    }

    pub(super) fn finish(&mut self, id: WorkId, outcome: Outcome) {
        self.sent.remove(&id);
        if let Some((_, reply)) = self.unfinished.remove(&id) {
            reply.send(outcome).ok();
        }
    }
}

/// Searches for `true` first, so that most results need not be parsed. Searching for `isError`
/// would be wrong, because a member's name can be written with escapes.
pub(crate) fn is_error(result: &[u8]) -> bool {
    memmem::find(result, b"true").is_some()
        && Object::parse(result).and_then(|result| result.get("isError")) == Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_results_own_member_makes_it_an_error() {
        assert!(is_error(br#"{"content":[], "isError" : true}"#));
        assert!(!is_error(br#"{"structuredContent":{"isError":true},"isError":false}"#));
        assert!(!is_error(br#"{"content":[{"text":"\"isError\":true"}]}"#));
    }
}
