//! `/agents/AGENT/mcp` and `/agents/AGENT/tools/TOOL/mcp`, each behind the agent's bearer token.

use std::rc::Rc;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Request, Response, StatusCode};
use purser_mcp::front::{self, Body, HttpFront};
use tokio::net::TcpListener;

use super::Endpoint;
use crate::daemon::Daemon;
use crate::monitor;

pub(crate) async fn serve(listener: TcpListener, daemon: Daemon) {
    let mcp = Rc::new(HttpFront::default());
    let handle = move |request| route(request, daemon.clone(), mcp.clone());
    front::listen_with_tokens(listener, handle).await;
}

async fn route(request: Request<Incoming>, daemon: Daemon, mcp: Rc<HttpFront>) -> Response<Body> {
    let segments: Vec<_> = request.uri().path().trim_matches('/').split('/').collect();
    let (agent, only) = match segments[..] {
        ["agents", agent, "mcp"] => (agent, None),
        ["agents", agent, "tools", tool, "mcp"] => (agent, Some(tool.to_owned())),
        ["healthz"] => return monitor::http::health(),
        ["readyz"] => return monitor::http::readiness(&daemon),
        ["metrics"] => {
            if !bearer_token(&request).is_some_and(|it| daemon.is_token_of(monitor::SCRAPER, it)) {
                return monitor::http::unauthorized();
            }
            front::mark_authenticated(&request);
            return Box::pin(monitor::http::metrics(&daemon)).await;
        }
        _ => {
            return front::refusal(
                StatusCode::NOT_FOUND,
                "the endpoint is /agents/AGENT/mcp; `purser url AGENT` prints it",
            );
        }
    };
    // An unknown agent gets the same answer, so that names cannot be probed.
    let Some((agent, revoked)) =
        bearer_token(&request).and_then(|token| daemon.authenticate(agent, token))
    else {
        return unauthorized();
    };
    front::mark_authenticated(&request);
    let endpoint = Endpoint::outside(agent, only);
    let served = mcp.serve(request, &endpoint);
    let response = revoked.run_until_cancelled(served).await.unwrap_or_else(unauthorized);
    response.map(|body| body.until(revoked.cancelled_owned()))
}

fn unauthorized() -> Response<Body> {
    let advice =
        "send this agent's token as `Authorization: Bearer TOKEN`; `purser url AGENT` prints it";
    let mut refusal = front::refusal(StatusCode::UNAUTHORIZED, advice);
    refusal.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    refusal
}

fn bearer_token(request: &Request<Incoming>) -> Option<&str> {
    let (scheme, token) = request.headers().get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
