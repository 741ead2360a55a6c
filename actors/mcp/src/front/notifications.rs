//! A server's notifications, as the lines that each generation's clients expect.

use std::future::ready;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};

use crate::Server;
use crate::generation::{ACKNOWLEDGED, Generation, LISTS, SUBSCRIPTION_ID, edit_meta};
use crate::jsonrpc::{self, CANCELLED, Call, Id};
use crate::raw::Object;

/// These name a request. Sent to every client, they would be taken for news of another one.
const ABOUT_A_REQUEST: [&str; 2] = [CANCELLED, "notifications/progress"];

/// What an old client gets without asking.
pub(super) fn unsolicited(server: &dyn Server) -> LocalBoxStream<'static, Bytes> {
    let line = |notification: Bytes| {
        let Call { method, params } = Call::parse(&notification)?;
        let params = jsonrpc::params(&params).ok()?;
        (method.starts_with("notifications/") && !ABOUT_A_REQUEST.contains(&&*method))
            .then(|| jsonrpc::encode_notification(&method, &params))
    };
    server.notifications().filter_map(move |notification| ready(line(notification))).boxed_local()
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
    let granted = lists.iter().fold(Object::default(), |all, list| all.with(list.filter, &true));

    let first = tagged(Object::default().with("notifications", &granted.to_raw()), &id);
    let first = jsonrpc::encode_notification(ACKNOWLEDGED, &first);
    let last = Generation::New.shape_result(tagged(Object::default(), &id), false);
    let last = jsonrpc::encode_result(&id, &last);

    let line = move |notification: Bytes| {
        let Call { method, params } = Call::parse(&notification)?;
        lists.iter().find(|list| list.changed == method)?;
        Some(jsonrpc::encode_notification(&method, &tagged(jsonrpc::params(&params).ok()?, &id)))
    };
    let wanted = server.notifications().filter_map(move |notification| ready(line(notification)));
    stream::iter([first]).chain(wanted).chain(stream::iter([last])).boxed_local()
}

fn tagged<'a>(mut body: Object<'a>, subscription: &Id) -> Object<'a> {
    edit_meta(&mut body, |meta| meta.set(SUBSCRIPTION_ID, subscription));
    body
}
