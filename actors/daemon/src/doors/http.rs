//! The routes on `listen`. Those under `/agents/AGENT` need that agent's bearer token.
//!
//! A connection moves to the thread of the agent that its first request authenticates as, where that agent's
//! MCP requests are answered. Any other request is routed on the main thread.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Request, Response, StatusCode};
use purser_mcp::front::{self, Body, Connection, HttpFront, SendBody};
use tokio::net::TcpListener;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use crate::base::config::AgentName;
use crate::base::threads::Confined;
use crate::doors::gateway::Endpoint;
use crate::doors::{first_request, jobs, monitor};
use crate::fleet::agent::Agent;
use crate::fleet::supervisor::Supervisor;
use crate::fleet::{Fleet, METRICS_OWNER};
use crate::resources::vault::Token;

pub(crate) async fn serve(listener: TcpListener, fleet: Fleet) {
    let router = Rc::new(Router { fleet, fronts: RefCell::default() });
    let handle = Confined::new(router.clone());
    front::accept_with_tokens(listener, async move |connection: Connection| {
        let agent = agent_of(&connection, &router.fleet).await;
        let handle = handle.clone();
        let serve = async move |own: Option<Rc<AgentFront>>| {
            connection.serve(|request| respond(request, own.clone(), handle.clone())).await;
        };
        match agent {
            Some(agent) => router.front(agent).run(async |own| serve(Some(own)).await).await,
            None => serve(None).await,
        }
    })
    .await;
}

/// The agent that the connection's first request authenticates as. A connection without that agent's
/// token stays on the main thread, where the number of such connections is limited.
async fn agent_of(connection: &Connection, fleet: &Fleet) -> Option<Agent> {
    let head = connection.peek(first_request::LENGTH).await.ok()?;
    let (agent, authorization) = first_request::read(&head, fleet)?;
    check_bearer(authorization, &fleet.tokens().of(&agent.name))?;
    connection.mark_authenticated();
    Some(agent)
}

enum Target<'a> {
    /// All the agent's tools, or one.
    Mcp(&'a str, Option<String>),
    /// The agent's jobs, or one.
    Jobs(&'a str, Option<String>),
    Health,
    Readiness,
    Metrics,
}

fn target(request: &Request<Incoming>) -> Option<Target<'_>> {
    let segments: Vec<_> = request.uri().path().trim_matches('/').split('/').collect();
    Some(match segments[..] {
        ["agents", agent, "mcp"] => Target::Mcp(agent, None),
        ["agents", agent, "tools", tool, "mcp"] => Target::Mcp(agent, Some(tool.to_owned())),
        ["agents", agent, "jobs"] => Target::Jobs(agent, None),
        ["agents", agent, "jobs", id] => Target::Jobs(agent, Some(id.to_owned())),
        ["healthz"] => Target::Health,
        ["readyz"] => Target::Readiness,
        ["metrics"] => Target::Metrics,
        _ => return None,
    })
}

/// `own` is the front of the connection's agent.
async fn respond(
    request: Request<Incoming>,
    own: Option<Rc<AgentFront>>,
    router: Confined<Router>,
) -> Response<Body> {
    if let Some(own) = own
        && let Some(Target::Mcp(agent, only)) = target(&request)
        && *agent == *own.agent.name
        && let Some(revoked) = authenticate(&request, &own.token)
    {
        return own.serve(request, only, revoked).await;
    }
    Box::pin(router.run(async |router| router.route(request).await)).await.map(Into::into)
}

/// Stays on the main thread.
struct Router {
    fleet: Fleet,
    fronts: RefCell<HashMap<AgentName, (Agent, Confined<AgentFront>)>>,
}

