//! MCP on Streamable HTTP.

use std::future::pending;
use std::rc::Rc;

use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::{ALLOW, HeaderMap, HeaderName, HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::mcp::McpError;

use super::dispatch::{Peer, Reply, Request};
use super::in_flight::InFlight;
use super::listen::names_loopback;
use super::response::{self, Body, refusal};
use super::turns::{self, Line};
use super::{marks, notifications, sessions};
use crate::generation::{self, Generation, NEW_VERSION};
use crate::jsonrpc::{self, Call, Id, Message};
use crate::{Server, headers};

const HEADER_MISMATCH: i64 = -32020;

thread_local! {
    static IN_FLIGHT: Rc<InFlight<u64>> = InFlight::new();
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
    if sessions::was_closed(&head) {
        return refusal(StatusCode::NOT_FOUND, "this session was ended; initialize another");
    }
    match head.method {
        Method::POST => post(&head, body, &*server).await,
        Method::GET => {
            let session = sessions::open(sessions::client(&head));
            response::events(notifications::unsolicited(&*server, session))
        }
        Method::DELETE => {
            sessions::close(&head);
            response::empty(StatusCode::OK)
        }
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
    match Message::parse(&body) {
        Ok(Message::Request(id, call)) => answer(head, id, call, server).await,
        Ok(Message::Notification(call)) => {
            IN_FLIGHT.with(|in_flight| in_flight.notice(sessions::client(head), &call));
            response::empty(StatusCode::ACCEPTED)
        }
        Ok(Message::Response(id, answer)) => {
            turns::respond(id, answer);
            response::empty(StatusCode::ACCEPTED)
        }
        Err(error) => response::json(StatusCode::BAD_REQUEST, jsonrpc::encode_error(None, &error)),
    }
}

async fn answer(head: &Parts, id: Id, call: Call, server: &dyn Server) -> Response<Body> {
    let refuse = |status, error| response::json(status, jsonrpc::encode_error(Some(&id), &error));
    let request = Request::read(&id, &call).map_err(|error| or_mismatch(error, &head.headers));
    let request = match request.and_then(|it| checked(it, &head.headers)) {
        Ok(request) => request,
        Err(error) => return refuse(StatusCode::BAD_REQUEST, error),
    };
    let is_new = request.generation == Generation::New;
    if is_new
        && request.method == "tools/call"
        && let Some(header) = marks::mismatch(head, &request.params, server).await
    {
        return refuse(StatusCode::BAD_REQUEST, mismatch(header));
    }

    let (client, session_id) = (sessions::client(head), head.headers.get(headers::SESSION));
    let peer = Peer {
        client,
        abilities: session_id.map(sessions::abilities).unwrap_or_default(),
        level: sessions::find(client).and_then(|session| session.level.get()),
        session: &|| sessions::open(client),
        hung_up: None,
    };
    let new_session = request.abilities().map(sessions::new_id);
    let reply = match request.dispatch(server, &peer) {
        Ok(reply) => reply,
        // To an old client, 404 means that its session is lost.
        Err(error) if is_new => return refuse(StatusCode::NOT_FOUND, error),
        Err(error) => return refuse(StatusCode::OK, error),
    };
    let lines = match reply {
        Reply::Subscription(lines) => return response::events(lines),
        Reply::Dialogue(lines) => lines,
        Reply::One(line) => stream::once(line).map(Line::Answer).boxed_local(),
    };
    // Without a session, an id does not tell whose request a cancel means.
    let mut lines = match session_id {
        Some(_) => {
            let cancelled = IN_FLIGHT.with(|in_flight| in_flight.run(client, id, pending::<()>()));
            lines.take_until(cancelled).boxed_local()
        }
        None => lines,
    };
    let line = match lines.next().await {
        Some(Line::Answer(line)) => line,
        Some(Line::Refusal(line)) => return response::json(StatusCode::BAD_REQUEST, line),
        // A cancelled request gets no answer, and only a stream can end without one.
        None => return response::events(stream::empty().boxed_local()),
        first => {
            return response::events(
                stream::iter(first).chain(lines).map(Into::into).boxed_local(),
            );
        }
    };
    if is_new && call.method == "tools/list" {
        marks::learn(head, &line);
    }
    let mut response = response::json(StatusCode::OK, line);
    response.headers_mut().extend(new_session.map(|id| (headers::SESSION, id)));
    response
}

fn mismatch(header: impl std::fmt::Display) -> McpError {
    McpError::new(HEADER_MISMATCH, format!("header `{header}` must match the body"))
}

/// A version that the header contradicts is not the one to complain of.
fn or_mismatch(error: McpError, headers: &HeaderMap) -> McpError {
    let requested = error.data.as_ref().and_then(|data| data["requested"].as_str());
    match (requested, headers.get(headers::VERSION)) {
        (Some(requested), Some(header)) if header != requested => mismatch(headers::VERSION),
        _ => error,
    }
}

/// Refuses a request whose headers say something else than its body does.
fn checked<'a>(request: Request<'a>, headers: &HeaderMap) -> Result<Request<'a>, McpError> {
    let expect = |name: HeaderName, value: &str| {
        if headers.get_all(&name).iter().map(headers::decode).eq([Some(value.into())]) {
            return Ok(());
        }
        Err(mismatch(name))
    };
    match request.generation {
        Generation::Old if request.method == "initialize" => {}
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
