//! The ports that the proxy serves to the program on the container's loopback: MCP and the daemon's
//! API on 80, and PostgreSQL on 81.

mod daemon;
mod halves;
pub(crate) mod postgres;

use std::cell::{Cell, OnceCell};
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;

use hyper::StatusCode;
use purser_mcp::remote::Channels;
use purser_mcp::{Server, front};
use purser_wire::Scope;
use purser_wire::payload::Kind;
use purser_wire::tags::Tags;
use tokio::net::TcpListener;

pub(crate) use self::halves::Halves;
use crate::begin::Barrier;
use crate::output::Output;

pub(crate) const PORT: u16 = 80;

/// Where an agent finds its tools.
pub(crate) const MCP_URL: &str = "http://127.0.0.1:80/mcp";

#[derive(Default)]
pub(crate) struct Loopback {
    is_open: Cell<bool>,
    pub(crate) halves: Rc<Halves>,
    pub(crate) postgres: postgres::Listener,
    pub(crate) barrier: Barrier,
    /// The port on which the proxy expects the program to serve it, if any.
    pub(crate) program_port: Rc<Cell<Option<u16>>>,
    /// Set at Begun, before any secret is fed.
    pub(crate) output: Rc<OnceCell<Rc<Output>>>,
    /// Set at Begun; `None` for a tool.
    tools: Rc<OnceCell<Option<Rc<dyn Server>>>>,
}

impl Loopback {
    /// Starts listening. Call this before the program starts, so that the program cannot take the
    /// port.
    pub(crate) async fn open(&self, kind: Kind) -> io::Result<()> {
        if self.is_open.get() {
            return Ok(());
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).await?;
        self.is_open.set(true);
        let (tools, barrier) = (self.tools.clone(), self.barrier.clone());
        let daemon = Rc::new(daemon::Endpoint::new(kind, self.halves.clone()));
        let mcp = Rc::new(front::HttpFront::default());
        actix::spawn(front::listen(listener, move |request| {
            let mcp = mcp.clone();
            let (tools, daemon, barrier) = (tools.get().cloned(), daemon.clone(), barrier.clone());
            async move {
                let has_passed = barrier.pass().await;
                let (status, why) = match (request.uri().path(), tools) {
                    _ if !has_passed => {
                        (StatusCode::SERVICE_UNAVAILABLE, "the container is ending")
                    }
                    ("/mcp", Some(Some(tools))) => return mcp.serve(request, &*tools).await,
                    ("/mcp", Some(None)) => (StatusCode::FORBIDDEN, "a tool cannot call tools"),
                    ("/mcp", None) => (StatusCode::SERVICE_UNAVAILABLE, "answer /register first"),
                    ("/daemon", _) => return daemon.upgrade(request),
                    _ => (StatusCode::NOT_FOUND, "the MCP endpoint is /mcp"),
                };
                front::refusal(status, why)
            }
        }));
        Ok(())
    }

    pub(crate) fn begun(&self, kind: Kind, scope: &Scope, output: &Rc<Output>) {
        self.output.get_or_init(|| output.clone());
        self.halves.begun(scope.clone(), Tags::begin_proxy(kind));
        self.tools.get_or_init(|| match kind {
            Kind::Agent => Some(Rc::new(Channels::new(scope.clone(), Tags::begin_proxy(kind)))),
            Kind::Tool => None,
        });
    }
}
