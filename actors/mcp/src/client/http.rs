//! MCP on a program's Streamable HTTP endpoint.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use purser_wire::payload::mcp::McpError;
use purser_wire::{MAX_CHANNELS, MAX_MESSAGE};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::inbox::{Inbox, Origin};
use super::pool::{Connection, Pool};
use super::transport::{CLOSE_GRACE, Failure, Protocol};
use crate::generation::Generation;
use crate::jsonrpc::{self, Id, Message};
use crate::param_headers::ParamHeaders;
use crate::raw::Object;
use crate::{Caller, headers, sse};

const ACCEPTED: HeaderValue = HeaderValue::from_static("application/json, text/event-stream");
/// How many cancels and replies are posted at once.
const BACKGROUND_POSTS: usize = 16;
/// A longer cancel or reply is dropped. Only a program that chooses a very long id causes that.
const MAX_BACKGROUND_POST: usize = 4096;
/// The pause before a broken stream is resumed, unless the server names another.
const RESUME_PAUSE: Duration = Duration::from_secs(1);
/// The shortest pause before a stream is resumed, whatever the server asks for.
const MIN_RESUME_PAUSE: Duration = Duration::from_millis(100);
/// How many attempts to resume may fail in a row. The pause doubles after each.
const RESUME_ATTEMPTS: u32 = 4;

pub(super) struct Http {
    pool: Pool,
    path: String,
    last_id: Cell<u64>,
    param_headers: RefCell<ParamHeaders>,
    /// Messages that nobody waits for: cancels, and replies to the program's requests.
    background: mpsc::Sender<(Protocol, Bytes)>,
    pub(super) inbox: Inbox,
    closed: CancellationToken,
}

impl Http {
    pub(super) fn start(
        address: SocketAddr,
        path: &str,
        inbox: Inbox,
        closed: CancellationToken,
    ) -> Rc<Self> {
        let (background, mut queue) = mpsc::channel(MAX_CHANNELS);
        let this = Rc::new(Self {
            pool: Pool::new(address),
            path: path.into(),
            last_id: Cell::new(0),
            param_headers: RefCell::default(),
            background,
            inbox,
            closed,
        });
        let http = this.clone();
        spawn_local(async move {
            let queue = stream::poll_fn(|cx| queue.poll_recv(cx));
            let post = async |(protocol, line)| http.notify(&protocol, line).await;
            let posting = queue.for_each_concurrent(BACKGROUND_POSTS, post);
            http.closed.run_until_cancelled(posting).await;
        });
        this
    }

    pub(super) async fn request(
        self: &Rc<Self>,
        protocol: &Protocol,
        method: &str,
        params: &Object<'_>,
        caller: Option<&Caller>,
    ) -> Result<Bytes, Failure> {
        let id = self.next_id();
        let line = jsonrpc::encode_request(&id, method, params);
        let mut request = self.build(Method::POST, protocol, line)?;
        let new = protocol.generation == Generation::New;
        if new {
            self.param_headers.borrow().add_headers(method, params, request.headers_mut());
        }

        // A new server takes the closing of the connection as the cancel.
        let mut cancel = scopeguard::guard((!new).then_some(&id), |id| {
            id.inspect(|id| self.post_later(protocol, jsonrpc::encode_cancellation(id)));
        });
        let answer = self.until_closed(async {
            let (response, connection) = self.send(request).await?;
            if method == "initialize"
                && let Some(session) = response.headers().get(headers::SESSION)
            {
                protocol.session_id.get_or_init(|| session.clone());
            }
            let is_rejected = response.status() == StatusCode::BAD_REQUEST;
            let answer = self.read_answer(protocol, &id, caller, response, connection).await;
            if is_rejected && answer.is_err() && Box::pin(self.has_lost_session(protocol)).await {
                return Err(Failure::Expired);
            }
            answer
        });
        let answer = answer.await;
        if !matches!(answer, Err(Failure::Lost(_))) {
            *cancel = None;
        }
        if method == "tools/list" {
            answer.iter().for_each(|page| self.param_headers.borrow_mut().learn(page));
        }
        answer
    }

    fn next_id(&self) -> Id {
        self.last_id.update(|id| id + 1);
        self.last_id.get().into()
    }

