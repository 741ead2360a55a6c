//! Passes Streamable HTTP through, in whichever generation the proxy speaks it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName};
use hyper::http::request::Parts;
use hyper::{Method, Response};
use purser_mcp::front::{self, Body};
use purser_mcp::headers::{LAST_EVENT, SESSION, VERSION};
use purser_mcp::raw::Object;
use tokio::time::timeout;

use super::Upstream;

const MAX_ERROR: usize = 64 << 10;
/// The bridge is killed 2 s after it is told to stop.
const DELETE_TIMEOUT: Duration = Duration::from_millis(1500);

pub(super) struct Streamable {
    upstream: Rc<Upstream>,
    /// The headers that name the latest session.
    session: RefCell<HeaderMap>,
}

impl Streamable {
    pub(super) fn new(upstream: Rc<Upstream>) -> Self {
        Self { upstream, session: RefCell::default() }
    }

    /// Relays one request. The flag says whether the answer is one that a server with only HTTP+SSE
    /// would give.
    pub(super) async fn pass(&self, head: &Parts, body: Bytes) -> Result<(Response<Body>, bool)> {
        let Self { upstream, .. } = self;
        let answer = upstream.send(head.method.clone(), &upstream.url, of_mcp(&head.headers), body);
        let answer = answer.await?;
        let (status, headers) = (answer.status(), of_mcp(answer.headers()));
        let body = if status.is_success() {
            self.note_session(&head.headers, &headers);
            let pieces = stream::unfold(answer, async |mut it| Some((it.chunk().await.ok()??, it)));
            Body::streaming(pieces.boxed_local())
        } else {
            let text = Limited::new(reqwest::Body::from(answer), MAX_ERROR).collect().await;
            let text = text.map(|text| text.to_bytes()).unwrap_or_default();
            let is_mcp = Object::parse(&text).is_some_and(|it| it.raw("jsonrpc").is_some());
            if !is_mcp || matches!(status.as_u16(), 401 | 403) {
                let refusal = front::refusal(status, &upstream.refused(status).to_string());
                return Ok((refusal, matches!(status.as_u16(), 400 | 404 | 405)));
            }
            text.into()
        };
        let mut response = Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        // A 400 with an MCP error is how a server of the new generation refuses the old handshake.
        Ok((response, matches!(status.as_u16(), 404 | 405)))
    }

    /// The handshake's answer names the session, and the requests after it name the version.
    fn note_session(&self, request: &HeaderMap, answer: &HeaderMap) {
        let (name, source) = match (request.contains_key(SESSION), request.contains_key(VERSION)) {
            (false, false) => (SESSION, answer),
            (true, _) => (VERSION, request),
            (false, true) => return,
        };
        if let Some(value) = source.get(&name) {
            self.session.borrow_mut().insert(name, value.clone());
        }
    }

    /// Lets the server free what it keeps for the session. It may refuse.
    pub(super) async fn end_session(&self) {
        let (upstream, session) = (&self.upstream, self.session.take());
        if session.contains_key(SESSION) {
            let delete = upstream.send(Method::DELETE, &upstream.url, session, Bytes::new());
            timeout(DELETE_TIMEOUT, delete).await.ok();
        }
    }
}

/// The headers that belong to MCP, and not to one hop.
fn of_mcp(headers: &HeaderMap) -> HeaderMap {
    let is_of_mcp = |name: &HeaderName| {
        [ACCEPT, CONTENT_TYPE, LAST_EVENT].contains(name) || name.as_str().starts_with("mcp-")
    };
    let kept = headers.iter().filter(|(name, _)| is_of_mcp(name));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}
