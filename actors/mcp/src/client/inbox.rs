//! Routes a program's notifications and its own requests.

use std::cell::{Cell, RefCell};
use std::future::ready;
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::{Budget, Share};
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::callers::Callers;
use super::roots::{self, Roots};
use super::transport::CLOSE_GRACE;
use crate::generation::{SUBSCRIPTION_ID, edit_meta};
use crate::jsonrpc::{self, CANCELLED, Call, Id};
use crate::raw::Object;
use crate::{Caller, notice, task};

/// How many notifications a subscriber may fall behind.
const BACKLOG: usize = 128;
/// A smaller result is not charged, since the limit on calls in flight already bounds their memory.
const LARGE: usize = 256 << 10;
/// The key of an old server's request within its [`Question`](crate::Question).
const KEY: &str = "request";

/// The stream on which a message arrived.
#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    /// On a stream that all requests share.
    Shared,
    /// On the stream of one request, which has this caller.
    Request(Option<&'a Caller>),
}

#[derive(Clone)]
pub(super) struct Inbox(Rc<Inner>);

struct Inner {
    callers: RefCell<Callers>,
    roots: Roots,
    /// Each notification is sent with its sequence number.
    notifications: broadcast::Sender<(u64, Bytes)>,
    sent: Cell<u64>,
    taken: watch::Sender<u64>,
    subscribed: Notify,
    /// The large results that have been read from the program, until they are dropped.
    results: Share,
}

impl Inbox {
    pub(super) fn new() -> Self {
        Self(Rc::new(Inner {
            callers: RefCell::default(),
            roots: Roots::default(),
            notifications: broadcast::Sender::new(BACKLOG),
            sent: Cell::new(0),
            taken: watch::Sender::new(0),
            subscribed: Notify::new(),
            results: Budget::default().share("results"),
        }))
    }

    pub(super) fn callers(&self) -> &RefCell<Callers> {
        &self.0.callers
    }

    pub(super) fn roots(&self) -> &Roots {
        &self.0.roots
    }

    /// Waits until there is room for a message. So a program that answers faster than its results
    /// are sent on is slowed down, and does not fill its container's memory or overflow its link.
    pub(super) async fn charge(&self, message: Bytes) -> Bytes {
        match message.len() {
            ..LARGE => message,
            size => self.0.results.wait_for(size).await.attach(message),
        }
    }