    /// Many servers answer 400, and not 404, for a session that they do not know. A ping distinguishes
    /// that from an error in one request, after which the session and its state must be kept.
    async fn has_lost_session(&self, protocol: &Protocol) -> bool {
        let ping = async {
            let line = jsonrpc::encode_request(&self.next_id(), "ping", &Object::default());
            let (response, _connection) =
                self.send(self.build(Method::POST, protocol, line)?).await?;
            Ok(response.status())
        };
        protocol.session_id.get().is_some()
            && matches!(ping.await, Ok(StatusCode::BAD_REQUEST) | Err(Failure::Expired))
    }

    /// Posts a message that has no answer. If that fails, the next request fails too and reports why.
    pub(super) async fn notify(&self, protocol: &Protocol, line: Bytes) {
        let posted = self.until_closed(async {
            let (response, connection) =
                self.send(self.build(Method::POST, protocol, line)?).await?;
            self.read_body(response.into_body(), connection).await
        });
        posted.await.ok();
    }

    /// Reads an old server's stream of notifications, for as long as it can be resumed.
    pub(super) async fn listen(self: &Rc<Self>, protocol: &Protocol) -> Result<(), Failure> {
        self.until_closed(async {
            let request = self.build(Method::GET, protocol, Bytes::new())?;
            let (response, mut _connection) = self.send(request).await?;
            if !is_event_stream(&response) {
                return Err(unexpected(response.status()));
            }
            let mut events = sse::Events::new(response.into_body(), MAX_MESSAGE);
            loop {
                match events.next_message().await {
                    Ok(Some(event)) => drop(self.receive(protocol, &event, Origin::Shared)),
                    Err(error @ sse::Error::TooLarge(_)) => return Err(broken(error)),
                    _ => (events, _connection) = self.resume(protocol, events.position()).await?,
                }
            }
        })
        .await
    }

    /// Asks for the rest of a stream. It fails only with [`Failure::Lost`], because the stream's
    /// request may have run and must not be sent again.
    async fn resume(
        &self,
        protocol: &Protocol,
        position: &sse::Position,
    ) -> Result<(sse::Events, Connection), Failure> {
        let pause = position.retry.unwrap_or(RESUME_PAUSE).max(MIN_RESUME_PAUSE);
        let id = HeaderValue::from_bytes(&position.id).ok().filter(|id| !id.is_empty());
        for attempt in 0..RESUME_ATTEMPTS {
            sleep(pause.saturating_mul(1 << attempt)).await;
            let mut request = self.build(Method::GET, protocol, Bytes::new())?;
            request.headers_mut().extend(id.clone().map(|id| (headers::LAST_EVENT, id)));
            match self.send(request).await {
                Ok((response, connection)) if is_event_stream(&response) => {
                    let events = sse::Events::new(response.into_body(), MAX_MESSAGE);
                    return Ok((events.after(position.clone()), connection));
                }
                Ok((response, _)) if response.status().is_server_error() => {}
                Ok(_) | Err(Failure::Expired) => break,
                Err(_) => {}
            }
        }
        Err(broken("the stream ended, and could not be resumed"))
    }

