//! The HTTP+SSE transport of MCP 2024-11-05. One stream brings all that the server says, after a
//! first event that names where to post. The session ends with that stream, and so does the bridge.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use purser_mcp::raw::Object;
use purser_mcp::sse::Parser;
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::mcp::McpError;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Method, Response, Url};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};

use super::Upstream;
use crate::cli::output;

const EVENT_STREAM: &str = "text/event-stream";
const POSTS_AT_ONCE: usize = 64;

pub(super) async fn serve(upstream: Upstream) -> Result<()> {
    let accept = header(ACCEPT, EVENT_STREAM);
    let body = upstream.send(Method::GET, &upstream.url, accept, Bytes::new()).await?;
    let kind = body.headers().get(CONTENT_TYPE).map(HeaderValue::as_bytes).unwrap_or_default();
    let is_stream = body.status().is_success() && kind.starts_with(EVENT_STREAM.as_bytes());
    ensure!(is_stream, upstream.refused(body.status()));

    let mut events = Events { upstream: &upstream, body, parser: Parser::new(MAX_MESSAGE) };
    let endpoint = upstream.url.join(str::from_utf8(&events.next().await?)?)?;
    let is_own = endpoint.origin() == upstream.url.origin();
    ensure!(is_own, "{upstream} names an endpoint at another origin, which is sent nothing");
    tokio::select! {
        ended = events.print() => ended,
        ended = post_input(&upstream, &endpoint) => ended,
    }
}

struct Events<'a> {
    upstream: &'a Upstream,
    body: Response,
    parser: Parser,
}

impl Events<'_> {
    async fn next(&mut self) -> Result<Bytes> {
        loop {
            if let Some(event) = self.parser.next_event()? {
                return Ok(event);
            }
            let piece = self.body.chunk().await.map_err(|error| self.upstream.broken(error))?;
            let piece = piece.with_context(|| format!("{} ended the session", self.upstream))?;
            self.parser.push(&piece);
        }
    }

    async fn print(&mut self) -> Result<()> {
        loop {
            // JSON has line breaks only as white space.
            output::line(String::from_utf8_lossy(&self.next().await?).replace('\n', " "))?;
        }
    }
}

/// A server may answer a request's post only once it has done the work, so those go side by side.
/// Any other message is posted before the next is read, as the handshake's last one must be.
async fn post_input(upstream: &Upstream, endpoint: &Url) -> Result<()> {
    let post = async |line: String| {
        let kind = header(CONTENT_TYPE, "application/json");
        let status = upstream.send(Method::POST, endpoint, kind, line.into()).await?.status();
        if status.is_success() { Ok(()) } else { Err(upstream.refused(status)) }
    };
    let request = async |id: Value, line| {
        let Err(error) = post(line).await else { return Ok(()) };
        let error = json!({ "code": McpError::INTERNAL, "message": error.to_string() });
        output::line(json!({ "jsonrpc": "2.0", "id": id, "error": error }))
    };
    let (mut lines, mut requests) = (BufReader::new(stdin()).lines(), FuturesUnordered::new());
    loop {
        let line = tokio::select! {
            Some(posted) = requests.next() => {
                posted?;
                continue;
            }
            line = lines.next_line(), if requests.len() < POSTS_AT_ONCE => line?,
        };
        let Some(line) = line else { return Ok(()) };
        match request_id(&line) {
            Some(id) => requests.push(request(id, line)),
            None => post(line).await.unwrap_or_else(output::note),
        }
    }
}

fn request_id(line: &str) -> Option<Value> {
    Object::parse(line.as_bytes()).filter(|message| message.raw("method").is_some())?.get("id")
}

fn header(name: HeaderName, value: &'static str) -> HeaderMap {
    HeaderMap::from_iter([(name, HeaderValue::from_static(value))])
}
