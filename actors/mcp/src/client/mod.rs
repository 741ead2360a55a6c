//! The MCP client with which the proxy calls a program, in either generation.

mod callers;
mod handshake;
mod http;
mod inbox;
mod pool;
mod roots;
mod session;
mod stdio;
mod tasks;
mod transport;
mod write_queue;

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use futures_util::stream::LocalBoxStream;
use purser_wire::payload::mcp::Answer;
use purser_wire::tags::Exchange;
use scopeguard::guard;
use tokio::io::AsyncRead;
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use self::callers::CallId;
use self::handshake::Carryover;
use self::http::Http;
use self::inbox::Inbox;
use self::session::Session;
use self::stdio::Stdio;
use self::transport::{Failure, Transport};
use crate::generation::edit_meta;
use crate::raw::Object;
use crate::{Request, Server, jsonrpc, task};

/// One process of a program, as a [`Server`]. The handshake is made at the first exchange.
///
/// An exchange that the program provably never read fails with
/// [`UNDELIVERED`](purser_wire::payload::mcp::McpError::UNDELIVERED), and no other does. Dropping
/// the last clone and the last exchange closes it.
#[derive(Clone)]
pub struct Client(Rc<Inner>);

/// Shared by the exchanges that wait for it, so that cancelling one does not cancel the handshake.
type Handshake = Shared<LocalBoxFuture<'static, Result<Rc<Session>, Failure>>>;

struct Inner {
    transport: Transport,
    inbox: Inbox,
    handshake: RefCell<Option<Handshake>>,
    carryover: Rc<Carryover>,
    closed: CancellationToken,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.closed.cancel();
        self.inbox.roots().refuse("the program is being stopped");
    }
}

impl Client {
    /// Reads the program's standard output from `input` and writes its standard input to `output`.
    /// `print` gets the lines that are not MCP messages.
    pub fn stdio(
        input: impl AsyncRead + Unpin + 'static,
        output: pipe::Sender,
        print: impl Fn(&[u8]) + 'static,
    ) -> Self {
        Self::new(|inbox, closed| {
            Transport::Stdio(Stdio::start(input, output, print, inbox, closed))
        })
    }

    /// Speaks Streamable HTTP. Until the program has accepted one connection, exchanges wait for
    /// it to listen, for as long as their callers do.
    pub fn http(address: SocketAddr, path: &str) -> Self {
        Self::new(|inbox, closed| Transport::Http(Http::start(address, path, inbox, closed)))
    }

    fn new(start: impl FnOnce(Inbox, CancellationToken) -> Transport) -> Self {
        let (inbox, closed) = (Inbox::new(), CancellationToken::new());
        let transport = start(inbox.clone(), closed.clone());
        let (handshake, carryover) = Default::default();
        Self(Rc::new(Inner { transport, inbox, handshake, carryover, closed }))
    }

    /// Makes `uri` the program's only root, whatever its callers' are. Call it before the first
    /// exchange.
    pub fn set_root(&self, uri: &str) {
        self.0.inbox.roots().fix(uri);
    }

    /// Whether the program speaks only the new generation, and ended when it was offered the old.
    /// That is not a crash: start another process, and let its client [inherit](Self::inherit) from this.
    pub fn ended_at_old_handshake(&self) -> bool {
        self.0.carryover.ended_at_old_handshake.get()
    }

    /// Takes over the generation and the subscriptions of an earlier process of the same
    /// program. Call it before the first exchange.
    pub fn inherit(&self, earlier: &Self) {
        self.0.inbox.roots().inherit(earlier.0.inbox.roots());
        let (carryover, earlier) = (&self.0.carryover, &earlier.0.carryover);
        carryover.only_new.set(earlier.only_new.get());
        carryover.subscriptions.replace(earlier.subscriptions.take());
    }

    /// Resolves when no handshake is under way.
    pub async fn handshake_ended(&self) {
        let handshake = self.0.handshake.borrow().clone();
        if let Some(handshake) = handshake {
            handshake.await.ok();
        }
    }

