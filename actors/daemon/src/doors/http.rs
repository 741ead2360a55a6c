//! The routes on `listen`. Those under `/agents/AGENT` need that agent's bearer token.

use std::rc::Rc;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Request, Response, StatusCode};
use purser_mcp::front::{self, Body, HttpFront};
use tokio::net::TcpListener;

use crate::doors::gateway::Endpoint;
use crate::doors::{jobs, monitor};
use crate::fleet::{Fleet, METRICS_OWNER};

pub(crate) async fn serve(listener: TcpListener, fleet: Fleet) {
    let mcp = Rc::new(HttpFront::default());
    let handle = move |request| route(request, fleet.clone(), mcp.clone());
    front::listen_with_tokens(listener, handle).await;
}

enum Target {
    /// All the agent's tools, or one.
    Mcp(Option<String>),
    /// The agent's jobs, or one.
    Jobs(Option<String>),
}

async fn route(request: Request<Incoming>, fleet: Fleet, mcp: Rc<HttpFront>) -> Response<Body> {
    let segments: Vec<_> = request.uri().path().trim_matches('/').split('/').collect();
    let (agent, target) = match segments[..] {
        ["agents", agent, "mcp"] => (agent, Target::Mcp(None)),
        ["agents", agent, "tools", tool, "mcp"] => (agent, Target::Mcp(Some(tool.to_owned()))),
        ["agents", agent, "jobs"] => (agent, Target::Jobs(None)),
        ["agents", agent, "jobs", id] => (agent, Target::Jobs(Some(id.to_owned()))),
        ["healthz"] => return monitor::http::health(),
        ["readyz"] => return monitor::http::readiness(&fleet),
        ["metrics"] => {
            if bearer_token(&request)
                .and_then(|it| fleet.tokens().check(METRICS_OWNER, it))
                .is_none()
            {
                return monitor::http::unauthorized();
            }
            front::mark_authenticated(&request);
            return Box::pin(monitor::http::metrics(&fleet)).await;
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
        bearer_token(&request).and_then(|token| fleet.authenticate(agent, token))
    else {
        return unauthorized();
    };
    front::mark_authenticated(&request);
    let only = match target {
        Target::Mcp(only) => only,
        Target::Jobs(id) => return Box::pin(jobs::serve(request, fleet.jobs(), &agent, id)).await,
    };
    fleet.supervisor().note_http_client(&agent.plan()).await;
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
