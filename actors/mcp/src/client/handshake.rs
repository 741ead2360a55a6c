//! Finds out which generation a program speaks.
//!
//! `initialize` goes first. A new server has to answer it, if only with an error, whereas some old
//! ones exit or stay silent when their first message is `server/discover`. No order suits all:
//! a server built on rmcp that speaks only the new generation exits after that error.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use tokio::time::timeout;

use super::inbox::Inbox;
use super::session::Session;
use super::transport::{Failure, Terms, Transport};
use crate::generation::{
    Generation, NEW_VERSION, OLD_VERSION, UNSUPPORTED_VERSION, implementation,
};
use crate::raw::Object;
use crate::{Abilities, jsonrpc};

/// An old server that is silent for this long about `server/discover` is taken not to know it.
const TWIN_WAIT: Duration = Duration::from_secs(10);

/// What a session starts from. It outlasts the session, and may be handed to the next process.
#[derive(Default)]
pub(super) struct Memory {
    /// The program turned down the old handshake for its version.
    pub(super) only_new: Cell<bool>,
    /// This process then ended.
    pub(super) ended_at_old_handshake: Cell<bool>,
    pub(super) subscriptions: RefCell<BTreeSet<String>>,
}

pub(super) async fn make(
    transport: Transport,
    inbox: Inbox,
    memory: Rc<Memory>,
) -> Result<Rc<Session>, Failure> {
    let greeted = greet(&transport, &memory).await;
    let (terms, greeting) = greeted.map_err(|failure| match failure {
        Failure::Refused(reason) => {
            McpError::internal(format!("the program refused the MCP handshake: {reason}")).into()
        }
        // Whatever became of the handshake, the exchanges behind it were never sent.
        Failure::Lost(why) => Failure::Undelivered(format!("during the MCP handshake, {why}")),
        failure => failure,
    })?;
    let session = Rc::new(Session::new(transport, inbox, terms, &jsonrpc::result(&greeting)?));
    let uris = memory.subscriptions.borrow().clone();
    let renew =
        |uri| session.exchange(Exchange::Subscribe, Object::default().with("uri", uri), None);
    join_all(uris.iter().map(renew)).await;
    Ok(session)
}

async fn greet(transport: &Transport, memory: &Memory) -> Result<(Terms, Bytes), Failure> {
    if memory.only_new.get() {
        return discover(transport).await;
    }
    match initialize(transport).await {
        Err(Failure::Refused(reason)) if reason.code == UNSUPPORTED_VERSION => {
            memory.only_new.set(true);
            discover(transport).await.map_err(|failure| {
                if let Failure::Refused(_) = failure {
                    return failure;
                }
                memory.ended_at_old_handshake.set(true);
                Failure::Undelivered(format!(
                    "the program speaks only MCP {NEW_VERSION}, and ended when offered {OLD_VERSION}"
                ))
            })
        }
        // An old server's reason for refusing says more than its ignorance of the other method.
        Err(Failure::Refused(reason)) => discover(transport).await.map_err(|_| reason.into()),
        greeted => greeted,
    }
}

async fn initialize(transport: &Transport) -> Result<(Terms, Bytes), Failure> {
    let mut terms =
        Terms { generation: Generation::Old, version: None, session_id: OnceCell::new() };
    let params = Object::default()
        .with("protocolVersion", OLD_VERSION)
        .with("capabilities", &Abilities::OFFERED.to_capabilities())
        .with("clientInfo", &implementation());
    let greeting = transport.request(&terms, "initialize", params, None).await?;
    terms.version = jsonrpc::result(&greeting)?.get("protocolVersion");
    if terms.version.as_deref() == Some(NEW_VERSION) {
        terms.generation = Generation::New;
    }
    let initialized = jsonrpc::encode_notification("notifications/initialized", &Object::default());
    transport.notify(&terms, initialized).await;
    Ok((terms, greeting))
}

/// A session in the new generation with a program that has one in the old, if it speaks both.
pub(super) async fn twin(transport: Transport, inbox: Inbox) -> Option<Rc<Session>> {
    let (terms, greeting) = timeout(TWIN_WAIT, discover(&transport)).await.ok()?.ok()?;
    let greeting = Object::parse(&greeting)?;
    let speaks_new = greeting.get::<Vec<&str>>("supportedVersions")?.contains(&NEW_VERSION);
    speaks_new.then(|| Rc::new(Session::new(transport, inbox, terms, &greeting)))
}

async fn discover(transport: &Transport) -> Result<(Terms, Bytes), Failure> {
    let version = Some(NEW_VERSION.into());
    let terms = Terms { generation: Generation::New, version, session_id: OnceCell::new() };
    let greeting = transport.request(&terms, "server/discover", Object::default(), None).await?;
    Ok((terms, greeting))
}
