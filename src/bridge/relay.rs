//! Serves the proxy, and finds out which transport the remote server has.

use std::cell::{Cell, OnceCell};
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode};
use purser_mcp::front::{self, Body};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::challenge::Challenged;
use super::sse::{Events, Session};
use super::streamable::Streamable;
use super::{PORT, Transport, Upstream};

/// How long a server's stream may take to name its endpoint.
const ENDPOINT_TIMEOUT: Duration = Duration::from_secs(20);

struct Relay {
    upstream: Rc<Upstream>,
    /// The configured transport, or else `None` until the server has accepted a request.
    transport: Cell<Option<Transport>>,
    streamable: Streamable,
    sse: OnceCell<Rc<Session>>,
    /// Sending an error here ends the bridge. Its tool is then restarted, with a new session.
    failed: mpsc::UnboundedSender<anyhow::Error>,
}

pub(super) async fn serve(upstream: Upstream, transport: Option<Transport>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).await?;
    let (upstream, (failed, mut failure)) = (Rc::new(upstream), mpsc::unbounded_channel());
    let relay = Rc::new(Relay {
        streamable: Streamable::new(upstream.clone()),
        upstream,
        transport: transport.into(),
        sse: OnceCell::new(),
        failed,
    });
    let serving = relay.clone();
    let handle = move |request| {
        let relay = serving.clone();
        async move {
            relay.pass(request).await.unwrap_or_else(|error| match error.downcast() {
                Ok(challenged) => Challenged::response(challenged),
                Err(error) => front::refusal(StatusCode::BAD_GATEWAY, &error.to_string()),
            })
        }
    };
    // It listens until the bridge exits, since the proxy may kill a program whose port has closed.
    tokio::task::spawn_local(front::listen(listener, handle));
    tokio::select! {
        Some(error) = failure.recv() => Err(error),
        _ = terminate.recv() => {
            relay.streamable.end_session().await;
            Ok(())
        }
    }
}

impl Relay {
    async fn pass(&self, request: Request<Incoming>) -> Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        if let Some(session) = self.sse.get() {
            return session.pass(&head.method, body).await;
        }
        let events = if let Some(Transport::Sse) = self.transport.get() {
            let events = Events::open(self.upstream.clone()).await?;
            events.map_err(|status| self.upstream.refused(status))?
        } else {
            let (response, may_be_sse) = self.streamable.pass(&head, body.clone()).await?;
            if response.status().is_success() {
                self.transport.set(Some(Transport::Streamable));
            }
            if !may_be_sse || self.transport.get().is_some() {
                return Ok(response);
            }
            match Events::open(self.upstream.clone()).await {
                Ok(Ok(events)) => events,
                Err(error) if error.is::<Challenged>() => return Err(error),
                _ => return Ok(response),
            }
        };
        self.begin_sse(events).await?.pass(&head.method, body).await
    }

    async fn begin_sse(&self, mut events: Events) -> Result<&Session> {
        let session = timeout(ENDPOINT_TIMEOUT, Session::begin(&mut events)).await.ok();
        let silent = || format!("{} named no endpoint; check the tool's `url`", self.upstream);
        let session = Rc::new(session.with_context(silent)??);
        let (relaying, failed) = (session.clone(), self.failed.clone());
        tokio::task::spawn_local(async move {
            let Err(error) = relaying.relay(events).await;
            failed.send(error).ok();
        });
        Ok(self.sse.get_or_init(|| session))
    }
}
