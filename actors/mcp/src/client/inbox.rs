//! What a program says without being asked: notifications, and requests of its own.

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use tokio::sync::broadcast::{self, error::RecvError};

use crate::generation::{ACKNOWLEDGED, LISTS, SUBSCRIPTION_ID, edit_meta};
use crate::jsonrpc::{self, CANCELLED, Call, Id};
use crate::raw::Object;

/// How many notifications a subscriber may fall behind.
const BACKLOG: usize = 128;
/// A notification that is larger is dropped, so that the backlog is bounded in bytes too.
const MAX_NOTIFICATION: usize = 256 << 10;

#[derive(Clone)]
pub(super) struct Inbox(broadcast::Sender<Bytes>);

impl Inbox {
    pub(super) fn new() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }

    /// A subscriber that falls behind loses the oldest, and is told that every list changed,
    /// since those are the ones that it cannot do without.
    pub(super) fn subscribe(
        &self,
        closed: impl Future<Output = ()> + 'static,
    ) -> LocalBoxStream<'static, Bytes> {
        let batches = stream::unfold(self.0.subscribe(), async |mut queue| {
            let batch = match queue.recv().await {
                Ok(notification) => vec![notification],
                Err(RecvError::Lagged(_)) => LISTS
                    .iter()
                    .map(|list| notification(list.changed, &Object::default()))
                    .collect(),
                Err(RecvError::Closed) => return None,
            };
            Some((stream::iter(batch), queue))
        });
        batches.flatten().take_until(closed).boxed_local()
    }

    pub(super) fn notification(&self, Call { method, params }: &Call) {
        // The first two are about this client's own requests.
        if method == CANCELLED
            || method == ACKNOWLEDGED
            || method.len() + params.len() > MAX_NOTIFICATION
        {
            return;
        }
        if let Ok(mut params) = jsonrpc::params(params) {
            edit_meta(&mut params, |meta| meta.remove(SUBSCRIPTION_ID));
            self.0.send(notification(method, &params)).ok();
        }
    }

    /// The line that answers a request.
    pub(super) fn request(&self, id: &Id, call: &Call) -> Bytes {
        match &*call.method {
            "ping" => jsonrpc::encode_result(id, &Object::default()),
            method => jsonrpc::encode_error(Some(id), &jsonrpc::method_not_found(method)),
        }
    }
}

fn notification(method: &str, params: &Object) -> Bytes {
    let mut notification = Object::default().with("method", method);
    if !params.is_empty() {
        notification.set("params", &params.to_raw());
    }
    notification.to_bytes()
}
