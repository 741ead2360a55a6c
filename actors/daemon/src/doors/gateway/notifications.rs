//! The notifications that an endpoint sends to its clients.

use std::future::ready;
use std::task::Poll;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{Stream, StreamExt};
use purser_mcp::notice;
use tokio::sync::broadcast::error::RecvError;

use crate::fleet::toolbox::{ToolEntry, Toolbox, Tools};

/// The notifications of the agent's tools. The stream follows tools as they are added and removed.
pub(super) fn of(toolbox: &Toolbox, only: Option<String>) -> impl Stream<Item = Bytes> + use<> {
    let listen = move |tools: &Tools| -> SelectAll<_> {
        match &only {
            Some(only) => tools.find(only).into_iter().filter_map(of_entry).collect(),
            None => tools.entries().filter_map(of_entry).collect(),
        }
    };
    let toolbox = toolbox.subscribe();
    let mut streams = listen(&toolbox.get());
    let changes =
        stream::unfold(toolbox, async |mut toolbox| Some((toolbox.next().await?, toolbox)));
    let mut changes = changes.fuse().boxed_local();
    let batches = stream::poll_fn(move |cx| {
        if let Poll::Ready(Some(notification)) = streams.poll_next_unpin(cx) {
            return Poll::Ready(Some(vec![notification]));
        }
        changes.poll_next_unpin(cx).map(|tools| {
            streams = listen(&*tools?);
            Some(notice::missed())
        })
    });
    batches.flat_map(stream::iter)
}

fn of_entry(entry: &ToolEntry) -> Option<BoxStream<'static, Bytes>> {
    let is_shared = entry.is_shared;
    let all = stream::unfold(entry.tool.as_ref().ok()?.notifications(), |mut tool| async {
        match tool.recv().await {
            Ok(notification) => Some((vec![notification], tool)),
            Err(RecvError::Lagged(_)) => Some((notice::missed(), tool)),
            Err(RecvError::Closed) => None,
        }
    });
    let all = all.flat_map(stream::iter);
    Some(all.filter(move |notification| ready(is_for_listeners(notification, is_shared))).boxed())
}

/// Whether a notification goes to every listener. Progress goes only to the caller, and a resource
/// update only to its subscribers. A task's status is for its owner, who polls for it. A shared
/// tool's other notifications are dropped, except for list changes,
/// because they may be about another agent's call.
fn is_for_listeners(notification: &[u8], is_shared: bool) -> bool {
    match notice::method(notification).as_deref() {
        Some(method) if notice::LIST_CHANGES.contains(&method) => true,
        Some(notice::PROGRESS | notice::UPDATED | "notifications/cancelled") | None => false,
        Some(method) if method.starts_with("notifications/tasks") => false,
        Some(_) => !is_shared,
    }
}
