//! MCP on Streamable HTTP.

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{ALLOW, HeaderMap, HeaderName, HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::mcp::McpError;
use tokio::time::timeout;

use super::dispatch::{Peer, Reply, Request};
use super::in_flight::InFlight;
use super::listen::names_loopback;
use super::notifications;
use super::param_headers::ParamHeaderCheck;
use super::reply::{AwaitingInput, Line};
use super::response::{self, Body, refusal};
use super::sessions::{self, Sessions};
use crate::generation::{self, Generation, NEW_VERSION};
use crate::jsonrpc::{self, Call, Id, Message};
use crate::{CallOptions, Quota, Server, headers, notice};

const HEADER_MISMATCH: i64 = -32020;
/// How long a client may pause in the middle of a body. The body's room stays reserved meanwhile.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// What is reserved at first for a body of unknown length.
const FIRST_GUESS: usize = 64 << 10;

/// Serves MCP on one HTTP listener, and holds what lasts from one request to the next.
#[derive(Default)]
pub struct HttpFront {
    sessions: Sessions,
    in_flight: Rc<InFlight<u64>>,
    awaiting: AwaitingInput,
    param_headers: ParamHeaderCheck,
}

impl HttpFront {
    /// Answers one request that the caller has routed and authorized. Dropping the future or the
    /// response cancels it, as [`listen`](super::listen()) does when the connection closes.
    pub async fn serve(
        &self,
        request: hyper::Request<Incoming>,
        server: &dyn Server,
    ) -> Response<Body> {
        let (head, body) = request.into_parts();
        if !head.headers.get_all(ORIGIN).iter().all(names_loopback) {
            return refusal(
                StatusCode::FORBIDDEN,
                "web pages of other hosts may not call this server",
            );
        }
        if self.sessions.was_closed(&head) {
            return refusal(StatusCode::NOT_FOUND, "this session was ended; initialize another");
        }
        let client = self.sessions.client(&head);
        match head.method {
            Method::POST => self.post(&head, client, body, server).await,
            Method::GET => {
                let session = self.sessions.find_or_open(client);
                response::events(notifications::unsolicited(server, session))
            }
            Method::DELETE => {
                self.sessions.close(client);
                response::empty(StatusCode::OK)
            }
            _ => {
                let mut response =
                    refusal(StatusCode::METHOD_NOT_ALLOWED, "send MCP requests by POST");
                response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, POST, DELETE"));
                response
            }
        }
    }

    async fn post(
        &self,
        head: &Parts,
        client: u64,
        body: Incoming,
        server: &dyn Server,
    ) -> Response<Body> {
        let message = match read_body(body, &server.quota()).await {
            Ok(body) => Message::parse(&body),
            Err((status, why)) => return refusal(status, &why),
        };
        match message {
            Ok(Message::Request(id, call)) => {
                return self.answer(head, client, id, call, server).await;
            }
            Ok(Message::Notification(call)) if call.method == notice::ROOTS_CHANGED => {
                self.sessions.find_or_open(client).note_roots_changed();
            }
            Ok(Message::Notification(call)) => self.in_flight.notice(client, &call),
            Ok(Message::Response(id, answer)) => self.awaiting.respond(id, answer),
            Err(error) => {
                return response::json(
                    StatusCode::BAD_REQUEST,
                    jsonrpc::encode_error(None, &error),
                );
            }
        }
        response::empty(StatusCode::ACCEPTED)
    }

    async fn answer(
        &self,
        head: &Parts,
        client: u64,
        id: Id,
        call: Call,
        server: &dyn Server,
    ) -> Response<Body> {
        // An error may quote the request, so it is charged to the requests' share until it is read.
        let refuse = |status, error| {
            let line = jsonrpc::encode_error(Some(&id), &error);
            response::json(status, server.quota().requests.count(line))
        };
        let request = Request::read(&id, &call).map_err(|error| or_mismatch(error, &head.headers));
        let request = match request.and_then(|it| checked(it, &head.headers)) {
            Ok(request) => request,
            Err(error) => return refuse(StatusCode::BAD_REQUEST, error),
        };
        let is_new = request.generation == Generation::New;
        if is_new
            && request.method == "tools/call"
            && let Some(header) = self.param_headers.mismatch(head, &request.params, server).await
        {
            return refuse(StatusCode::BAD_REQUEST, mismatch(header));
        }

        let session_id = head.headers.get(headers::SESSION);
        let capabilities = session_id.map(sessions::capabilities).unwrap_or_default();
        let options = CallOptions { client, capabilities, ..CallOptions::default() };
        let peer = Peer {
            options: self.sessions.find(client).map_or(options, |session| session.options(options)),
            session: &|| self.sessions.find_or_open(client),
            input_closed: None,
            awaiting: &self.awaiting,
        };
        let new_session = request.capabilities().map(sessions::new_id);
        let mut lines = match request.dispatch(server, &peer) {
            Ok(Reply::Subscription(lines)) => return response::events(lines),
            Ok(Reply::Dialogue(lines)) => lines,
            Ok(Reply::One(line)) => stream::once(line).map(Line::Answer).boxed_local(),
            // To an old client, 404 means that its session is lost.
            Err(error) if is_new => return refuse(StatusCode::NOT_FOUND, error),
            Err(error) => return refuse(StatusCode::OK, error),
        };
        drop(call.params);
        // Only a request in a session can be cancelled by id, since clients may use the same ids.
        if session_id.is_some() {
            lines = lines.take_until(self.in_flight.run(client, id, pending::<()>())).boxed_local();
        }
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
            self.param_headers.learn(head, &line);
        }
        let mut response = response::json(StatusCode::OK, line);
        response.headers_mut().extend(new_session.map(|id| (headers::SESSION, id)));
        response
    }
}

