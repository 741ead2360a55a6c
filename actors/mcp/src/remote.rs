//! A [`Server`] on the far side of a scope: the five MCP channels, from both ends.

use std::future::ready;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_wire::payload::mcp::{Answer, McpError, decode_answer, encode_answer};
use purser_wire::payload::{tagged, untag};
use purser_wire::tags::{Channel, Exchange, Tags};
use purser_wire::{MAX_MESSAGE, Responder, Scope};

use crate::jsonrpc::too_large;
use crate::{Server, raw};

/// How many bytes of notifications may wait for their reader.
const WINDOW: u32 = 256 << 10;

/// The server that the peer of a scope offers.
#[derive(Clone)]
pub struct Channels {
    scope: Scope,
    tags: Tags,
}

impl Channels {
    /// `tags` are those of the channels that this side opens.
    pub fn new(scope: Scope, tags: Tags) -> Self {
        Self { scope, tags }
    }
}

impl Server for Channels {
    fn exchange(&self, exchange: Exchange, params: Bytes) -> LocalBoxFuture<'static, Answer> {
        // The peer would close the whole link over a frame that is too large.
        if params.len() > MAX_MESSAGE {
            let error = McpError::new(McpError::INVALID_REQUEST, too_large("the request"));
            return ready(Err(error)).boxed_local();
        }
        let replies = self.scope.open(self.tags.request(Channel::Exchange(exchange), &params));
        async { decode_answer(&replies.one().await.map_err(McpError::internal)?) }.boxed_local()
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        let replies = self.scope.open(self.tags.request(Channel::Notifications, &[]));
        replies.credit(WINDOW);
        let notifications = stream::unfold(replies, async |mut replies| {
            let payload = replies.next().await?;
            replies.credit(payload.len().try_into().unwrap_or(u32::MAX));
            let (0, notification) = untag(&payload)? else { return None };
            Some((notification, replies))
        });
        notifications.fuse().boxed_local()
    }
}

/// Serves one channel that the peer opened, until it is answered or cancelled. A channel that is
/// none of the five, or an exchange whose body is not JSON, gets a bare finish.
pub async fn answer(
    server: Rc<dyn Server>,
    channel: Channel,
    body: Bytes,
    mut responder: Responder,
) {
    match channel {
        Channel::Exchange(exchange) if raw::is_json(&body) => {
            let answer = server.exchange(exchange, body).map(|answer| match answer {
                Ok(result) if result.len() > MAX_MESSAGE => {
                    Err(McpError::internal(too_large("the result")))
                }
                answer => answer,
            });
            responder.answer_with(answer.map(|answer| encode_answer(&answer))).await;
        }
        Channel::Notifications => {
            let notifications = server.notifications().take_until(responder.cancelled());
            let mut notifications = std::pin::pin!(notifications);
            while let Some(notification) = notifications.next().await
                && responder.send_paced(tagged(0, &notification)).await
            {}
        }
        _ => {}
    }
}
