//! One piece of work for a container, and what becomes of it.

use actix::Addr;
use bytes::Bytes;
use purser_mcp::Request;
use purser_wire::ChannelId;
use purser_wire::payload::agent::Message;
use purser_wire::payload::{json, outcome};
use purser_wire::tags::{Channel, Exchange, Tags};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::activity::JobId;
use super::actor::{Command, RunActor};
use crate::config::AgentName;
use crate::fault::Fault;

pub(crate) enum Work {
    Exchange {
        request: Request,
        /// The agent whose own program asks, and so cannot hand anything back before the answer.
        caller: Option<AgentName>,
    },
    Message {
        message: Message,
        /// Gets the chunks of the loop that takes the message.
        chunks: mpsc::UnboundedSender<Fragment>,
    },
}

/// A chunk of a loop. It stays under its link's meter, so a slow reader slows the agent down.
pub(crate) struct Fragment {
    pub(crate) chunk: Bytes,
    /// Once this fires, let go of the chunk: the run's last values are waiting behind it.
    pub(crate) stopping: CancellationToken,
}

impl Work {
    pub(super) fn listing() -> Self {
        Self::Exchange {
            request: Request::plain(Exchange::ListTools, Bytes::from_static(b"null")),
            caller: None,
        }
    }

    pub(super) fn request(&self, tags: Tags) -> Bytes {
        match self {
            Self::Exchange { request, .. } => request.encode(tags),
            Self::Message { message, .. } => tags.request(Channel::Enqueue, &json(message)),
        }
    }

    pub(super) fn is_listing(&self) -> bool {
        matches!(self, Self::Exchange { request, .. } if request.exchange.is_listing())
    }

    pub(super) fn is_call(&self) -> bool {
        matches!(self, Self::Exchange { request, .. } if request.exchange == Exchange::CallTool)
    }

    pub(super) fn caller(&self) -> Option<&AgentName> {
        if let Self::Exchange { caller, .. } = self { caller.as_ref() } else { None }
    }
}

pub(crate) enum Outcome {
    /// The channel's answer, empty after a bare finish. For a message, its loop has ended too.
    Answered(Bytes),
    /// The run ended, or is about to, and the program never saw the work.
    Undelivered,
    /// The run ended, and the work may have been done.
    Lost,
    /// It cannot be delivered, though the run goes on.
    Refused(Fault),
}

/// An outcome, and what to wait for before it may be shown to anyone. If that is dropped, the
/// rotation behind it may be lost.
pub(super) type Reply = (Outcome, Option<oneshot::Receiver<()>>);

pub(super) struct Job {
    pub(super) work: Work,
    /// `None` once nobody waits for it.
    pub(super) reply: Option<oneshot::Sender<Reply>>,
    pub(super) channel: Option<ChannelId>,
}

impl Job {
    /// Whether it has gone out, and asks for more than what a tool says of itself.
    pub(super) fn is_call_in_flight(&self) -> bool {
        let Work::Exchange { request: Request { exchange, .. }, .. } = &self.work else {
            return false;
        };
        self.channel.is_some() && !exchange.is_listing() && *exchange != Exchange::Describe
    }

    pub(super) fn finish(&mut self, outcome: Outcome, saved: Option<oneshot::Receiver<()>>) {
        if let Some(reply) = self.reply.take() {
            reply.send((outcome, saved)).ok();
        }
    }
}

/// Work that has been submitted. Dropping it before its outcome gives the work up.
pub(crate) struct Pending {
    run: Addr<RunActor>,
    id: JobId,
    reply: oneshot::Receiver<Reply>,
}

impl Pending {
    pub(super) fn new(run: Addr<RunActor>, id: JobId, reply: oneshot::Receiver<Reply>) -> Self {
        Self { run, id, reply }
    }

    /// A caller that is told of a result can rely on the rotation behind it being stored.
    pub(crate) async fn outcome(mut self) -> Outcome {
        let (outcome, saved) = (&mut self.reply).await.unwrap_or((Outcome::Undelivered, None));
        let is_void = match saved {
            Some(saved) => saved.await.is_err(),
            None => false,
        };
        match outcome {
            Outcome::Answered(answer) if is_void && outcome::decode(&answer).is_ok() => {
                Outcome::Lost
            }
            outcome => outcome,
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.reply.is_terminated() {
            self.run.do_send(Command::Abandon(self.id));
        }
    }
}