impl Router {
    async fn route(&self, request: Request<Incoming>) -> Response<SendBody> {
        let fleet = &self.fleet;
        let admit = |owner: &str| authenticate(&request, &fleet.tokens().of(owner));
        // An unknown agent gets the same answer as a wrong token, so that names cannot be probed.
        let admit_agent = |name| fleet.agent(name).and_then(|agent| Some((agent, admit(name)?)));
        let response = match target(&request) {
            Some(Target::Mcp(agent, only)) => match admit_agent(agent) {
                Some((agent, revoked)) => {
                    let serve = async |front: Rc<AgentFront>| {
                        front.serve(request, only, revoked).await.map(Body::into_send)
                    };
                    return self.front(agent).run(serve).await;
                }
                None => unauthorized(),
            },
            Some(Target::Jobs(agent, id)) => match admit_agent(agent) {
                Some((agent, _)) => jobs::serve(request, fleet.jobs(), &agent, id).await,
                None => unauthorized(),
            },
            Some(Target::Health) => monitor::http::health(fleet).await,
            Some(Target::Readiness) => monitor::http::readiness(fleet),
            Some(Target::Metrics) => match admit(METRICS_OWNER) {
                Some(_) => monitor::http::metrics(fleet).await,
                None => monitor::http::unauthorized(),
            },
            None => front::refusal(
                StatusCode::NOT_FOUND,
                "the endpoint is /agents/AGENT/mcp; `purser url AGENT` prints it",
            ),
        };
        response.map(Body::into_send)
    }

    fn front(&self, agent: Agent) -> Confined<AgentFront> {
        let mut fronts = self.fronts.borrow_mut();
        if let Some((_, front)) = fronts.get(&agent.name).filter(|(known, _)| *known == agent) {
            return front.clone();
        }
        fronts.retain(|name, (known, _)| self.fleet.agent(name).as_ref() == Some(known));
        let (token, supervisor) =
            (self.fleet.tokens().of(&agent.name), self.fleet.supervisor().clone());
        let own = Arc::new(agent.clone());
        let front = agent.thread.confine(|| AgentFront {
            agent: own,
            token,
            supervisor,
            has_told_supervisor: OnceCell::new(),
            mcp: HttpFront::default(),
        });
        fronts.insert(agent.name.clone(), (agent, front.clone()));
        front
    }
}

/// One agent's MCP endpoints and their sessions, on that agent's thread.
struct AgentFront {
    agent: Arc<Agent>,
    token: Token,
    supervisor: Supervisor,
    has_told_supervisor: OnceCell<()>,
    mcp: HttpFront,
}

impl AgentFront {
    async fn serve(
        &self,
        request: Request<Incoming>,
        only: Option<String>,
        revoked: CancellationToken,
    ) -> Response<Body> {
        let Self { agent, supervisor, .. } = self;
        if agent.plan().project_tools().next().is_some() {
            let tell = || supervisor.note_http_client(agent.name.clone(), &agent.toolbox);
            Box::pin(self.has_told_supervisor.get_or_init(tell)).await;
        }
        let endpoint = Endpoint::outside(agent.clone(), only);
        let served = self.mcp.serve(request, &endpoint);
        let response = revoked.run_until_cancelled(served).await.unwrap_or_else(unauthorized);
        response.map(|body| body.until(revoked.cancelled_owned()))
    }
}

fn unauthorized() -> Response<Body> {
    let advice =
        "send this agent's token as `Authorization: Bearer TOKEN`; `purser url AGENT` prints it";
    let mut refusal = front::refusal(StatusCode::UNAUTHORIZED, advice);
    refusal.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    refusal
}

/// If the request shows `token`, returns a signal that fires when that stops being valid.
fn authenticate(request: &Request<Incoming>, token: &Token) -> Option<CancellationToken> {
    let revoked = check_bearer(request.headers().get(AUTHORIZATION)?.as_bytes(), token)?;
    front::mark_authenticated(request);
    Some(revoked)
}

fn check_bearer(authorization: &[u8], token: &Token) -> Option<CancellationToken> {
    let (scheme, shown) = str::from_utf8(authorization).ok()?.split_once(' ')?;
    token.check(shown.trim()).filter(|_| scheme.eq_ignore_ascii_case("bearer"))
}
