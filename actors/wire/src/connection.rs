//! The Connection actor: one per link. It reads frames and owns the scope numbers.

use std::collections::BTreeMap;
use std::sync::Arc;

use actix::prelude::*;
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::outbox::Outbox;
use crate::scope::{self, Events, Mailbox, Scope, ScopeActor, Side};
use crate::{Frame, FrameType, Link};

/// A request that would open more scopes than this gets a bare finish.
const MAX_SCOPES: usize = 1024;

/// The side of a connection that opens scopes.
///
/// The connection closes once every clone of this, and every scope opened through it, is dropped.
#[derive(Clone)]
pub struct Client(Arc<Handle>);

impl Client {
    /// Starts the Connection actor on a link whose authorization, if it has one, is done.
    pub fn start(link: Link) -> Self {
        Self(Arc::new(Connection::start(link, None, Reading::Eager)))
    }

    /// Opens a scope. `request` starts with the endpoint's tag.
    pub fn open(&self, request: Bytes) -> (Scope, Events) {
        let (actor, scope, events) = ScopeActor::create(self.0.connection.clone());
        self.0.connection.do_send(Command::Open { request, actor: Box::new(actor) });
        (scope, events)
    }

    /// Closes the connection now, which ends every scope on it without a finish.
    pub fn close(&self) {
        self.0.closed.cancel();
    }
}

/// The side of a connection that answers scopes.
///
/// The connection closes once this is dropped and every scope that it yielded has finished.
pub struct Server {
    requests: mpsc::UnboundedReceiver<Request>,
    handle: Handle,
}

/// A scope that the client opened. Dropping it finishes the scope with no response.
pub struct Request {
    /// The endpoint's tag and what follows it.
    pub payload: Bytes,
    /// Where to answer.
    pub scope: Scope,
    /// What the client sends on the scope.
    pub events: Events,
}

impl Server {
    /// Starts the Connection actor on a link whose authorization, if it has one, is done.
    pub fn start(link: Link) -> Self {
        Self::reading(link, Reading::Eager)
    }

    /// Like [`start`](Self::start), but reads the next frame only when the answers so far are
    /// written. So a client that sends requests and never reads cannot fill the server's memory.
    pub fn start_paced(link: Link) -> Self {
        Self::reading(link, Reading::Paced)
    }

    fn reading(link: Link, reading: Reading) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        Self { requests, handle: Connection::start(link, Some(sender), reading) }
    }

    /// The next scope that the client opens, or `None` once the connection has ended.
    pub async fn next(&mut self) -> Option<Request> {
        self.requests.recv().await
    }

    /// Resolves once the finish of every ended scope is written to the link, or the link is closed.
    pub async fn flushed(&self) {
        let (done, written) = oneshot::channel();
        self.handle.connection.do_send(Command::Flush(done));
        written.await.ok();
    }
}

enum Reading {
    Eager,
    Paced,
}

struct Handle {
    connection: Addr<Connection>,
    closed: CancellationToken,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.connection.do_send(Command::Released);
    }
}

pub(crate) enum Command {
    Open {
        request: Bytes,
        actor: Box<scope::Unstarted>,
    },
    /// A scope has sent all that it will send.
    ScopeEnded(u32),
    Flush(oneshot::Sender<()>),
    Released,
}

impl Message for Command {
    type Result = ();
}

pub(crate) struct Connection {
    outbox: Outbox,
    closed: CancellationToken,
    /// Where new scopes go. Only a server has it.
    requests: Option<mpsc::UnboundedSender<Request>>,
    /// `None` marks a scope that its client dropped; the number stays taken until the finish.
    scopes: BTreeMap<u32, Option<Mailbox>>,
    last_number: u32,
    released: bool,
}

impl Connection {
    fn start(
        link: Link,
        requests: Option<mpsc::UnboundedSender<Request>>,
        reading: Reading,
    ) -> Handle {
        let closed = CancellationToken::new();
        let connection = Self::create(|ctx| {
            let outbox = Outbox::start(link.outgoing, closed.clone());
            let incoming = match reading {
                Reading::Eager => link.incoming,
                Reading::Paced => outbox.clone().pace(link.incoming),
            };
            ctx.add_stream(incoming.take_until(closed.clone().cancelled_owned()));
            Self {
                outbox,
                closed: closed.clone(),
                requests,
                scopes: BTreeMap::new(),
                last_number: 0,
                released: false,
            }
        });
        Handle { connection, closed }
    }

    fn open(&mut self, request: Bytes, actor: scope::Unstarted) {
        let number = crate::scope::next_free(&mut self.last_number, |number| {
            self.scopes.contains_key(&number)
        });
        self.outbox.push(Frame::new(FrameType::Request, number, 0, request));
        self.scopes.insert(number, Some(actor.start(Side::Client, number, self.outbox.clone())));
    }

    fn accept(&mut self, frame: Frame, ctx: &Context<Self>) {
        let Some(requests) = &self.requests else { return };
        if self.scopes.contains_key(&frame.scope) {
            return;
        }
        if self.scopes.len() >= MAX_SCOPES {
            return self.send_finish(frame.scope);
        }
        let (actor, scope, events) = ScopeActor::create(ctx.address());
        self.scopes
            .insert(frame.scope, Some(actor.start(Side::Server, frame.scope, self.outbox.clone())));
        requests.send(Request { payload: frame.payload, scope, events }).ok();
    }

    fn send_finish(&self, number: u32) {
        self.outbox.push(Frame::new(FrameType::ResponseFinish, number, 0, Bytes::new()));
    }

    fn stop_if_unused(&self, ctx: &mut Context<Self>) {
        if self.released && self.scopes.values().all(Option::is_none) {
            ctx.stop();
        }
    }
}

impl Actor for Connection {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        for scope in self.scopes.values().flatten() {
            scope.send(scope::Command::Closed);
        }
    }
}

impl Handler<Command> for Connection {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Open { request, actor } => return self.open(request, *actor),
            Command::ScopeEnded(number) if self.requests.is_some() => {
                // Free the number before sending the finish, because the client may reuse it at
                // once.
                self.scopes.remove(&number);
                self.send_finish(number);
            }
            Command::ScopeEnded(number) => drop(self.scopes.get_mut(&number).map(Option::take)),
            Command::Flush(done) => self.outbox.flush(done),
            Command::Released => self.released = true,
        }
        self.stop_if_unused(ctx);
    }
}

impl StreamHandler<Frame> for Connection {
    fn handle(&mut self, frame: Frame, ctx: &mut Context<Self>) {
        let is_server = self.requests.is_some();
        match frame.frame_type {
            FrameType::Authorization => self.closed.cancel(),
            FrameType::Request => self.accept(frame, ctx),
            FrameType::Response | FrameType::ResponseFinish if is_server => {}
            FrameType::ResponseFinish => {
                if let Some(Some(scope)) = self.scopes.remove(&frame.scope) {
                    scope.send(scope::Command::Received(frame));
                }
                self.stop_if_unused(ctx);
            }
            _ => {
                if let Some(Some(scope)) = self.scopes.get(&frame.scope) {
                    scope.send(scope::Command::Received(frame));
                }
            }
        }
    }

    fn finished(&mut self, ctx: &mut Context<Self>) {
        self.closed.cancel();
        ctx.stop();
    }
}
