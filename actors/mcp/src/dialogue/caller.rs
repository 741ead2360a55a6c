//! Sends a server's notifications and questions back to whoever made a request. Each hop filters
//! and limits them here.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use purser_wire::Share;
use purser_wire::payload::mcp::{Answer, McpError};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::{CallOptions, Capabilities, Event, Question};
use crate::generation::MISSING_CAPABILITY;
use crate::jsonrpc::method_not_found;
use crate::notice;
use crate::raw::Object;

/// How many bytes may wait for a caller. Past that, notifications are dropped and questions fail.
const BACKLOG: usize = 4 << 20;
/// What each message costs besides its bytes.
const OVERHEAD: usize = 128;
/// How many questions one request may ask in all.
const MAX_QUESTIONS: usize = 256;
/// How many requests one question may hold.
const MAX_BATCH: usize = 32;

/// An event, and its room in the backlog.
pub(crate) type Queued = (Event, Option<OwnedSemaphorePermit>);

/// Whoever made a request.
#[derive(Clone)]
pub struct Caller {
    /// What it wants to receive.
    pub options: CallOptions,
    queue: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
    share: Share,
    asked: Arc<AtomicUsize>,
}

impl Caller {
    pub(crate) fn new(
        options: CallOptions,
        share: Share,
    ) -> (Self, mpsc::UnboundedReceiver<Queued>) {
        let (queue, events) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(BACKLOG));
        (Self { options, queue, room, share, asked: Arc::default() }, events)
    }

    /// A caller that wants no notification and answers no question.
    pub(crate) fn incapable() -> Self {
        Self::new(CallOptions::default(), Share::default()).0
    }

    /// Passes on a notification, if the caller wants that kind.
    pub fn notify(&self, notification: &[u8]) {
        if notification.len() <= notice::MAX_NOTIFICATION
            && self.wants(notification)
            && let Some((notification, permit)) = self.copy(notification)
        {
            self.queue.send((Event::Notification(notification), Some(permit))).ok();
        }
    }

    fn wants(&self, notification: &[u8]) -> bool {
        let Some(notification) = Object::parse(notification) else { return false };
        match notification.get::<String>("method").as_deref() {
            Some(notice::PROGRESS) => self.options.progress,
            Some(notice::LOG) => (self.options.log.zip(notification.object("params")))
                .is_some_and(|(level, message)| level.admits(&message)),
            Some(notice::UPDATED | notice::ACKNOWLEDGED) => true,
            _ => false,
        }
    }

    /// Asks what [`Question::requests`] describes. The answer maps the same keys to the results.
    /// `None` once the request has asked [`MAX_QUESTIONS`].
    pub(crate) fn try_ask(&self, requests: &[u8]) -> Option<BoxFuture<'static, Answer>> {
        if self.asked.fetch_add(1, Ordering::Relaxed) >= MAX_QUESTIONS {
            return None;
        }
        let asked = self.check(requests).and_then(|()| {
            let (requests, permit) = self.copy(requests).ok_or_else(|| {
                McpError::internal("the client has too many unread messages or open questions")
            })?;
            let (reply, answer) = oneshot::channel();
            let question = Question { requests, reply, _permit: permit };
            self.queue.send((Event::Question(question), None)).ok();
            Ok(answer)
        });
        let unanswered = |_| Err(McpError::internal("the client disconnected before it answered"));
        Some(async move { asked?.await.unwrap_or_else(unanswered) }.boxed())
    }

    pub(crate) fn ask(&self, requests: &[u8]) -> impl Future<Output = Answer> + use<> {
        let answer = self.try_ask(requests);
        let why = || format!("one request may ask {MAX_QUESTIONS} questions at most");
        async move { answer.ok_or_else(|| McpError::internal(why()))?.await }
    }

    /// The result of `roots/list`. `None` if the caller has no such capability.
    pub fn roots(&self) -> Option<impl Future<Output = Answer> + use<>> {
        let ask = || self.ask(br#"{"roots":{"method":"roots/list"}}"#);
        let results = self.options.capabilities.has_roots().then(ask)?;
        Some(async move {
            let results = results.await?;
            let result =
                Object::parse(&results).and_then(|it| Some(it.object("roots")?.to_bytes()));
            result.ok_or_else(|| McpError::internal("the client's answer has no result"))
        })
    }

    fn check(&self, requests: &[u8]) -> Result<(), McpError> {
        let requests = Object::parse(requests).unwrap_or_default();
        if !(1..=MAX_BATCH).contains(&requests.members().count()) {
            return Err(McpError::internal(format_args!("send 1 to {MAX_BATCH} requests at once")));
        }
        requests.members().try_for_each(|(_, question)| {
            let question = Object::parse(question.get().as_bytes()).unwrap_or_default();
            let method: String = question.get("method").unwrap_or_default();
            match self.options.capabilities.lacks(&question) {
                None => Err(method_not_found(&method)),
                Some(Capabilities(0)) => Ok(()),
                Some(lacking) => Err(McpError {
                    code: MISSING_CAPABILITY,
                    message: format!("the client that made the call does not offer `{method}`"),
                    data: Some(json!({ "requiredCapabilities": lacking.to_json() })),
                }),
            }
        })
    }

    /// Copies a message if there is room for it. Keeping the original would stall the link that it
    /// came on for as long as the client does not read.
    fn copy(&self, message: &[u8]) -> Option<(Bytes, OwnedSemaphorePermit)> {
        // A question may be larger than the whole backlog.
        let cost = (message.len() + OVERHEAD).min(BACKLOG / 2);
        let permit = self.room.clone().try_acquire_many_owned(cost as u32).ok()?;
        let charge = self.share.try_reserve(message.len()).ok()?;
        Some((charge.attach(Bytes::copy_from_slice(message)), permit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Level;

    #[test]
    fn a_caller_gets_only_the_notifications_that_it_wants_and_no_more_than_the_backlog() {
        let (caller, events) = Caller::new(
            CallOptions { log: Some(Level::Error), ..CallOptions::default() },
            Share::default(),
        );
        let log = |level: &str| notice::new(notice::LOG, &Object::default().with("level", level));
        for unwanted in [log("info"), notice::bare(notice::PROGRESS), notice::bare("ping")] {
            caller.notify(&unwanted);
        }
        assert!(events.is_empty());
        (0..BACKLOG / OVERHEAD).for_each(|_| caller.notify(&log("alert")));
        assert_eq!(events.len(), BACKLOG / (log("alert").len() + OVERHEAD));
    }

    #[test]
    fn a_question_that_the_client_cannot_answer_fails_at_once() {
        let (caller, events) = Caller::new(CallOptions::default(), Share::default());
        let answer = caller.ask(br#"{"a":{"method":"roots/list"}}"#).now_or_never().unwrap();
        assert_eq!(answer.unwrap_err().data, Some(json!({"requiredCapabilities": {"roots": {}}})));
        assert!(events.is_empty());
    }
}
