//! An old client's log level and subscriptions.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use purser_wire::payload::mcp::McpError;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::notifications::{self, MAX_SUBSCRIPTIONS};
use crate::{CallOptions, Level, Server};

/// How many updates a client may fall behind.
const BACKLOG: usize = 64;

pub(super) struct Session {
    pub(super) level: Cell<Option<Level>>,
    pub(super) roots_changes: Cell<u32>,
    subscriptions: RefCell<HashMap<String, DropGuard>>,
    updates: broadcast::Sender<Bytes>,
}

impl Session {
    pub(super) fn new() -> Rc<Self> {
        let (level, roots_changes, subscriptions) = Default::default();
        Rc::new(Self {
            level,
            roots_changes,
            subscriptions,
            updates: broadcast::Sender::new(BACKLOG),
        })
    }

    pub(super) fn note_roots_changed(&self) {
        self.roots_changes.update(|count| count.wrapping_add(1));
    }

    /// Adds what the client has said in this session to the options of a request.
    pub(super) fn options(&self, options: CallOptions) -> CallOptions {
        CallOptions { log: self.level.get(), roots_changes: self.roots_changes.get(), ..options }
    }

    pub(super) fn subscribe(
        self: Rc<Self>,
        server: &dyn Server,
        uri: String,
    ) -> impl Future<Output = Result<(), McpError>> + use<> {
        let watch = notifications::watch(server, &uri);
        async move {
            let updates = watch.await?;
            let mut subscriptions = self.subscriptions.borrow_mut();
            if subscriptions.len() == MAX_SUBSCRIPTIONS && !subscriptions.contains_key(&uri) {
                let why = format_args!(
                    "{MAX_SUBSCRIPTIONS} resources are subscribed, which is the limit; unsubscribe from one"
                );
                return Err(McpError::internal(why));
            }
            let (sender, ended) = (self.updates.clone(), CancellationToken::new());
            let forward = updates.map(move |update| drop(sender.send(update))).count();
            tokio::task::spawn_local(ended.clone().run_until_cancelled_owned(forward));
            subscriptions.insert(uri, ended.drop_guard());
            Ok(())
        }
    }

    pub(super) fn unsubscribe(&self, uri: &str) {
        self.subscriptions.borrow_mut().remove(uri);
    }

    /// The updates of the subscribed resources.
    pub(super) fn updates(&self) -> LocalBoxStream<'static, Bytes> {
        let updates = stream::unfold(self.updates.subscribe(), async |mut updates| {
            loop {
                match updates.recv().await {
                    Ok(update) => return Some((update, updates)),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return None,
                }
            }
        });
        updates.boxed_local()
    }
}
