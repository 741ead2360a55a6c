//! What an endpoint's listeners are told.

use std::future::ready;
use std::task::Poll;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{Stream, StreamExt};
use purser_mcp::notice;
use tokio::sync::broadcast::error::RecvError;

use crate::fleet::toolbox::{Slot, Toolbox, Tools};

/// The notifications of the tools in the box, whichever those are at the time.
pub(super) fn of(toolbox: &Toolbox, only: Option<String>) -> impl Stream<Item = Bytes> + use<> {
    let listen = move |tools: &Tools| -> SelectAll<_> {
        match &only {
            Some(only) => tools.find(only).into_iter().filter_map(of_slot).collect(),
            None => tools.slots().filter_map(of_slot).collect(),
        }
    };
    let mut toolbox = toolbox.subscribe();
    let mut streams = listen(&toolbox.borrow_and_update());
    let changes = stream::unfold(toolbox, async |mut toolbox| {
        toolbox.changed().await.ok()?;
        let tools = toolbox.borrow_and_update().clone();
        Some((tools, toolbox))
    });
    let mut changes = changes.fuse().boxed_local();
    let batches = stream::poll_fn(move |cx| {
        if let Poll::Ready(Some(notification)) = streams.poll_next_unpin(cx) {
            return Poll::Ready(Some(vec![notification]));
        }
        changes.poll_next_unpin(cx).map(|tools| {
            streams = listen(&tools?);
            Some(notice::missed())
        })
    });
    batches.flat_map(stream::iter)
}

fn of_slot(slot: &Slot) -> Option<BoxStream<'static, Bytes>> {
    let is_shared = slot.is_shared;
    let all = stream::unfold(slot.tool.as_ref().ok()?.notifications(), |mut tool| async {
        match tool.recv().await {
            Ok(notification) => Some((vec![notification], tool)),
            Err(RecvError::Lagged(_)) => Some((notice::missed(), tool)),
            Err(RecvError::Closed) => None,
        }
    });
    let all = all.flat_map(stream::iter);
    Some(all.filter(move |notification| ready(is_for_listeners(notification, is_shared))).boxed())
}

/// What a shared tool says may be about another agent's call. Progress belongs to one caller, and
/// an update to those who subscribed.
fn is_for_listeners(notification: &[u8], is_shared: bool) -> bool {
    match notice::method(notification).as_deref() {
        Some(method) if notice::LIST_CHANGES.contains(&method) => true,
        Some(notice::PROGRESS | notice::UPDATED | "notifications/cancelled") | None => false,
        Some(_) => !is_shared,
    }
}
