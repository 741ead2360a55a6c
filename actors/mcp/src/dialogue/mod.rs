//! A request during which the server may send its caller notifications and questions. A question
//! is a request from server to client: sampling, elicitation or `roots/list`.

mod caller;
mod options;
mod questions;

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
pub use self::options::{CallOptions, Capabilities, Level};
pub use self::questions::Questions;
use crate::{ChargedAnswer, Request, Server};

/// What the server does next.
pub enum Event {
    /// `{"method","params"?}`.
    Notification(Bytes),
    /// The server waits for the caller's answer.
    Question(Question),
    /// The last event.
    Answer(ChargedAnswer),
}

/// Requests from the server to the caller. Dropping it gives the server an error.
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
    events: Option<mpsc::UnboundedReceiver<Queued>>,
    answering: Option<FuturesUnordered<LocalBoxFuture<'static, ()>>>,
}

impl Dialogue {
    /// Makes the request. Without options, its answer is its only event.
    pub fn start(
        server: &dyn Server,
        exchange: Exchange,
        params: Bytes,
        options: Option<CallOptions>,
    ) -> Self {
        let quota = server.quota();
        let (caller, events) = options.map(|it| Caller::new(it, quota.answers.clone())).unzip();
        // While a client leaves a notification unread, nobody polls its dialogue. The answer would then
        // stay charged to the tool's link and stall it, so a separate task receives and copies it.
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
        Self { answer: maybe_done(answer), events, answering: None }
    }

    /// The next event. Notifications that were sent before the answer come before it.
    pub async fn next(&mut self) -> Event {
        poll_fn(|cx| self.poll_event(cx)).await
    }

    /// Runs the request to its answer, and keeps its events for later.
    pub(crate) async fn run_to_answer(&mut self) {
        (&mut self.answer).await;
    }

    /// Answers a question with the output of `answer`, unless the dialogue ends first.
    pub(crate) fn answer_later(
        &mut self,
        question: Question,
        answer: impl Future<Output = Answer> + 'static,
    ) {
        let answered = answer.map(|answer| question.answer(answer));
        self.answering.get_or_insert_default().push(answered.boxed_local());
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Event> {
        if let Some(answering) = &mut self.answering {
            while let Poll::Ready(Some(())) = answering.poll_next_unpin(cx) {}
        }
        let is_over = matches!(self.answer, MaybeDone::Gone);
        if !is_over && self.answer.poll_unpin(cx).is_pending() {
            return match self.events.as_mut().map(|events| events.poll_recv(cx)) {
                Some(Poll::Ready(Some((event, _)))) => Poll::Ready(event),
                _ => Poll::Pending,
            };
        }
        while let Some(Ok((event, _))) = self.events.as_mut().map(|events| events.try_recv()) {
            if let Event::Notification(_) = event {
                return Poll::Ready(event);
            }
        }
        Poll::Ready(Event::Answer(Pin::new(&mut self.answer).take_output().unwrap_or_else(ended)))
    }
}

fn ended() -> ChargedAnswer {
    McpError::internal("the request has already ended").into()
}
