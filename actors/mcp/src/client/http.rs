//! MCP on a program's Streamable HTTP endpoint.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::net::SocketAddr;
use std::rc::Rc;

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
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::inbox::{Inbox, Origin};
use super::pool::{Connection, Pool};
use super::transport::{Failure, LAST_WORDS, Terms};
use crate::generation::Generation;
use crate::jsonrpc::{self, Id, Message};
use crate::mirror::Mirror;
use crate::raw::Object;
use crate::{Caller, headers, sse};

const ACCEPTED: HeaderValue = HeaderValue::from_static("application/json, text/event-stream");
/// How many cancels and replies are posted at once.
const ERRANDS_AT_ONCE: usize = 16;
/// A reply is only this long if the program chose such an id.
const MAX_ERRAND: usize = 4096;

pub(super) struct Http {
    pool: Pool,
    path: String,
    last_id: Cell<u64>,
    mirror: RefCell<Mirror>,
    /// Messages that nobody waits for: cancels, and replies to the program's requests.
    errands: mpsc::Sender<(Terms, Bytes)>,
    inbox: Inbox,
    closed: CancellationToken,
}

impl Http {
    pub(super) fn start(
        address: SocketAddr,
        path: &str,
        inbox: Inbox,
        closed: CancellationToken,
    ) -> Rc<Self> {
        let (errands, mut queue) = mpsc::channel(MAX_CHANNELS);
        let this = Rc::new(Self {
            pool: Pool::new(address),
            path: path.into(),
            last_id: Cell::new(0),
            mirror: RefCell::default(),
            errands,
            inbox,
            closed,
        });
        let http = this.clone();
        spawn_local(async move {
            let queue = stream::poll_fn(|cx| queue.poll_recv(cx));
            let post = async |(terms, line)| http.notify(&terms, line).await;
            let posting = queue.for_each_concurrent(ERRANDS_AT_ONCE, post);
            http.closed.run_until_cancelled(posting).await;
        });
        this
    }

    pub(super) async fn request(
        self: &Rc<Self>,
        terms: &Terms,
        method: &str,
        params: &Object<'_>,
        caller: Option<&Caller>,
    ) -> Result<Bytes, Failure> {
        self.last_id.update(|id| id + 1);
        let id = Id::from(self.last_id.get());
        let line = jsonrpc::encode_request(&id, method, params);
        let mut request = self.build(Method::POST, terms, line)?;
        let new = terms.generation == Generation::New;
        if new {
            self.mirror.borrow().add_headers(method, params, request.headers_mut());
        }

        // A new server takes the closing of the connection as the cancel.
        let mut cancel = CancelOnDrop { http: self, terms, id: (!new).then_some(&id) };
        let answer = self.until_closed(async {
            let (response, connection) = self.send(request).await?;
            if method == "initialize"
                && let Some(session) = response.headers().get(headers::SESSION)
            {
                terms.session_id.get_or_init(|| session.clone());
            }
            self.read_answer(terms, &id, caller, response, connection).await
        });
        let answer = answer.await;
        if !matches!(answer, Err(Failure::Lost(_))) {
            cancel.id = None;
        }
        if method == "tools/list" {
            answer.iter().for_each(|page| self.mirror.borrow_mut().learn(page));
        }
        answer
    }

    /// Posts a message that has no answer. If that fails, so will the next request, and say why.
    pub(super) async fn notify(&self, terms: &Terms, line: Bytes) {
        let posted = self.until_closed(async {
            let (response, connection) = self.send(self.build(Method::POST, terms, line)?).await?;
            self.read_body(response.into_body(), connection).await
        });
        posted.await.ok();
    }

    /// Reads an old server's stream of notifications to its end.
    pub(super) async fn listen(self: &Rc<Self>, terms: &Terms) -> Result<(), Failure> {
        self.until_closed(async {
            let request = self.build(Method::GET, terms, Bytes::new())?;
            let (response, _connection) = self.send(request).await?;
            if !is_event_stream(&response) {
                return Err(unexpected(response.status()));
            }
            let mut events = sse::Events::new(response.into_body(), MAX_MESSAGE);
            while let Some(event) = events.next().await.map_err(broken)? {
                self.receive(terms, &event, Origin::Shared);
            }
            Ok(())
        })
        .await
    }

    async fn until_closed<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let closed = async {
            self.closed.cancelled().await;
            tokio::time::sleep(LAST_WORDS).await;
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
        terms: &Terms,
        body: Bytes,
    ) -> Result<Request<Full<Bytes>>, McpError> {
        let mut request = Request::builder()
            .method(method)
            .uri(&self.path)
            .header(HOST, self.pool.address.to_string())
            .header(ACCEPT, ACCEPTED)
            .header(CONTENT_TYPE, headers::JSON);
        if let Some(version) = &terms.version {
            request = request.header(headers::VERSION, headers::encode(version));
        }
        if let Some(session) = terms.session_id.get() {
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
        // The stream of notifications would keep a warm connection from the calls for good.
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
        terms: &Terms,
        id: &Id,
        caller: Option<&Caller>,
        response: Response<Incoming>,
        connection: Connection,
    ) -> Result<Bytes, Failure> {
        let status = response.status();
        if !is_event_stream(&response) {
            return match Message::parse(&self.read_body(response.into_body(), connection).await?) {
                Ok(Message::Response(_, answer)) => Ok(answer?),
                _ => Err(unexpected(status)),
            };
        }
        let mut events = sse::Events::new(response.into_body(), MAX_MESSAGE);
        loop {
            let event = match events.next().await {
                Ok(Some(event)) => event,
                Ok(None) => return Err(broken("the stream ended")),
                Err(sse::Error::TooLarge(_)) => return Err(too_large()),
                Err(error) => return Err(broken(error)),
            };
            if let Some(Message::Response(to, answer)) =
                self.receive(terms, &event, Origin::Request(caller))
                && to.is_none_or(|to| to == *id)
            {
                // The connection is good for another request once the stream has ended.
                let this = self.clone();
                spawn_local(async move {
                    if let Ok(Ok(None)) = timeout(LAST_WORDS, events.next()).await {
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

    /// Deals with an event, unless it is a response.
    fn receive(self: &Rc<Self>, terms: &Terms, event: &Bytes, origin: Origin) -> Option<Message> {
        match Message::parse(event).ok()? {
            Message::Notification(call) => self.inbox.notification(&call, origin),
            Message::Request(id, call) => {
                let mut line = self.inbox.request(id, &call, origin);
                if let Some(line) = (&mut line).now_or_never() {
                    self.post_later(terms, line);
                } else {
                    let (this, terms) = (self.clone(), terms.clone());
                    spawn_local(async move { this.notify(&terms, line.await).await });
                }
            }
            response => return Some(response),
        }
        None
    }

    fn post_later(&self, terms: &Terms, line: Bytes) {
        if line.len() <= MAX_ERRAND {
            self.errands.try_send((terms.clone(), line)).ok();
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

struct CancelOnDrop<'a> {
    http: &'a Http,
    terms: &'a Terms,
    id: Option<&'a Id>,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.http.post_later(self.terms, jsonrpc::encode_cancellation(id));
        }
    }
}
