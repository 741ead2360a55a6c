//! Passes Streamable HTTP through, in whichever generation the proxy speaks it.

use std::net::Ipv4Addr;
use std::rc::Rc;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName};
use hyper::{Request, Response, StatusCode};
use purser_mcp::front::{self, Body};
use purser_mcp::raw::Object;
use tokio::net::TcpListener;

use super::{PORT, Upstream};

const MAX_ERROR: usize = 64 << 10;

pub(super) async fn serve(upstream: Upstream) -> Result<()> {
    let upstream = Rc::new(upstream);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).await?;
    let handle = move |request| {
        let upstream = upstream.clone();
        async move {
            let failed = |error| front::refusal(StatusCode::BAD_GATEWAY, &format!("{error}"));
            pass(&upstream, request).await.unwrap_or_else(failed)
        }
    };
    front::listen(listener, handle).await;
    Ok(())
}

async fn pass(upstream: &Upstream, request: Request<Incoming>) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let (headers, body) = (of_mcp(&head.headers), body.collect().await?.to_bytes());
    let answer = upstream.send(head.method, &upstream.url, headers, body).await?;
    let (status, headers) = (answer.status(), of_mcp(answer.headers()));
    let body = if status.is_success() {
        let pieces = stream::unfold(answer, async |mut it| Some((it.chunk().await.ok()??, it)));
        Body::streaming(pieces.boxed_local())
    } else {
        let text = Limited::new(reqwest::Body::from(answer), MAX_ERROR).collect().await;
        let text = text.map(|text| text.to_bytes()).unwrap_or_default();
        let is_mcp = Object::parse(&text).is_some_and(|message| message.raw("jsonrpc").is_some());
        if !is_mcp || matches!(status.as_u16(), 401 | 403) {
            return Ok(front::refusal(status, &upstream.refused(status).to_string()));
        }
        text.into()
    };
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Ok(response)
}

/// The headers that belong to MCP, and not to one hop.
fn of_mcp(headers: &HeaderMap) -> HeaderMap {
    let is_of_mcp = |name: &HeaderName| {
        [ACCEPT, CONTENT_TYPE].contains(name) || name.as_str().starts_with("mcp-")
    };
    let kept = headers.iter().filter(|(name, _)| is_of_mcp(name));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}
