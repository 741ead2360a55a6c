//! `/healthz` and `/readyz`, which need no token and answer with one word, and `/metrics`, which
//! needs its token.

use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Response, StatusCode};
use purser_mcp::front::Body;

use super::metrics;
use crate::fleet::{Fleet, Readiness};

const PLAIN: &str = "text/plain; charset=utf-8";
const EXPOSITION: &str = "text/plain; version=0.0.4; charset=utf-8";

/// An answer shows that no actor is blocking its thread.
pub(crate) async fn health(fleet: &Fleet) -> Response<Body> {
    fleet.threads().ping().await;
    text(StatusCode::OK, PLAIN, "ok\n")
}

pub(crate) fn readiness(fleet: &Fleet) -> Response<Body> {
    match fleet.readiness() {
        Readiness::Ready => text(StatusCode::OK, PLAIN, "ready\n"),
        Readiness::Starting => text(StatusCode::SERVICE_UNAVAILABLE, PLAIN, "starting\n"),
        Readiness::Stopping => text(StatusCode::SERVICE_UNAVAILABLE, PLAIN, "stopping\n"),
    }
}

pub(crate) async fn metrics(fleet: &Fleet) -> Response<Body> {
    text(StatusCode::OK, EXPOSITION, metrics::render(fleet).await)
}

/// The response to a request for the metrics that lacks their token.
pub(crate) fn unauthorized() -> Response<Body> {
    let advice = "send `Authorization: Bearer TOKEN`; `purser url --metrics` prints it\n";
    let mut refusal = text(StatusCode::UNAUTHORIZED, PLAIN, advice);
    refusal.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    refusal
}

fn text(status: StatusCode, kind: &'static str, text: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(text.into().into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