    /// Resolves when the program's output has ended, its input is broken, or
    /// [`close`](Self::close) was called.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        self.0.closed.clone().cancelled_owned()
    }

    /// Sends no more, and fails pending and later exchanges. Answers that the program has already
    /// written are still delivered.
    pub fn close(&self) {
        self.0.closed.cancel();
    }
}

impl Server for Client {
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer> {
        let inner = self.0.clone();
        Box::pin(async move {
            let answer = match inner.attempt(&request).await {
                Err(Failure::Expired) => inner.attempt(&request).await,
                answer => answer,
            };
            inner.inbox.drained().await;
            Ok(inner.inbox.charge(answer?).await)
        })
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        self.0.inbox.subscribe(self.closed())
    }
}

impl Inner {
    async fn attempt(&self, request: &Request) -> Result<Bytes, Failure> {
        let Request { exchange, params, caller } = request;
        let mut params = jsonrpc::params(params)?;
        if self.closed.is_cancelled() {
            return Err(Failure::undelivered());
        }
        let handshake = self.handshake();
        let session = handshake.clone().await.inspect_err(|_| self.forget(&handshake))?;
        let is_setting = matches!(exchange, Exchange::Subscribe | Exchange::Unsubscribe);
        let uri = is_setting.then(|| session::uri(&params)).transpose()?;
        let is_poll = exchange.is_about_tasks() && *exchange != Exchange::TaskResult;
        let is_work =
            !is_setting && !is_poll && !exchange.is_listing() && *exchange != Exchange::Describe;
        let (callers, roots) = (self.inbox.callers(), self.inbox.roots());
        // Box the future before binding it. Otherwise it would enlarge every call's future.
        if is_work && let Some(update) = roots.update(&session, caller.as_ref()).map(Box::pin) {
            update.await;
        }
        let call = is_work.then(|| self.begin_call(request, &mut params));
        let _cancel =
            call.map(|id| guard(id, |id| callers.borrow_mut().cancelled(id, Instant::now())));

        let result = tokio::select! {
            biased;
            result = session.exchange(*exchange, params, caller.as_ref()) => result,
            never = roots.unblock() => match never {},
        };
        if is_work || *exchange == Exchange::ListTools {
            roots.note_answer();
        }
        call.inspect(|id| callers.borrow_mut().answered(*id));
        match (&result, uri) {
            (Err(Failure::Expired), _) => self.forget(&handshake),
            (Ok(_), Some(uri)) if *exchange == Exchange::Subscribe => {
                self.carryover.subscriptions.borrow_mut().insert(uri);
            }
            (_, Some(uri)) if *exchange == Exchange::Unsubscribe => {
                self.carryover.subscriptions.borrow_mut().remove(&uri);
            }
            _ => {}
        }
        result
    }

    /// Two callers may choose the same progress token, so the program is given a unique one.
    fn begin_call(
        &self,
        Request { caller, exchange, .. }: &Request,
        params: &mut Object,
    ) -> CallId {
        let wants_progress = caller.as_ref().is_some_and(|caller| caller.options.progress);
        let token = wants_progress.then(|| Uuid::new_v4().to_string());
        if let Some(token) = &token {
            edit_meta(params, |meta| meta.set("progressToken", token));
        }
        let task = params.get(task::ID).filter(|_| *exchange == Exchange::TaskResult);
        self.inbox.callers().borrow_mut().open(caller.clone(), token, task)
    }

    fn handshake(&self) -> Handshake {
        let start = || {
            let (transport, inbox) = (self.transport.clone(), self.inbox.clone());
            handshake::make(transport, inbox, self.carryover.clone()).boxed_local().shared()
        };
        self.handshake.borrow_mut().get_or_insert_with(start).clone()
    }

    /// Makes the next exchange repeat the handshake, unless a newer one has already begun.
    fn forget(&self, handshake: &Handshake) {
        self.handshake.borrow_mut().take_if(|current| current.ptr_eq(handshake));
    }
}
