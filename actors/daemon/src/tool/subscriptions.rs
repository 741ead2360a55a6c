//! Subscriptions to a tool's resources. The tool holds one for each resource, however many clients
//! watch it, and each new container is given them again.

use bytes::Bytes;
use purser_mcp::raw::Object;
use purser_mcp::{Caller, Request, notice};
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use tokio::sync::broadcast::error::RecvError;

use super::actor::Command;
use super::{Tool, ToolStatus};
use crate::api::State;
use crate::config::AgentName;
use crate::run::{Pending, Work};

/// One client's share of a subscription.
pub(crate) struct Watch {
    tool: Tool,
    uri: String,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.tool.0.actor.do_send(Command::Unwatched(std::mem::take(&mut self.uri)));
    }
}

impl Tool {
    /// Subscribes. The future that this gives tells the caller so, and then of each update.
    pub(crate) async fn watch(
        &self,
        uri: String,
        caller: Caller,
        inside: Option<&AgentName>,
    ) -> Result<impl Future<Output = McpError> + use<>, McpError> {
        let mut notifications = self.notifications();
        self.0.status.send_if_modified(|status| {
            *status.watchers.entry(uri.clone()).or_default() += 1;
            status.review_sleep();
            false
        });
        let watch = Watch { tool: self.clone(), uri };
        watch.subscribe(inside).await?;
        let mut restarts = self.status().restarts;
        Ok(async move {
            caller.tell(&notice::bare(notice::ACKNOWLEDGED));
            let perhaps_updated = notice::new(notice::UPDATED, &params(&watch.uri));
            loop {
                let is_back = move |status: &ToolStatus| {
                    (status.state == State::Running && status.restarts != restarts)
                        .then_some(status.restarts)
                };
                tokio::select! {
                    notification = notifications.recv() => match notification {
                        Ok(notification) if watch.covers(&notification) => caller.tell(&notification),
                        Ok(_) => {}
                        Err(RecvError::Lagged(_)) => caller.tell(&perhaps_updated),
                        Err(closed) => return McpError::internal(closed),
                    },
                    count = watch.tool.wait(is_back) => {
                        restarts = count;
                        watch.subscribe(None).await.ok();
                        caller.tell(&perhaps_updated);
                    }
                }
            }
        })
    }
}

impl Watch {
    async fn subscribe(&self, inside: Option<&AgentName>) -> Answer {
        let request = Request::plain(Exchange::Subscribe, params(&self.uri).to_bytes());
        self.tool.request(request, inside).await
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

impl ToolStatus {
    /// Unsubscribes, if that was the last watcher.
    pub(super) fn unwatched(&mut self, uri: &str) -> Option<Pending> {
        let watchers = self.watchers.get_mut(uri)?;
        *watchers -= 1;
        (*watchers == 0).then(|| self.watchers.remove(uri))?;
        self.review_sleep();
        let request = Request::plain(Exchange::Unsubscribe, params(uri).to_bytes());
        let run = self.run.as_ref().filter(|_| self.state == State::Running)?;
        Some(run.submit(Work::Exchange { request, caller: None }))
    }
}

fn params(uri: &str) -> Object<'static> {
    Object::default().with("uri", uri)
}
