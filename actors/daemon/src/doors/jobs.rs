//! `POST /agents/AGENT/jobs` and `GET /agents/AGENT/jobs/ID`.

use std::fmt::Display;

use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue, LOCATION};
use hyper::{Method, Request, Response, StatusCode};
use purser_mcp::front::{self, Body};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::base::job::{JobRow, Prompt};
use crate::base::store::Once;
use crate::fleet::agent::Agent;
use crate::fleet::jobs::{Jobs, Submission, SubmitError, reply};

const MAX_KEY: usize = 255;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewJob {
    text: String,
    #[serde(default)]
    new: bool,
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    row: JobRow,
    reply: String,
    error: Option<String>,
}

struct Refusal(StatusCode, String);

fn refuse(status: StatusCode, why: impl Display) -> Refusal {
    Refusal(status, why.to_string())
}

/// Answers a request that has shown the agent's token.
pub(super) async fn serve(
    request: Request<Incoming>,
    jobs: &Jobs,
    agent: &Agent,
    id: Option<String>,
) -> Response<Body> {
    let answer = match (request.method(), id) {
        (&Method::POST, None) => submit(request, jobs, agent).await,
        (&Method::GET, Some(id)) => show(jobs, agent, &id).await,
        (_, id) => {
            let allowed = if id.is_some() { "GET" } else { "POST" };
            let error = json!({ "error": format!("this path takes only {allowed}") });
            let mut refusal = respond(StatusCode::METHOD_NOT_ALLOWED, &error);
            refusal.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
            Ok(refusal)
        }
    };
    answer.unwrap_or_else(|Refusal(status, why)| respond(status, &json!({ "error": why })))
}

async fn submit(
    request: Request<Incoming>,
    jobs: &Jobs,
    agent: &Agent,
) -> Result<Response<Body>, Refusal> {
    let (head, body) = request.into_parts();
    let quota = agent.toolbox.get().quota.clone();
    let body =
        front::read_body(body, &quota).await.map_err(|(status, why)| Refusal(status, why))?;
    let NewJob { text, new } = serde_json::from_slice(&body).map_err(|error| {
        refuse(StatusCode::BAD_REQUEST, format_args!(r#"{error}; send {{"text": "the message"}}"#))
    })?;
    let key = head.headers.get("idempotency-key").map(|key| {
        let key = key.to_str().ok().filter(|key| (1..=MAX_KEY).contains(&key.len()));
        let advice = format_args!("give `Idempotency-Key` 1 to {MAX_KEY} ASCII characters");
        key.map(|key| Once::Key(key.to_owned())).ok_or(refuse(StatusCode::BAD_REQUEST, advice))
    });
    let prompt = Prompt { text: text.into(), is_new: new };
    let submission = Submission { prompt, sender: "http".to_owned(), once: key.transpose()? };
    let (id, _) = jobs.submit(&agent.name, submission).await.map_err(|error| {
        let status = match error {
            SubmitError::Outside(_) => StatusCode::BAD_REQUEST,
            SubmitError::Conflict => StatusCode::UNPROCESSABLE_ENTITY,
            SubmitError::Full(_) => StatusCode::TOO_MANY_REQUESTS,
            SubmitError::Closed(_) | SubmitError::Store(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        refuse(status, error)
    })?;
    let mut response = respond(StatusCode::ACCEPTED, &json!({ "id": id }));
    let location = HeaderValue::try_from(format!("/agents/{}/jobs/{id}", agent.name));
    response.headers_mut().extend(location.ok().map(|path| (LOCATION, path)));
    Ok(response)
}

async fn show(jobs: &Jobs, agent: &Agent, id: &str) -> Result<Response<Body>, Refusal> {
    let found = jobs.get(id).await.map_err(|it| refuse(StatusCode::SERVICE_UNAVAILABLE, it))?;
    let (row, transcript) = found
        .filter(|(row, _)| *row.agent == *agent.name)
        .ok_or_else(|| refuse(StatusCode::NOT_FOUND, "this agent has no job with this id"))?;
    let error = transcript.failure.map(|failure| failure.to_string());
    Ok(respond(StatusCode::OK, &Shown { row, reply: reply::text(&transcript.chunks), error }))
}

fn respond(status: StatusCode, body: &impl Serialize) -> Response<Body> {
    let mut response = Response::new(purser_wire::payload::json(body).into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
