//! A server's notifications, as the lines that each generation's clients expect.

use std::future::ready;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;

use super::session::Session;
use crate::generation::{Generation, LISTS, SUBSCRIPTION_ID, edit_meta};
use crate::jsonrpc::{self, CANCELLED, Call, Id};
use crate::raw::Object;
use crate::{CallOptions, ChargedAnswer, Dialogue, Event, Server, notice};

/// How many resources one client may subscribe to.
pub(super) const MAX_SUBSCRIPTIONS: usize = 256;

/// The notifications for an old client that belong to none of its requests.
pub(super) fn unsolicited(
    server: &dyn Server,
    session: Rc<Session>,
) -> LocalBoxStream<'static, Bytes> {
    let all = merge(server.notifications(), session.updates());
    let line = move |notification: Bytes| {
        let Call { method, params } = Call::parse(&notification)?;
        let params = jsonrpc::params(&params).ok()?;
        let is_wanted = match &*method {
            // These name a request, and another client may have one with the same id.
            CANCELLED | notice::PROGRESS => false,
            notice::LOG => session.level.get().is_none_or(|level| level.admits(&params)),
            method => method.starts_with("notifications/"),
        };
        is_wanted.then(|| jsonrpc::encode_notification(&method, &params))
    };
    all.filter_map(move |notification| ready(line(notification))).boxed_local()
}

/// A resource's updates, once the subscription is in place. Dropping them ends it.
pub(super) fn watch(
    server: &dyn Server,
    uri: &str,
) -> impl Future<Output = Result<LocalBoxStream<'static, Bytes>, McpError>> + use<> {
    let params = Object::default().with("uri", uri).to_bytes();
    let mut dialogue =
        Dialogue::start(server, Exchange::Watch, params, Some(CallOptions::default()));
    async move {
        if let Event::Answer(ChargedAnswer { answer, .. }) = dialogue.next().await {
            return Err(answer.err().unwrap_or_else(|| McpError::internal("the resource is gone")));
        }
        let updates = stream::unfold(dialogue, async |mut dialogue| {
            let Event::Notification(notification) = dialogue.next().await else { return None };
            Some((notification, dialogue))
        });
        let is_update = |it: &Bytes| ready(notice::method(it).as_deref() == Some(notice::UPDATED));
        Ok(updates.filter(is_update).boxed_local())
    }
}

/// The answer to a `subscriptions/listen`: the acknowledgement, the notifications that were asked
/// for, and a result if the server's stream ends.
pub(super) fn subscription(
    server: &dyn Server,
    id: Id,
    params: &Object,
) -> LocalBoxStream<'static, Bytes> {
    let filter = params.object("notifications").unwrap_or_default();
    let lists: Vec<_> = LISTS.iter().filter(|list| filter.get(list.filter) == Some(true)).collect();
    let mut granted = lists.iter().fold(Object::default(), |all, it| all.with(it.filter, &true));
    let changes = server.notifications().filter(move |notification| {
        let method = notice::method(notification);
        ready(lists.iter().any(|list| Some(list.changed) == method.as_deref()))
    });

    let uris: Vec<String> = filter.get("resourceSubscriptions").unwrap_or_default();
    let watches = (uris.into_iter().take(MAX_SUBSCRIPTIONS))
        .map(|uri| watch(server, &uri).map(|updates| Some((uri, updates.ok()?))));
    let lines = join_all(watches).map(move |watches| {
        let (uris, updates): (Vec<_>, Vec<_>) = watches.into_iter().flatten().unzip();
        if !uris.is_empty() {
            granted.set("resourceSubscriptions", &uris);
        }
        let first = tagged(Object::default().with("notifications", &granted.to_raw()), &id);
        let first = jsonrpc::encode_notification(notice::ACKNOWLEDGED, &first);
        let last = Generation::New.shape_result(tagged(Object::default(), &id), false);
        let last = jsonrpc::encode_result(&id, &last);

        let line = move |notification: Bytes| {
            let Call { method, params } = Call::parse(&notification)?;
            let params = tagged(jsonrpc::params(&params).ok()?, &id);
            Some(jsonrpc::encode_notification(&method, &params))
        };
        let wanted = merge(changes.boxed_local(), stream::select_all(updates).boxed_local());
        let wanted = wanted.filter_map(move |notification| ready(line(notification)));
        stream::iter([first]).chain(wanted).chain(stream::iter([last]))
    });
    lines.flatten_stream().boxed_local()
}

/// Both streams, until the first one ends.
fn merge(
    main: LocalBoxStream<'static, Bytes>,
    other: LocalBoxStream<'static, Bytes>,
) -> LocalBoxStream<'static, Bytes> {
    let both = stream::select(main.map(Some).chain(stream::iter([None])), other.map(Some));
    both.scan((), |(), notification| ready(notification)).boxed_local()
}

fn tagged<'a>(mut body: Object<'a>, subscription: &Id) -> Object<'a> {
    edit_meta(&mut body, |meta| meta.set(SUBSCRIPTION_ID, subscription));
    body
}