    /// The notifications that belong to no caller. A subscriber that falls behind loses the oldest.
    pub(super) fn subscribe(
        &self,
        closed: impl Future<Output = ()> + 'static,
    ) -> LocalBoxStream<'static, Bytes> {
        self.0.taken.send_replace(self.0.sent.get());
        let start = (self.0.notifications.subscribe(), self.0.taken.clone());
        let batches = stream::unfold(start, async |(mut queue, taken)| {
            let batch = match queue.recv().await {
                Ok((number, notification)) => {
                    taken.send_replace(number);
                    vec![notification]
                }
                Err(RecvError::Lagged(_)) => notice::missed(),
                Err(RecvError::Closed) => return None,
            };
            Some((stream::iter(batch), (queue, taken)))
        });
        batches.flatten().take_until(closed).boxed_local()
    }

    /// Resolves once the notifications so far have been taken, so that an answer does not overtake
    /// them. A stalled subscriber holds it up only briefly.
    pub(super) async fn drained(&self) {
        let sent = self.0.sent.get();
        if *self.0.taken.borrow() < sent && self.0.notifications.receiver_count() > 0 {
            let mut taken = self.0.taken.subscribe();
            timeout(CLOSE_GRACE, taken.wait_for(|taken| *taken >= sent)).await.ok();
        }
    }

    /// Resolves when a new server next acknowledges a subscription to a resource.
    pub(super) fn subscribed(&self) -> impl Future<Output = ()> {
        self.0.subscribed.notified()
    }

    pub(super) fn notification(&self, Call { method, params }: &Call, origin: Origin) {
        if method.len() + params.len() > notice::MAX_NOTIFICATION {
            return;
        }
        let Ok(mut params) = jsonrpc::params(params) else { return };
        edit_meta(&mut params, |meta| meta.remove(SUBSCRIPTION_ID));
        let callers = self.0.callers.borrow();
        let caller = match (&**method, origin) {
            (CANCELLED, _) => return,
            (notice::ACKNOWLEDGED, _) => {
                let filter = params.object("notifications").unwrap_or_default();
                if filter.raw("resourceSubscriptions").is_some() {
                    self.0.subscribed.notify_waiters();
                }
                return;
            }
            (notice::PROGRESS, _) => {
                params.get("progressToken").and_then(|token| callers.by_progress_token(token))
            }
            (notice::LOG, Origin::Request(caller)) => caller,
            // On a shared tool, the log message could be about an earlier call, made by another agent.
            (notice::LOG, Origin::Shared) => {
                callers.certain(Instant::now()).ok().filter(|caller| !caller.options.shared)
            }
            _ => None,
        };
        let notification = notice::new(method, &params);
        match caller.filter(|caller| method != notice::LOG || caller.options.log.is_some()) {
            Some(caller) => caller.notify(&notification),
            None => {
                self.0.sent.update(|sent| sent + 1);
                self.0.notifications.send((self.0.sent.get(), notification)).ok();
            }
        }
    }

    /// The line that answers a request. It is ready at once unless a caller was asked.
    pub(super) fn request(
        &self,
        id: Id,
        call: &Call,
        origin: Origin,
    ) -> LocalBoxFuture<'static, Bytes> {
        let has_caller =
            matches!(origin, Origin::Request(_)) || !self.0.callers.borrow().is_empty();
        if call.method == roots::LIST
            && let Some(answer) = self.0.roots.request(has_caller)
        {
            return Box::pin(async move {
                let line = answer
                    .await
                    .and_then(|it| Ok(jsonrpc::encode_result(&id, &jsonrpc::result(&it)?)));
                line.unwrap_or_else(|error| jsonrpc::encode_error(Some(&id), &error))
            });
        }
        let results = match &*call.method {
            "ping" => return ready(jsonrpc::encode_result(&id, &Object::default())).boxed_local(),
            _ => self.ask(call, origin),
        };
        Box::pin(async move {
            let line = async { results?.await }.await.and_then(|results| {
                let results = Object::parse(&results).unwrap_or_default();
                let missing = || McpError::internal("the client's answer has no result");
                Ok(jsonrpc::encode_result(&id, &results.object(KEY).ok_or_else(missing)?))
            });
            line.unwrap_or_else(|error| jsonrpc::encode_error(Some(&id), &error))
        })
    }

    fn ask(
        &self,
        Call { method, params }: &Call,
        origin: Origin,
    ) -> Result<impl Future<Output = Answer> + use<>, McpError> {
        let callers = self.0.callers.borrow();
        let related = || {
            Object::parse(params)?.object("_meta")?.object(task::RELATED)?.get::<String>(task::ID)
        };
        let caller = match (origin, related()) {
            (Origin::Request(caller), _) => caller.ok_or("the caller accepts no requests"),
            (Origin::Shared, Some(task)) => {
                callers.by_task(&task).ok_or("no client is waiting for the task's result")
            }
            (Origin::Shared, None) => callers.certain(Instant::now()),
        };
        let caller = caller.and_then(|caller| match &**method {
            roots::LIST if caller.options.shared => Err(roots::SHARED),
            _ => Ok(caller),
        });
        let caller = caller.map_err(|why| {
            let message = format_args!("Purser cannot pass `{method:.100}` to a client: {why}");
            McpError::new(McpError::METHOD_NOT_FOUND, message)
        })?;
        let question = notice::new(method, &jsonrpc::params(params)?);
        let question = jsonrpc::result(&question)?.to_raw();
        Ok(caller.ask(&Object::default().with(KEY, &question).to_bytes()))
    }
}
