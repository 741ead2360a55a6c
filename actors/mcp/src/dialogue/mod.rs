//! A request during which the server may tell its caller things, and ask it questions.

mod caller;
mod questions;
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
use tokio::task::JoinSet;

pub use self::caller::Caller;
use self::caller::Queued;
pub use self::questions::Questions;
pub use self::wishes::{Abilities, Level, Wishes};
use crate::{ChargedAnswer, Request, Server};

/// What the server does next.
pub enum Turn {
    /// `{"method","params"?}`.
    Notification(Bytes),
    /// It waits for the caller.
    Question(Question),
    /// The last turn.
    Answer(ChargedAnswer),
}

/// Dropping it tells the server that there will be no answer.
pub struct Question {
    /// An object whose members are each `{"method","params"?}`, under keys of the server's choice.
    pub requests: Bytes,
    reply: oneshot::Sender<Answer>,
    _permit: OwnedSemaphorePermit,
}

impl Question {
    /// The result is an object with each request's result under its key.
    pub fn answer(self, answer: Answer) {
        self.reply.send(answer).ok();
    }
}

/// The caller's side of a request. Dropping it cancels the request.
pub struct Dialogue {
    answer: MaybeDone<LocalBoxFuture<'static, ChargedAnswer>>,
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
        let quota = server.quota();
        let (caller, turns) = wishes.map(|it| Caller::new(it, quota.answers.clone())).unzip();
        // While a client leaves a notification unread, nobody polls its dialogue. The answer would
        // then stay charged to the tool's link and stall it, so a task takes it from there.
        let needs_task = caller.is_some() && quota.answers.is_limited();
        let answer = server.request(Request { exchange, params, caller });
        let answer = async move { quota.admit_answer(answer.await).await };
        let answer = if needs_task {
            let mut task = JoinSet::new();
            task.spawn_local(answer.map(ChargedAnswer::detach));
            async move { task.join_next().await.and_then(Result::ok).unwrap_or_else(ended) }
                .boxed_local()
        } else {
            answer.boxed_local()
        };
        Self { answer: maybe_done(answer), turns, attended: None }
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
        Poll::Ready(Turn::Answer(Pin::new(&mut self.answer).take_output().unwrap_or_else(ended)))
    }
}

fn ended() -> ChargedAnswer {
    McpError::internal("the request has already ended").into()
}
