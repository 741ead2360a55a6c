//! Gives an old server its roots. Many servers ask for them only once, at their start, before any
//! client has made a call.
//!
//! A tool with a project has a fixed root. For any other, the request is held until a client that
//! has roots makes a call. Before a call from another client, or after a client's roots have
//! changed, the server is told to ask again.

use std::cell::{Cell, OnceCell, RefCell};
use std::convert::Infallible;
use std::future::ready;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use purser_wire::payload::mcp::{Answer, McpError};
use serde_json::json;
use tokio::sync::{Mutex, Notify, oneshot};
use tokio::time::{sleep, timeout};

use super::session::Session;
use crate::Caller;

pub(super) const LIST: &str = "roots/list";
pub(super) const SHARED: &str =
    "several agents share this server, and it would keep one agent's roots for the others";

/// How many requests are held. Further ones are refused.
const MAX_HELD: usize = 16;
/// A server that answers nothing for this long may be waiting for its roots, so its request for
/// them is refused.
const BLOCKED_AFTER: Duration = Duration::from_secs(2);
/// How long a client may take to list its roots.
const CLIENT_WAIT: Duration = Duration::from_secs(5);
/// MCP does not confirm that a server has applied its roots, so a call waits this long after they
/// are sent.
const APPLY_TIME: Duration = Duration::from_millis(100);

/// Whose roots a server has: a client, and how often they had changed. `None` for the fixed root.
type Source = Option<(u64, u32)>;

#[derive(Default)]
pub(super) struct Roots {
    /// The `roots/list` result for the fixed root.
    fixed: OnceCell<Bytes>,
    held: RefCell<Vec<oneshot::Sender<Answer>>>,
    newly_held: Notify,
    /// `None` until the first update.
    source: Cell<Option<Source>>,
    /// This process, or an earlier one, has asked for its roots.
    has_asked: Cell<bool>,
    /// This process, or an earlier one, has answered a request. So it would have asked by now.
    has_answered: Cell<bool>,
    /// Locked during an update, which the other calls wait for.
    updating: Mutex<()>,
}

impl Roots {
    pub(super) fn fix(&self, uri: &str) {
        self.fixed.set(json!({ "roots": [{ "uri": uri }] }).to_string().into()).ok();
    }

    pub(super) fn fixed(&self) -> Option<&Bytes> {
        self.fixed.get()
    }

    pub(super) fn inherit(&self, earlier: &Self) {
        self.has_asked.set(earlier.has_asked.get());
        self.has_answered.set(earlier.has_answered.get());
    }

    pub(super) fn note_answer(&self) {
        self.has_answered.set(true);
    }

    /// The answer to the server's request. `None` if it is to go to a caller, like any question.
    pub(super) fn request(&self, has_caller: bool) -> Option<LocalBoxFuture<'static, Answer>> {
        self.has_asked.set(true);
        if let Some(fixed) = self.fixed() {
            return Some(ready(Ok(fixed.clone())).boxed_local());
        }
        let mut held = self.held.borrow_mut();
        if has_caller && !self.is_updating() || held.len() == MAX_HELD {
            return None;
        }
        let (reply, answer) = oneshot::channel();
        held.push(reply);
        self.newly_held.notify_waiters();
        Some(answer.map(|answer| answer.map_err(McpError::internal)?).boxed_local())
    }

    /// What must happen before this caller's call is sent, if anything.
    pub(super) fn update<'a>(
        &'a self,
        session: &'a Session,
        caller: Option<&'a Caller>,
    ) -> Option<impl Future<Output = ()> + 'a> {
        let source = match caller.map(|caller| caller.options) {
            _ if !session.is_old() => return None,
            _ if self.fixed().is_some() => None,
            Some(options) if options.shared => {
                self.refuse(SHARED);
                return None;
            }
            Some(options) if options.capabilities.has_roots() => {
                Some((options.client, options.roots_changes))
            }
            _ => return None,
        };
        let is_due = move || self.source.get() != Some(source) || self.is_holding();
        is_due().then_some(async move {
            let _turn = self.updating.lock().await;
            if is_due() {
                self.change_to(source, session, caller).await;
                self.source.set(Some(source));
            }
        })
    }

    async fn change_to(&self, source: Source, session: &Session, caller: Option<&Caller>) {
        let has_changed = source.is_some_and(|(client, changes)| {
            let known = self.source.get().flatten().filter(|(known, _)| *known == client);
            changes != known.map_or(0, |(_, changes)| changes)
        });
        // A held request is not enough, since the server may have stopped waiting for its answer.
        let is_news = source.is_some() && self.source.get() != Some(source);
        if has_changed || is_news && self.has_asked.get() {
            session.announce_roots().await;
        } else if self.has_answered.get() && !self.has_asked.get() {
            return;
        }
        // A server that wants its roots will have asked for them before it answers this ping.
        session.ping().await;
        if self.is_holding()
            && let Some(roots) = caller.and_then(Caller::roots)
        {
            let silent = |_| Err(McpError::internal("the client did not list its roots"));
            self.answer(&timeout(CLIENT_WAIT, roots).await.unwrap_or_else(silent));
        } else if self.fixed().is_none() || !self.has_asked.get() {
            return;
        }
        session.ping().await;
        sleep(APPLY_TIME).await;
    }

    /// Runs beside each exchange, so that a server that waits for its roots does not wait for ever.
    pub(super) async fn unblock(&self) -> Infallible {
        loop {
            while !self.is_holding() {
                self.newly_held.notified().await;
            }
            Box::pin(sleep(BLOCKED_AFTER)).await;
            if !self.is_updating() {
                self.refuse("no client that has roots has made a call");
            }
        }
    }

    /// Refuses the requests that are held.
    pub(super) fn refuse(&self, why: &str) {
        if self.is_holding() {
            let message = format_args!("Purser cannot pass `{LIST}` to a client: {why}");
            self.answer(&Err(McpError::new(McpError::METHOD_NOT_FOUND, message)));
        }
    }

    fn answer(&self, answer: &Answer) {
        for reply in self.held.take() {
            reply.send(answer.clone()).ok();
        }
    }

    fn is_holding(&self) -> bool {
        !self.held.borrow().is_empty()
    }

    fn is_updating(&self) -> bool {
        self.updating.try_lock().is_err()
    }
}
