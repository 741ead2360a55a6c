//! Mock peers that a test controls step by step.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_mcp::{Caller, Request, Server, front};
use purser_wire::payload::mcp::Answer;
use purser_wire::tags::Exchange;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, spawn_local};

pub(crate) const TOOLS_CHANGED: &str = r#"{"method":"notifications/tools/list_changed"}"#;

pub(crate) fn parse(json: impl AsRef<[u8]>) -> Value {
    serde_json::from_slice(json.as_ref()).unwrap()
}

/// Starts a `tools/call` that runs whether or not it is awaited.
pub(crate) fn call(server: &impl Server, params: impl Into<Bytes>) -> JoinHandle<Answer> {
    spawn_local(server.exchange(Exchange::CallTool, params.into()))
}

/// An exchange that reached a [`MockServer`].
pub(crate) struct Asked {
    pub(crate) exchange: Exchange,
    pub(crate) params: Bytes,
    pub(crate) caller: Option<Caller>,
    pub(crate) answer: oneshot::Sender<Answer>,
}

impl Asked {
    pub(crate) fn reply(self, result: impl Into<Bytes>) {
        assert!(self.answer.send(Ok(result.into())).is_ok(), "the exchange was cancelled");
    }

    pub(crate) async fn cancelled(mut self) {
        self.answer.closed().await;
    }
}

struct MockServer {
    asked: mpsc::UnboundedSender<Asked>,
    subscribed: mpsc::UnboundedSender<mpsc::UnboundedSender<Bytes>>,
}

/// The test's end of a [`MockServer`].
pub(crate) struct MockControl {
    asked: mpsc::UnboundedReceiver<Asked>,
    subscribed: mpsc::UnboundedReceiver<mpsc::UnboundedSender<Bytes>>,
}

impl MockControl {
    pub(crate) async fn asked(&mut self) -> Asked {
        self.asked.recv().await.unwrap()
    }

    pub(crate) async fn subscriber(&mut self) -> mpsc::UnboundedSender<Bytes> {
        self.subscribed.recv().await.unwrap()
    }
}

pub(crate) fn mock_server() -> (Rc<dyn Server>, MockControl) {
    let (asked, subscribed) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let mock_server = MockServer { asked: asked.0, subscribed: subscribed.0 };
    (Rc::new(mock_server), MockControl { asked: asked.1, subscribed: subscribed.1 })
}

impl Server for MockServer {
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer> {
        let Request { exchange, params, caller } = request;
        if exchange == Exchange::Describe {
            return std::future::ready(Ok("{}".into())).boxed_local();
        }
        let (answer, answered) = oneshot::channel();
        self.asked.send(Asked { exchange, params, caller, answer }).ok();
        answered.map(Result::unwrap).boxed_local()
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        self.subscribed.send(sender).ok();
        stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed_local()
    }
}

pub(crate) async fn loopback() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub(crate) async fn http_front(server: Rc<dyn Server>) -> (SocketAddr, JoinHandle<()>) {
    let (listener, address) = loopback().await;
    let front = Rc::new(front::HttpFront::default());
    let handle = move |request| {
        let (front, server) = (front.clone(), server.clone());
        async move { front.serve(request, &*server).await }
    };
    (address, spawn_local(front::listen(listener, handle)))
}

/// One end of a conversation in lines.
pub(crate) struct LinePeer<R, W> {
    pub(crate) input: BufReader<R>,
    pub(crate) output: W,
}

impl<R: AsyncRead + Unpin, W: AsyncWrite + Unpin> LinePeer<R, W> {
    pub(crate) fn new(input: R, output: W) -> Self {
        Self { input: BufReader::new(input), output }
    }

    pub(crate) async fn say(&mut self, line: impl ToString) {
        self.output.write_all((line.to_string() + "\n").as_bytes()).await.unwrap();
    }

    /// The next line without its newline, or nothing at the end.
    pub(crate) async fn line(&mut self) -> String {
        let mut line = String::new();
        self.input.read_line(&mut line).await.unwrap();
        line.trim_end().into()
    }

    pub(crate) async fn hear(&mut self) -> Value {
        parse(self.line().await)
    }
}

pub(crate) type Printed = Rc<RefCell<Vec<String>>>;