    async fn until_closed<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let closed = async {
            self.closed.cancelled().await;
            sleep(CLOSE_GRACE).await;
        };
        tokio::select! {
            biased;
            result = work => result,
            () = closed => Err(Failure::ended()),
        }
    }

    fn build(
        &self,
        method: Method,
        protocol: &Protocol,
        body: Bytes,
    ) -> Result<Request<Full<Bytes>>, McpError> {
        let mut request = Request::builder()
            .method(method)
            .uri(&self.path)
            .header(HOST, self.pool.address.to_string())
            .header(ACCEPT, ACCEPTED)
            .header(CONTENT_TYPE, headers::JSON);
        if let Some(version) = &protocol.version {
            request = request.header(headers::VERSION, headers::encode(version));
        }
        if let Some(session) = protocol.session_id.get() {
            request = request.header(headers::SESSION, session);
        }
        let request = request.body(Full::new(body));
        request.map_err(|error| McpError::internal(format!("bad path {:?}: {error}", self.path)))
    }

    async fn send(
        &self,
        mut request: Request<Full<Bytes>>,
    ) -> Result<(Response<Incoming>, Connection), Failure> {
        let in_session = request.headers().contains_key(headers::SESSION);
        // The stream of notifications never ends, so it must not take a pooled connection.
        let reuse = request.method() != Method::GET;
        let unreachable = |error: &dyn Display| {
            Failure::Undelivered(format!(
                "cannot reach the program at {}: {error}",
                self.pool.address
            ))
        };
        loop {
            let taken = self.closed.run_until_cancelled(self.pool.take(reuse)).await;
            let (mut connection, reused) =
                taken.ok_or_else(Failure::undelivered)?.map_err(|error| unreachable(&error))?;
            match connection.try_send_request(request).await {
                Ok(response) if in_session && response.status() == StatusCode::NOT_FOUND => {
                    self.read_body(response.into_body(), connection).await.ok();
                    return Err(Failure::Expired);
                }
                Ok(response) => return Ok((response, connection)),
                Err(mut error) => match error.take_message() {
                    Some(unsent) if reused => request = unsent,
                    Some(_) => return Err(unreachable(error.error())),
                    None => return Err(broken(error.into_error())),
                },
            }
        }
    }

    async fn read_answer(
        self: &Rc<Self>,
        protocol: &Protocol,
        id: &Id,
        caller: Option<&Caller>,
        response: Response<Incoming>,
        mut connection: Connection,
    ) -> Result<Bytes, Failure> {
        let status = response.status();
        if !is_event_stream(&response) {
            return match Message::from_server(
                &self.read_body(response.into_body(), connection).await?,
            ) {
                Ok(Message::Response(_, answer)) => Ok(answer?),
                _ => Err(unexpected(status)),
            };
        }
        let mut events = sse::Events::new(response.into_body(), MAX_MESSAGE);
        loop {
            let event = match events.next_message().await {
                Ok(Some(event)) => event,
                Err(sse::Error::TooLarge(_)) => return Err(too_large()),
                _ if protocol.generation == Generation::Old && !events.position().id.is_empty() => {
                    (events, connection) =
                        Box::pin(self.resume(protocol, events.position())).await?;
                    continue;
                }
                Ok(None) => return Err(broken("the stream ended")),
                Err(error) => return Err(broken(error)),
            };
            if let Some(Message::Response(to, answer)) =
                self.receive(protocol, &event, Origin::Request(caller))
                && to.is_none_or(|to| to == *id)
            {
                // The connection can be reused once the stream has ended.
                let this = self.clone();
                spawn_local(async move {
                    if let Ok(Ok(None)) = timeout(CLOSE_GRACE, events.next()).await {
                        this.pool.put(connection);
                    }
                });
                return Ok(answer?);
            }
        }
    }

    async fn read_body(&self, body: Incoming, connection: Connection) -> Result<Bytes, Failure> {
        if body.size_hint().lower() > MAX_MESSAGE as u64 {
            return Err(too_large());
        }
        let body = Limited::new(body, MAX_MESSAGE).collect().await;
        let body =
            body.map_err(|e| if e.is::<LengthLimitError>() { too_large() } else { broken(e) })?;
        self.pool.put(connection);
        Ok(body.to_bytes())
    }

    /// Handles the event if it is a notification or a request. If it is a response, returns it.
    fn receive(
        self: &Rc<Self>,
        protocol: &Protocol,
        event: &Bytes,
        origin: Origin,
    ) -> Option<Message> {
        match Message::from_server(event).ok()? {
            Message::Notification(call) => self.inbox.notification(&call, origin),
            Message::Request(id, call) => {
                let mut line = self.inbox.request(id, &call, origin);
                if let Some(line) = (&mut line).now_or_never() {
                    self.post_later(protocol, line);
                } else {
                    let (this, protocol) = (self.clone(), protocol.clone());
                    spawn_local(async move { this.notify(&protocol, line.await).await });
                }
            }
            response => return Some(response),
        }
        None
    }

    fn post_later(&self, protocol: &Protocol, line: Bytes) {
        if line.len() <= MAX_BACKGROUND_POST {
            self.background.try_send((protocol.clone(), line)).ok();
        }
    }
}

fn is_event_stream(response: &Response<Incoming>) -> bool {
    let kind = response.headers().get(CONTENT_TYPE);
    response.status().is_success()
        && kind.is_some_and(|kind| kind.as_bytes().starts_with(headers::EVENT_STREAM.as_bytes()))
}

fn broken(error: impl Display) -> Failure {
    Failure::Lost(format!("the connection to the program broke before it answered: {error}"))
}

fn too_large() -> Failure {
    McpError::internal(jsonrpc::too_large("the program's answer")).into()
}

fn unexpected(status: StatusCode) -> Failure {
    let why = format!("the program sent HTTP {status} and no MCP answer; check its port and path");
    McpError::internal(why).into()
}
