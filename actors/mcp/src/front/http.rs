//! MCP on Streamable HTTP.
//!
//! An old client is given a session id, but nothing is stored under it and any id is accepted, so
//! a restart loses nothing. The id only tells whose request a `notifications/cancelled` means.

use std::rc::Rc;

use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::{ALLOW, HeaderMap, HeaderName, HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::mcp::McpError;
use uuid::Uuid;

use super::dispatch::{Reply, Request};
use super::in_flight::InFlight;
use super::listen::names_loopback;
use super::notifications;
use super::response::{self, Body, refusal};
use crate::generation::{self, Generation, NEW_VERSION};
use crate::jsonrpc::{self, Call, Id, Message};
use crate::{Server, headers};

const HEADER_MISMATCH: i64 = -32020;

/// A session on one path. Callers authorize by path, so knowing a session's id is not enough to
/// cancel its requests.
type Session = (String, HeaderValue);

thread_local! {
    static IN_FLIGHT: Rc<InFlight<Session>> = InFlight::new();
}

/// Answers one request that the caller has routed and authorized. Dropping the future or the
/// response cancels it, as [`listen`](super::listen()) does when the connection closes.
pub async fn serve_http(
    request: hyper::Request<Incoming>,
    server: Rc<dyn Server>,
) -> Response<Body> {
    let (head, body) = request.into_parts();
    if !head.headers.get_all(ORIGIN).iter().all(names_loopback) {
        return refusal(StatusCode::FORBIDDEN, "web pages of other hosts may not call this server");
    }
    match head.method {
        Method::POST => post(&head, body, &*server).await,
        Method::GET => response::events(notifications::unsolicited(&*server)),
        Method::DELETE => response::empty(StatusCode::OK),
        _ => {
            let mut response = refusal(StatusCode::METHOD_NOT_ALLOWED, "send MCP requests by POST");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, POST, DELETE"));
            response
        }
    }
}

async fn post(head: &Parts, body: Incoming, server: &dyn Server) -> Response<Body> {
    let too_large = || refusal(StatusCode::PAYLOAD_TOO_LARGE, &jsonrpc::too_large("the request"));
    if body.size_hint().lower() > MAX_MESSAGE as u64 {
        return too_large();
    }
    let body = match Limited::new(body, MAX_MESSAGE).collect().await {
        Ok(body) => body.to_bytes(),
        Err(error) if error.is::<LengthLimitError>() => return too_large(),
        Err(error) => return refusal(StatusCode::BAD_REQUEST, &error.to_string()),
    };
    let session = head.headers.get(headers::SESSION).map(|id| (head.uri.path().into(), id.clone()));
    match Message::parse(&body) {
        Ok(Message::Request(id, call)) => answer(&head.headers, session, id, call, server).await,
        Ok(Message::Notification(call)) => {
            if let Some(session) = session {
                IN_FLIGHT.with(|in_flight| in_flight.notice(session, &call));
            }
            response::empty(StatusCode::ACCEPTED)
        }
        Ok(Message::Response(..)) => response::empty(StatusCode::ACCEPTED),
        Err(error) => response::json(StatusCode::BAD_REQUEST, jsonrpc::encode_error(None, &error)),
    }
}

async fn answer(
    headers: &HeaderMap,
    session: Option<Session>,
    id: Id,
    call: Call,
    server: &dyn Server,
) -> Response<Body> {
    let refuse = |status, error| response::json(status, jsonrpc::encode_error(Some(&id), &error));
    let request = match Request::read(&id, &call).and_then(|request| checked(request, headers)) {
        Ok(request) => request,
        Err(error) => return refuse(StatusCode::BAD_REQUEST, error),
    };
    // To an old client, 404 means that its session is lost.
    let unknown_method = match request.generation {
        Generation::Old => StatusCode::OK,
        Generation::New => StatusCode::NOT_FOUND,
    };
    let line = match (request.dispatch(server), session) {
        (Err(error), _) => return refuse(unknown_method, error),
        (Ok(Reply::Subscription(lines)), _) => return response::events(lines),
        (Ok(Reply::One(line)), None) => Some(line.await),
        (Ok(Reply::One(line)), Some(session)) => {
            IN_FLIGHT.with(|in_flight| in_flight.run(session, id, line)).await
        }
    };
    // A cancelled request gets no answer, and only a stream can end without one.
    let Some(line) = line else { return response::events(stream::empty().boxed_local()) };
    let mut response = response::json(StatusCode::OK, line);
    if call.method == "initialize" {
        let session = headers::encode(&Uuid::new_v4().to_string());
        response.headers_mut().insert(headers::SESSION, session);
    }
    response
}

/// Refuses a request whose headers say something else than its body does.
fn checked<'a>(request: Request<'a>, headers: &HeaderMap) -> Result<Request<'a>, McpError> {
    let expect = |name: HeaderName, value: &str| {
        if headers.get_all(&name).iter().map(headers::decode).eq([Some(value.into())]) {
            return Ok(());
        }
        Err(McpError::new(HEADER_MISMATCH, format!("header `{name}` must match the body")))
    };
    match request.generation {
        _ if request.method == "initialize" => {}
        Generation::Old => {
            if let Some(version) = headers.get(headers::VERSION)
                && Generation::of(&String::from_utf8_lossy(version.as_bytes()))? == Generation::New
            {
                return Err(generation::not_introduced());
            }
        }
        Generation::New => {
            expect(headers::VERSION, NEW_VERSION)?;
            expect(headers::METHOD, request.method)?;
            if let Some(name) = headers::name(request.method, &request.params) {
                expect(headers::NAME, &name)?;
            }
        }
    }
    Ok(request)
}
