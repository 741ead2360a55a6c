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

/// The headers that each path's tools declare.
#[derive(Default)]
pub(super) struct ParamHeaders(RefCell<HashMap<String, Mirror>>);

impl ParamHeaders {
    /// Reads the declarations in the line that answers a `tools/list`.
    pub(super) fn learn(&self, head: &Parts, line: &Bytes) {
        if let Some(list) = Object::parse(line).unwrap_or_default().raw("result") {
            self.replace(head, list.get().as_bytes());
        }
    }

    fn replace(&self, head: &Parts, list: &[u8]) {
        let (mut mirror, mut mirrors) = (Mirror::default(), self.0.borrow_mut());
        mirror.learn(list);
        if mirrors.len() == MAX_PATHS {
            mirrors.clear();
        }
        mirrors.insert(head.uri.path().into(), mirror);
    }

    /// The header of a `tools/call` that is missing or differs from its argument.
    pub(super) async fn mismatch(
        &self,
        head: &Parts,
        call: &Object<'_>,
        server: &dyn Server,
    ) -> Option<String> {
        let check = || self.0.borrow().get(head.uri.path())?.mismatch(call, &head.headers);
        let has_any = head.headers.keys().any(|name| name.as_str().starts_with(PREFIX));
        let verdict = check();
        // The list may have changed, so it is fetched again before a call is refused.
        if verdict.as_ref().map_or(has_any, Option::is_some)
            && let Ok(list) = server.exchange(Exchange::ListTools, "null".into()).await
        {
            self.replace(head, &list);
            return check().flatten();
        }
        verdict.flatten()
    }
}
