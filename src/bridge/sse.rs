//! Offers a server with the HTTP+SSE transport of MCP 2024-11-05 as Streamable HTTP. Such a server
//! sends all its messages on one stream, whose first event names the URL to post to.

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Response, StatusCode};
use purser_mcp::front::{self, Body};
use purser_mcp::raw::Object;
use purser_mcp::sse::{Event, Parser};
use purser_wire::MAX_MESSAGE;
use reqwest::Url;
use tokio::sync::mpsc;

use super::Upstream;

const EVENT_STREAM: &str = "text/event-stream";
/// How many messages may wait for the proxy on one stream.
const BACKLOG: usize = 64;

/// The server's stream.
pub(super) struct Events {
    upstream: Rc<Upstream>,
    body: reqwest::Response,
    parser: Parser,
}

impl Events {
    /// The inner error is the status of an answer that is not an event stream.
    pub(super) async fn open(upstream: Rc<Upstream>) -> Result<Result<Self, StatusCode>> {
        let accept = header(ACCEPT, EVENT_STREAM);
        let body = upstream.send(Method::GET, &upstream.url, accept, Bytes::new()).await?;
        let kind = body.headers().get(CONTENT_TYPE).map(HeaderValue::as_bytes).unwrap_or_default();
        if !body.status().is_success() || !kind.starts_with(EVENT_STREAM.as_bytes()) {
            return Ok(Err(body.status()));
        }
        Ok(Ok(Self { upstream, body, parser: Parser::new(MAX_MESSAGE) }))
    }

    async fn next(&mut self, is_wanted: fn(&Event) -> bool) -> Result<Bytes> {
        loop {
            while let Some(event) = self.parser.next_event()? {
                if is_wanted(&event) {
                    return Ok(event.data);
                }
            }
            let piece = self.body.chunk().await.map_err(|error| self.upstream.broken(error))?;
            let piece = piece.with_context(|| format!("{} ended the session", self.upstream))?;
            self.parser.push(&piece);
        }
    }
}

/// A request that waits for its answer.
struct Pending {
    progress_token: Option<String>,
    stream: mpsc::Sender<Bytes>,
}

pub(super) struct Session {
    upstream: Rc<Upstream>,
    endpoint: Url,
    /// By id. The proxy's ids are integers.
    pending: RefCell<HashMap<u64, Pending>>,
    /// For the messages that belong to no request.
    shared: mpsc::Sender<Bytes>,
    /// The receiver of `shared`, until the proxy asks for that stream.
    unclaimed: RefCell<Option<mpsc::Receiver<Bytes>>>,
}

impl Session {
    pub(super) async fn begin(events: &mut Events) -> Result<Self> {
        let endpoint = events.next(|event| event.name == "endpoint" || event.is_message()).await?;
        let upstream = events.upstream.clone();
        let endpoint = upstream.url.join(str::from_utf8(&endpoint)?)?;
        let is_own = endpoint.origin() == upstream.url.origin();
        ensure!(is_own, "{upstream} names an endpoint at another origin, which is sent nothing");
        let (shared, unclaimed) = mpsc::channel(BACKLOG);
        let (pending, unclaimed) = (RefCell::default(), Some(unclaimed).into());
        Ok(Self { upstream, endpoint, pending, shared, unclaimed })
    }

    /// Hands the server's messages to the proxy, until the session ends with its stream.
    pub(super) async fn relay(&self, mut events: Events) -> Result<Infallible> {
        loop {
            let message = events.next(Event::is_message).await?;
            let Some(stream) = self.stream_for(&message) else { continue };
            // JSON has line breaks only as white space.
            let event =
                format!("data: {}\n\n", String::from_utf8_lossy(&message).replace('\n', " "));
            stream.send(event.into()).await.ok();
        }
    }

    /// Chooses the stream for a message. Progress goes on its request's stream, so that the answer
    /// cannot overtake it.
    fn stream_for(&self, message: &[u8]) -> Option<mpsc::Sender<Bytes>> {
        let message = String::from_utf8_lossy(message);
        let (message, mut pending) =
            (Object::parse(message.as_bytes())?, self.pending.borrow_mut());
        if message.raw("method").is_none() {
            return Some(pending.remove(&message.get::<u64>("id")?)?.stream);
        }
        if let Some(token) = message.object("params").and_then(|it| it.get("progressToken")) {
            let token = Some(token);
            return Some(pending.values().find(|it| it.progress_token == token)?.stream.clone());
        }
        // Waiting for room on a stream that nobody reads yet would hold up the handshake.
        (self.unclaimed.borrow().is_none() || self.shared.capacity() > 0)
            .then(|| self.shared.clone())
    }

    /// Serves one request of the proxy.
    pub(super) async fn pass(&self, method: &Method, body: Bytes) -> Result<Response<Body>> {
        if method == Method::GET {
            let taken = || front::refusal(StatusCode::METHOD_NOT_ALLOWED, "the stream is taken");
            return Ok(self.unclaimed.take().map_or_else(taken, event_stream));
        }
        let message = Object::parse(&body).unwrap_or_default();
        let method = message.get::<String>("method");
        if method.as_deref() == Some("server/discover") {
            return Ok(front::refusal(StatusCode::BAD_REQUEST, "HTTP+SSE needs a handshake"));
        }
        let answer = method.and(message.get::<u64>("id")).map(|id| self.expect(id, &message));
        let kind = header(CONTENT_TYPE, "application/json");
        let posted = self.upstream.send(Method::POST, &self.endpoint, kind, body.clone()).await?;
        ensure!(posted.status().is_success(), self.upstream.refused(posted.status()));
        Ok(answer.map(event_stream).unwrap_or_default())
    }

    fn expect(&self, id: u64, request: &Object) -> mpsc::Receiver<Bytes> {
        let params = request.object("params").unwrap_or_default();
        let progress_token = params.object("_meta").and_then(|meta| meta.get("progressToken"));
        let (stream, answer) = mpsc::channel(BACKLOG);
        let mut pending = self.pending.borrow_mut();
        // A cancelled request is never answered.
        pending.retain(|_, request| !request.stream.is_closed());
        pending.insert(id, Pending { progress_token, stream });
        answer
    }
}

fn event_stream(mut events: mpsc::Receiver<Bytes>) -> Response<Body> {
    let events = stream::poll_fn(move |cx| events.poll_recv(cx));
    let mut response = Response::new(Body::streaming(events.boxed_local()));
    *response.headers_mut() = header(CONTENT_TYPE, EVENT_STREAM);
    response
}

fn header(name: HeaderName, value: &'static str) -> HeaderMap {
    HeaderMap::from_iter([(name, HeaderValue::from_static(value))])
}
