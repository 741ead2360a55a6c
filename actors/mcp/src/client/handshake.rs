//! Finds out which generation a program speaks, and what it offers.
//!
//! `initialize` goes first. A new server has to answer it, if only with an error, whereas some old
//! ones exit or stay silent when their first message is `server/discover`. No order suits all:
//! a server built on rmcp that speaks only the new generation exits after that error.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use serde_json::json;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::transport::{Failure, Terms, Transport};
use crate::generation::{
    Generation, LISTEN, LISTS, NEW_VERSION, OLD_VERSION, UNSUPPORTED_VERSION, implementation,
};
use crate::jsonrpc;
use crate::raw::Object;

/// The pause before a notification stream that ended is opened again.
const REOPEN: Duration = Duration::from_secs(1);

/// What a handshake found.
pub(super) struct Session {
    pub(super) terms: Terms,
    tools: bool,
    resources: bool,
    _listening: DropGuard,
}

impl Session {
    /// The answer to a listing of something that the program does not offer.
    pub(super) fn empty_list(&self, exchange: Exchange) -> Option<Bytes> {
        match exchange {
            Exchange::ListTools if !self.tools => Some(r#"{"tools":[]}"#.into()),
            Exchange::ListResources if !self.resources => Some(r#"{"resources":[]}"#.into()),
            _ => None,
        }
    }
}

/// `only_new` is what is known of the program, and is set if it says so.
pub(super) async fn make(
    transport: Transport,
    only_new: Rc<Cell<bool>>,
) -> Result<Rc<Session>, Failure> {
    let greeted = greet(&transport, &only_new).await;
    let (terms, greeting) = greeted.map_err(|failure| match failure {
        Failure::Refused(reason) => {
            McpError::internal(format!("the program refused the MCP handshake: {reason}")).into()
        }
        // Whatever became of the handshake, the exchanges behind it were never sent.
        Failure::Lost(why) => Failure::Undelivered(format!("during the MCP handshake, {why}")),
        failure => failure,
    })?;

    let greeting = jsonrpc::result(&greeting)?;
    let capabilities = greeting.object("capabilities").unwrap_or_default();
    let listening = CancellationToken::new();
    let listener = listen(transport, terms.clone(), changes(&capabilities));
    tokio::task::spawn_local(listening.clone().run_until_cancelled_owned(listener));
    Ok(Rc::new(Session {
        terms,
        tools: capabilities.object("tools").is_some(),
        resources: capabilities.object("resources").is_some(),
        _listening: listening.drop_guard(),
    }))
}

async fn greet(transport: &Transport, only_new: &Cell<bool>) -> Result<(Terms, Bytes), Failure> {
    if only_new.get() {
        return discover(transport).await;
    }
    match initialize(transport).await {
        Err(Failure::Refused(reason)) if reason.code == UNSUPPORTED_VERSION => {
            only_new.set(true);
            discover(transport).await.map_err(|failure| match failure {
                Failure::Refused(_) => failure,
                _ => Failure::Undelivered(format!(
                    "the program speaks only MCP {NEW_VERSION}, and ended when offered {OLD_VERSION}"
                )),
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
        .with("capabilities", &json!({}))
        .with("clientInfo", &implementation());
    let greeting = transport.request(&terms, "initialize", params).await?;
    terms.version = jsonrpc::result(&greeting)?.get("protocolVersion");
    if terms.version.as_deref() == Some(NEW_VERSION) {
        terms.generation = Generation::New;
    }
    let initialized = jsonrpc::encode_notification("notifications/initialized", &Object::default());
    transport.notify(&terms, initialized).await;
    Ok((terms, greeting))
}

async fn discover(transport: &Transport) -> Result<(Terms, Bytes), Failure> {
    let version = Some(NEW_VERSION.into());
    let terms = Terms { generation: Generation::New, version, session_id: OnceCell::new() };
    let greeting = transport.request(&terms, "server/discover", Object::default()).await?;
    Ok((terms, greeting))
}

/// The filter that asks a new server for each change that it can announce.
fn changes(capabilities: &Object) -> Object<'static> {
    let announced = LISTS.iter().filter(|list| {
        capabilities.object(list.capability).and_then(|list| list.get("listChanged")) == Some(true)
    });
    announced.fold(Object::default(), |filter, list| filter.with(list.filter, &true))
}

/// Keeps a stream for notifications open, where they need one and the program offers it.
async fn listen(transport: Transport, terms: Terms, changes: Object<'static>) {
    loop {
        let ended = match (terms.generation, &transport) {
            (Generation::Old, Transport::Http(http)) => http.listen(&terms).await,
            (Generation::New, _) if !changes.is_empty() => {
                let params = Object::default().with("notifications", &changes.to_raw());
                transport.request(&terms, LISTEN, params).await.map(drop)
            }
            _ => return,
        };
        match ended {
            Ok(()) | Err(Failure::Lost(_)) => tokio::time::sleep(REOPEN).await,
            Err(_) => return,
        }
    }
}