/// Reads a request's body within the limit of a message, and charges it to `quota`. It reserves
/// room for the whole body first, so that bodies which arrive together cannot each get a part of
/// the room and then wait for the rest.
pub async fn read_body(mut body: Incoming, quota: &Quota) -> Result<Bytes, (StatusCode, String)> {
    let too_large = || (StatusCode::PAYLOAD_TOO_LARGE, jsonrpc::too_large("the request"));
    let mut reserved = body.size_hint().exact().map_or(FIRST_GUESS, |length| length as usize);
    if reserved > MAX_MESSAGE {
        return Err(too_large());
    }
    let mut charge = quota.admit_request(reserved).await;
    let (mut text, mut length) = (Vec::with_capacity(charge.as_ref().map_or(0, |_| reserved)), 0);
    let stalled =
        |_| (StatusCode::REQUEST_TIMEOUT, "the rest of the request did not arrive".into());
    // A refused body is read and dropped, since most clients read no response until they have sent it.
    while let Some(frame) = timeout(BODY_TIMEOUT, body.frame()).await.map_err(stalled)? {
        let frame = frame.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?;
        let piece = frame.into_data().unwrap_or_default();
        length += piece.len();
        if length > MAX_MESSAGE {
            return Err(too_large());
        } else if length > reserved && charge.is_ok() {
            reserved = MAX_MESSAGE;
            charge = quota.admit_request(reserved).await;
        }
        if charge.is_ok() {
            text.extend_from_slice(&piece);
        }
    }
    let charge = charge.map_err(|error| (StatusCode::TOO_MANY_REQUESTS, error.message))?;
    Ok(charge.attach(text.into()))
}

fn mismatch(header: impl std::fmt::Display) -> McpError {
    McpError::new(HEADER_MISMATCH, format!("header `{header}` must match the body"))
}

/// If the header and the body name different versions, reports that instead of an unsupported one.
fn or_mismatch(error: McpError, headers: &HeaderMap) -> McpError {
    let requested = error.data.as_ref().and_then(|data| data["requested"].as_str());
    match (requested, headers.get(headers::VERSION)) {
        (Some(requested), Some(header)) if header != requested => mismatch(headers::VERSION),
        _ => error,
    }
}

/// Refuses a request whose headers differ from its body.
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
                return Err(generation::missing_client_meta());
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
