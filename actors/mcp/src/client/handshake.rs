//! Finds out which generation a program speaks.
//!
//! `initialize` goes first. A new server has to answer it, if only with an error, whereas some old
//! ones exit or stay silent when their first message is `server/discover`. Neither order works for
//! every server: a server built on rmcp that speaks only the new generation exits after that error.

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
use super::transport::{Failure, Protocol, Transport};
use crate::generation::{
    Generation, NEW_VERSION, OLD_VERSION, UNSUPPORTED_VERSION, implementation,
};
use crate::raw::Object;
use crate::{Capabilities, jsonrpc};

/// An old server that has not answered `server/discover` by then is assumed not to support it.
const DISCOVER_TIMEOUT: Duration = Duration::from_secs(10);

/// State that outlasts a session, and may be handed to the next process.
#[derive(Default)]
pub(super) struct Carryover {
    /// The program refused `initialize` because of its version.
    pub(super) only_new: Cell<bool>,
    /// This process ended after it refused `initialize`.
    pub(super) ended_at_old_handshake: Cell<bool>,
    pub(super) subscriptions: RefCell<BTreeSet<String>>,
}

pub(super) async fn make(
    transport: Transport,
    inbox: Inbox,
    carryover: Rc<Carryover>,
) -> Result<Rc<Session>, Failure> {
    let outcome = negotiate(&transport, &carryover).await;
    let (protocol, info) = outcome.map_err(|failure| match failure {
        Failure::Refused(reason) if !reason.asks_for_login() => {
            McpError::internal(format!("the program refused the MCP handshake: {reason}")).into()
        }
        // The program may have read the handshake, but not the exchanges that waited for it.
        Failure::Lost(why) => Failure::Undelivered(format!("during the MCP handshake, {why}")),
        failure => failure,
    })?;
    let session = Rc::new(Session::new(transport, inbox, protocol, &jsonrpc::result(&info)?));
    let uris = carryover.subscriptions.borrow().clone();
    let renew =
        |uri| session.exchange(Exchange::Subscribe, Object::default().with("uri", uri), None);
    join_all(uris.iter().map(renew)).await;
    Ok(session)
}

async fn negotiate(
    transport: &Transport,
    carryover: &Carryover,
) -> Result<(Protocol, Bytes), Failure> {
    if carryover.only_new.get() {
        return discover(transport).await;
    }
    match initialize(transport).await {
        Err(Failure::Refused(reason)) if reason.code == UNSUPPORTED_VERSION => {
            carryover.only_new.set(true);
            discover(transport).await.map_err(|failure| {
                if let Failure::Refused(_) = failure {
                    return failure;
                }
                carryover.ended_at_old_handshake.set(true);
                Failure::Undelivered(format!(
                    "the program speaks only MCP {NEW_VERSION}, and ended when offered {OLD_VERSION}"
                ))
            })
        }
        // If both fail, the error of `initialize` is more useful than "method not found".
        Err(Failure::Refused(reason)) if !reason.asks_for_login() => {
            discover(transport).await.map_err(|failure| match failure {
                Failure::Refused(second) if second.asks_for_login() => second.into(),
                _ => reason.into(),
            })
        }
        outcome => outcome,
    }
}

async fn initialize(transport: &Transport) -> Result<(Protocol, Bytes), Failure> {
    let mut protocol =
        Protocol { generation: Generation::Old, version: None, session_id: OnceCell::new() };
    let mut capabilities = Capabilities::OFFERED.to_json();
    capabilities["roots"]["listChanged"] = true.into();
    let params = Object::default()
        .with("protocolVersion", OLD_VERSION)
        .with("capabilities", &capabilities)
        .with("clientInfo", &implementation());
    let info = transport.request(&protocol, "initialize", params, None).await?;
    protocol.version = jsonrpc::result(&info)?.get("protocolVersion");
    if protocol.version.as_deref() == Some(NEW_VERSION) {
        protocol.generation = Generation::New;
    }
    let initialized = jsonrpc::encode_notification("notifications/initialized", &Object::default());
    transport.notify(&protocol, initialized).await;
    Ok((protocol, info))
}

/// Opens a second session, in the new generation, if the program speaks both.
pub(super) async fn second_session(transport: Transport, inbox: Inbox) -> Option<Rc<Session>> {
    let (protocol, info) = timeout(DISCOVER_TIMEOUT, discover(&transport)).await.ok()?.ok()?;
    let info = Object::parse(&info)?;
    let speaks_new = info.get::<Vec<&str>>("supportedVersions")?.contains(&NEW_VERSION);
    speaks_new.then(|| Rc::new(Session::new(transport, inbox, protocol, &info)))
}

async fn discover(transport: &Transport) -> Result<(Protocol, Bytes), Failure> {
    let version = Some(NEW_VERSION.into());
    let protocol = Protocol { generation: Generation::New, version, session_id: OnceCell::new() };
    let info = transport.request(&protocol, "server/discover", Object::default(), None).await?;
    Ok((protocol, info))
}
