//! Checks that a new client's `Mcp-Param-*` headers match its call's arguments.
//!
//! The list of tools says which headers to send. This cache learns from each list that a client
//! asks for, and fetches the list itself if a call has an unknown header.

use std::cell::RefCell;
use std::collections::HashMap;

use bytes::Bytes;
use hyper::http::request::Parts;
use purser_wire::tags::Exchange;

use crate::Server;
use crate::param_headers::{PREFIX, ParamHeaders};
use crate::raw::Object;

/// At this many paths the cache is cleared.
const MAX_PATHS: usize = 256;

/// The headers that each path's tools declare.
#[derive(Default)]
pub(super) struct ParamHeaderCheck(RefCell<HashMap<String, ParamHeaders>>);

impl ParamHeaderCheck {
    /// Reads the declarations in the line that answers a `tools/list`.
    pub(super) fn learn(&self, head: &Parts, line: &Bytes) {
        if let Some(list) = Object::parse(line).unwrap_or_default().raw("result") {
            self.replace(head, list.get().as_bytes());
        }
    }

    fn replace(&self, head: &Parts, list: &[u8]) {
        let (mut param_headers, mut by_path) = (ParamHeaders::default(), self.0.borrow_mut());
        param_headers.learn(list);
        if by_path.len() == MAX_PATHS {
            by_path.clear();
        }
        by_path.insert(head.uri.path().into(), param_headers);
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
