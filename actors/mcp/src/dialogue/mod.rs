//! A request during which the server may tell its caller things, and ask it questions.

pub(crate) mod awaited;
mod caller;
mod wishes;

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, MaybeDone, maybe_done};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

pub use self::caller::Caller;
use self::caller::Queued;
pub use self::wishes::{Abilities, Level, Wishes};
use crate::{Request, Server};

/// What the server does next.
pub enum Turn {
    /// `{"method","params"?}`.
    Notification(Bytes),
    /// It waits for the caller.
    Question(Question),
    /// The last turn.
    Answer(Answer),
}

/// Dropping it tells the server that there will be no answer.
pub struct Question {
    /// An object whose members are each `{"method","params"?}`, under keys of the server's choice.
    pub requests: Bytes,
    reply: oneshot::Sender<Answer>,
    _share: OwnedSemaphorePermit,
}

impl Question {
    /// The result is an object with each request's result under its key.
    pub fn answer(self, answer: Answer) {
        self.reply.send(answer).ok();
    }
}

/// The caller's side of a request. Dropping it cancels the request.
pub struct Dialogue {
    answer: MaybeDone<LocalBoxFuture<'static, Answer>>,
    turns: Option<mpsc::UnboundedReceiver<Queued>>,
    attended: Option<FuturesUnordered<LocalBoxFuture<'static, ()>>>,
}

impl Dialogue {
    /// Makes the request. Without wishes, its answer is its only turn.
    pub fn start(
        server: &dyn Server,
        exchange: Exchange,
        params: Bytes,
        wishes: Option<Wishes>,
    ) -> Self {
        let (caller, turns) = wishes.map(Caller::new).unzip();
        let answer = maybe_done(server.request(Request { exchange, params, caller }));
        Self { answer, turns, attended: None }
    }

    /// Whatever the server told the caller before it answered comes before the answer.
    pub async fn next(&mut self) -> Turn {
        poll_fn(|cx| self.poll_turn(cx)).await
    }

    /// Lets the request go on, and keeps its turns for later.
    pub(crate) async fn run_on(&mut self) {
        (&mut self.answer).await;
    }

    /// Answers a question with what `answer` brings, unless the dialogue ends first.
    pub(crate) fn attend(
        &mut self,
        question: Question,
        answer: impl Future<Output = Answer> + 'static,
    ) {
        let answered = answer.map(|answer| question.answer(answer));
        self.attended.get_or_insert_default().push(answered.boxed_local());
    }

    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Turn> {
        if let Some(attended) = &mut self.attended {
            while let Poll::Ready(Some(())) = attended.poll_next_unpin(cx) {}
        }
        let is_over = matches!(self.answer, MaybeDone::Gone);
        if !is_over && self.answer.poll_unpin(cx).is_pending() {
            return match self.turns.as_mut().map(|turns| turns.poll_recv(cx)) {
                Some(Poll::Ready(Some((turn, _)))) => Poll::Ready(turn),
                _ => Poll::Pending,
            };
        }
        while let Some(Ok((turn, _))) = self.turns.as_mut().map(|turns| turns.try_recv()) {
            if let Turn::Notification(_) = turn {
                return Poll::Ready(turn);
            }
        }
        let answer = Pin::new(&mut self.answer).take_output();
        let answer = answer.unwrap_or_else(|| Err(McpError::internal("the request is over")));
        Poll::Ready(Turn::Answer(answer))
    }
}
