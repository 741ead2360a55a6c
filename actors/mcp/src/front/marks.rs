//! Holds a new client's `Mcp-Param-*` headers to its call's arguments.
//!
//! A client learns which headers to send from the list of tools. So does this, for each path, as
//! that list passes; a call with a header that no list has explained has one fetched.

use std::cell::RefCell;
use std::collections::HashMap;

use bytes::Bytes;
use hyper::http::request::Parts;
use purser_wire::tags::Exchange;

use crate::Server;
use crate::mirror::{Mirror, PREFIX};
use crate::raw::Object;

/// More paths than this are checked only by fetching their lists.
const MAX_PATHS: usize = 256;

thread_local! {
    static MIRRORS: RefCell<HashMap<String, Mirror>> = RefCell::default();
}

/// Notes the marks in the line that answers a `tools/list`.
pub(super) fn learn(head: &Parts, line: &Bytes) {
    let line = Object::parse(line).unwrap_or_default();
    if let Some(list) = line.raw("result") {
        replace(head, list.get().as_bytes());
    }
}

fn replace(head: &Parts, list: &[u8]) {
    let mut mirror = Mirror::default();
    mirror.learn(list);
    MIRRORS.with_borrow_mut(|mirrors| {
        if mirrors.len() == MAX_PATHS {
            mirrors.clear();
        }
        mirrors.insert(head.uri.path().into(), mirror);
    });
}

/// The header of a `tools/call` that is missing or differs from its argument.
pub(super) async fn mismatch(
    head: &Parts,
    call: &Object<'_>,
    server: &dyn Server,
) -> Option<String> {
    let check = || {
        MIRRORS.with_borrow(|mirrors| mirrors.get(head.uri.path())?.mismatch(call, &head.headers))
    };
    let has_any = head.headers.keys().any(|name| name.as_str().starts_with(PREFIX));
    let verdict = check();
    // A refusal must not rest on a list that has changed since.
    if verdict.as_ref().map_or(has_any, Option::is_some)
        && let Ok(list) = server.exchange(Exchange::ListTools, "null".into()).await
    {
        replace(head, &list);
        return check().flatten();
    }
    verdict.flatten()
}
