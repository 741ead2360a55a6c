//! The proxy's side towards a program that is an MCP server of either generation.

mod handshake;
mod http;
mod inbox;
mod ledger;
mod mirror;
mod pool;
mod stdio;
mod transport;

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use futures_util::stream::LocalBoxStream;
use purser_wire::payload::mcp::Answer;
use purser_wire::tags::Exchange;
use tokio::io::AsyncRead;
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;

use self::handshake::Session;
use self::http::Http;
use self::inbox::Inbox;
use self::stdio::Stdio;
use self::transport::{Failure, Transport};
use crate::generation::{self, Generation};
use crate::{Server, jsonrpc};

/// One process of a program, as a [`Server`]. The handshake is made at the first exchange.
///
/// An exchange that the program provably never read fails with
/// [`UNDELIVERED`](purser_wire::payload::mcp::McpError::UNDELIVERED), and no other does. Dropping
/// the last clone and the last exchange closes it.
#[derive(Clone)]
pub struct Client(Rc<Inner>);

/// Kept apart from the exchanges that wait for it, so that none cuts it short by leaving.
type Handshake = Shared<LocalBoxFuture<'static, Result<Rc<Session>, Failure>>>;

struct Inner {
    transport: Transport,
    inbox: Inbox,
    handshake: RefCell<Option<Handshake>>,
    only_new: Rc<Cell<bool>>,
    closed: CancellationToken,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

impl Client {
    /// Reads the program's standard output from `input` and writes its standard input to `output`.
    /// `noise` gets the lines that are not protocol.
    pub fn stdio(
        input: impl AsyncRead + Unpin + 'static,
        output: pipe::Sender,
        noise: impl Fn(&[u8]) + 'static,
    ) -> Self {
        Self::new(|inbox, closed| {
            Transport::Stdio(Stdio::start(input, output, noise, inbox, closed))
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
        let (handshake, only_new) = Default::default();
        Self(Rc::new(Inner { transport, inbox, handshake, only_new, closed }))
    }

    /// Whether the program turned down the old handshake for its version. Some exit at that, which
    /// is no crash: start another process, and [skip it](Self::skip_old_handshake) there.
    pub fn speaks_only_new(&self) -> bool {
        self.0.only_new.get()
    }

    /// Opens with `server/discover`. Call it before the first exchange.
    pub fn skip_old_handshake(&self) {
        self.0.only_new.set(true);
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
    fn exchange(&self, exchange: Exchange, params: Bytes) -> LocalBoxFuture<'static, Answer> {
        let inner = self.0.clone();
        Box::pin(async move {
            let answer = match inner.attempt(exchange, &params).await {
                Err(Failure::Expired) => inner.attempt(exchange, &params).await,
                answer => answer,
            };
            Ok(answer?)
        })
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        self.0.inbox.subscribe(self.closed())
    }
}

impl Inner {
    async fn attempt(&self, exchange: Exchange, params: &[u8]) -> Result<Bytes, Failure> {
        let params = jsonrpc::params(params)?;
        if self.closed.is_cancelled() {
            return Err(Failure::undelivered());
        }
        let handshake = self.handshake();
        let session = handshake.clone().await.inspect_err(|_| self.forget(&handshake))?;
        if let Some(empty) = session.empty_list(exchange) {
            return Ok(empty);
        }
        let result = self.transport.request(&session.terms, exchange.method(), params).await;
        if let Err(Failure::Expired) = result {
            self.forget(&handshake);
        }
        match session.terms.generation {
            Generation::Old => result,
            Generation::New => {
                Ok(generation::to_old_result(jsonrpc::result(&result?)?)?.to_bytes())
            }
        }
    }

    fn handshake(&self) -> Handshake {
        let start = || {
            handshake::make(self.transport.clone(), self.only_new.clone()).boxed_local().shared()
        };
        self.handshake.borrow_mut().get_or_insert_with(start).clone()
    }

    /// Lets the next exchange start afresh, unless another has done so already.
    fn forget(&self, handshake: &Handshake) {
        self.handshake.borrow_mut().take_if(|current| current.ptr_eq(handshake));
    }
}
