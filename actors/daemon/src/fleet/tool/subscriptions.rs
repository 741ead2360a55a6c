//! Subscriptions to a tool's resources. The tool holds one for each resource, however many clients
//! watch it, and each new container is subscribed again.

use bytes::Bytes;
use purser_mcp::raw::Object;
use purser_mcp::{Caller, Request, notice};
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use tokio::sync::broadcast::error::RecvError;

use super::actor::Event;
use super::{Tool, ToolStatus};
use crate::base::config::AgentName;

/// One client's share of a subscription.
pub(crate) struct Watch {
    tool: Tool,
    uri: String,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.tool.0.actor.do_send(Event::Unsubscribed(std::mem::take(&mut self.uri)));
    }
}

impl Tool {
    /// Subscribes. The returned future sends the caller an acknowledgement, and then each update.
    /// The caller knows the tool's URIs with `suffix` at their end.
    pub(crate) async fn watch(
        &self,
        uri: String,
        suffix: String,
        caller: Caller,
        inside: Option<&AgentName>,
    ) -> Result<impl Future<Output = McpError> + use<>, McpError> {
        let mut notifications = self.notifications();
        let counted = self.ask(|done| Event::Subscribed(uri.clone(), done));
        let watch = Watch { tool: self.clone(), uri };
        // Wait until the actor has counted this subscriber. Otherwise an earlier client's unsubscribe
        // could reach the program after this subscribe.
        counted.await.ok();
        watch.subscribe(inside).await?;
        let mut restarts = self.status().life.restarts();
        Ok(async move {
            caller.notify(&notice::bare(notice::ACKNOWLEDGED));
            let perhaps_updated =
                notice::new(notice::UPDATED, &params(&format!("{}{suffix}", watch.uri)));
            loop {
                let has_restarted = move |ToolStatus { life, .. }: &ToolStatus| {
                    Some(life.restarts()).filter(|count| life.is_running() && *count != restarts)
                };
                tokio::select! {
                    notification = notifications.recv() => match notification {
                        Ok(notification) if watch.covers(&notification) => {
                            caller.notify(&with_suffix(notification, &suffix));
                        }
                        Ok(_) => {}
                        Err(RecvError::Lagged(_)) => caller.notify(&perhaps_updated),
                        Err(closed) => return McpError::internal(closed),
                    },
                    count = watch.tool.wait(has_restarted) => {
                        restarts = count;
                        watch.subscribe(None).await.ok();
                        caller.notify(&perhaps_updated);
                    }
                }
            }
        })
    }
}

impl Watch {
    async fn subscribe(&self, inside: Option<&AgentName>) -> Answer {
        self.tool.request(request(Exchange::Subscribe, &self.uri), inside).await
    }

    /// An update may name a part of the resource that was subscribed to.
    fn covers(&self, notification: &Bytes) -> bool {
        let notification = Object::parse(notification).unwrap_or_default();
        let uri = notification.object("params").and_then(|params| params.get::<String>("uri"));
        let rest = uri.as_deref().and_then(|uri| uri.strip_prefix(&self.uri));
        notification.get::<String>("method").as_deref() == Some(notice::UPDATED)
            && rest.is_some_and(|rest| {
                rest.is_empty() || rest.starts_with(['/', '#', '?']) || self.uri.ends_with('/')
            })
    }
}

fn with_suffix(update: Bytes, suffix: &str) -> Bytes {
    let changed = Object::parse(&update).filter(|_| !suffix.is_empty()).and_then(|update| {
        let params = update.object("params")?;
        let uri = params.get::<String>("uri")? + suffix;
        Some(notice::new(notice::UPDATED, &params.with("uri", &uri)))
    });
    changed.unwrap_or(update)
}

pub(super) fn request(exchange: Exchange, uri: &str) -> Request {
    Request::plain(exchange, params(uri).to_bytes())
}

fn params(uri: &str) -> Object<'static> {
    Object::default().with("uri", uri)
}
