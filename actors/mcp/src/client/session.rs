//! A program that has been greeted: what it offers, and how each exchange is put to it.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::handshake;
use super::inbox::Inbox;
use super::transport::{Failure, Terms, Transport};
use crate::generation::{self, Generation, INPUT_REQUIRED, LISTEN, LISTS, OLD_VERSION};
use crate::raw::Object;
use crate::{Caller, Level, jsonrpc};

/// The pause before a notification stream that ended is opened again.
const REOPEN: Duration = Duration::from_secs(1);
/// The longest that a request waits for the program to take a log level or a subscription.
const SETTING: Duration = Duration::from_secs(2);
/// How often a new server may send one request back.
const MAX_ROUNDS: usize = 64;
/// The pause before a retry that brings nothing new.
const RETRY: Duration = Duration::from_millis(250);

type Twin = Shared<LocalBoxFuture<'static, Option<Rc<Session>>>>;

pub(super) struct Session {
    transport: Transport,
    inbox: Inbox,
    terms: Terms,
    /// The answer to [`Exchange::Describe`].
    description: Bytes,
    offers: Vec<String>,
    offers_updates: bool,
    /// An old server has one level for all callers: the lowest that any has wished for.
    level: Cell<Option<Level>>,
    /// A new server has a stream for each subscribed resource.
    subscriptions: RefCell<HashMap<String, DropGuard>>,
    /// The same program in the new generation, once that was needed.
    twin: OnceCell<Twin>,
    _listening: DropGuard,
}

impl Session {
    pub(super) fn new(transport: Transport, inbox: Inbox, terms: Terms, greeting: &Object) -> Self {
        let capabilities = greeting.object("capabilities").unwrap_or_default();
        let offered = capabilities.members().filter(|(_, it)| it.get().starts_with('{'));
        let resources = capabilities.object("resources").unwrap_or_default();
        let description = Object::default()
            .with("capabilities", &capabilities.to_raw())
            .with("instructions", &greeting.get::<String>("instructions"));
        Self {
            _listening: listen(transport.clone(), terms.clone(), changes(&capabilities)),
            transport,
            inbox,
            terms,
            description: description.to_bytes(),
            offers: offered.map(|(name, _)| name).collect(),
            offers_updates: resources.get("subscribe") == Some(true),
            twin: OnceCell::new(),
            level: Cell::new(None),
            subscriptions: RefCell::default(),
        }
    }

    pub(super) async fn exchange(
        &self,
        exchange: Exchange,
        params: Object<'_>,
        caller: Option<&Caller>,
    ) -> Result<Bytes, Failure> {
        if let Some(answer) = self.own_answer(exchange) {
            return Ok(answer);
        }
        if self.is_for_twin(exchange, caller)
            && let Some(twin) = self.twin().await
        {
            return Box::pin(twin.exchange(exchange, params, caller)).await;
        }
        match (self.terms.generation, exchange) {
            (_, Exchange::Watch) => Err(jsonrpc::method_not_found(exchange.method()).into()),
            (Generation::Old, _) => {
                if let Some(level) = caller.and_then(|caller| caller.wishes.log)
                    && self.level.get().is_none_or(|current| level < current)
                {
                    Box::pin(self.set_level(level)).await;
                }
                self.transport.request(&self.terms, exchange.method(), params, caller).await
            }
            (Generation::New, Exchange::Subscribe) => self.subscribe(&uri(&params)?).await,
            (Generation::New, Exchange::Unsubscribe) => {
                self.subscriptions.borrow_mut().remove(&uri(&params)?);
                Ok("{}".into())
            }
            (Generation::New, _) => Box::pin(self.in_rounds(exchange, params, caller)).await,
        }
    }

    /// A program that speaks both generations often has tools that can ask questions in only one,
    /// so each caller is served in its own. On stdio the first message has settled the generation,
    /// and a program that lacks the last old version cannot have a later one.
    fn is_for_twin(&self, exchange: Exchange, caller: Option<&Caller>) -> bool {
        matches!(self.transport, Transport::Http(_))
            && self.terms.version.as_deref() == Some(OLD_VERSION)
            && match exchange {
                Exchange::Subscribe | Exchange::Unsubscribe => !self.offers_updates,
                _ => caller.is_some_and(|caller| caller.wishes.stateless),
            }
    }

    fn twin(&self) -> Twin {
        let greet = || handshake::twin(self.transport.clone(), self.inbox.clone()).boxed_local();
        self.twin.get_or_init(|| greet().shared()).clone()
    }

    /// A program is not asked for what it does not offer. Completion is older than its capability.
    fn own_answer(&self, exchange: Exchange) -> Option<Bytes> {
        let (capability, empty) = match exchange {
            Exchange::Describe => return Some(self.description.clone()),
            Exchange::ListTools => ("tools", r#"{"tools":[]}"#),
            Exchange::ListResources => ("resources", r#"{"resources":[]}"#),
            Exchange::ListTemplates => ("resources", r#"{"resourceTemplates":[]}"#),
            Exchange::ListPrompts => ("prompts", r#"{"prompts":[]}"#),
            Exchange::Complete if self.terms.version.as_deref() != Some("2024-11-05") => {
                ("completions", r#"{"completion":{"values":[]}}"#)
            }
            _ => return None,
        };
        (!self.offers(capability)).then(|| empty.into())
    }

    fn offers(&self, capability: &str) -> bool {
        self.offers.iter().any(|offered| offered == capability)
    }

    /// If this fails, the caller only gets fewer log messages.
    async fn set_level(&self, level: Level) {
        self.level.set(Some(level));
        if self.offers("logging") {
            let params = Object::default().with("level", &level);
            let set = self.transport.request(&self.terms, "logging/setLevel", params, None);
            timeout(SETTING, set).await.ok();
        }
    }

    async fn subscribe(&self, uri: &str) -> Result<Bytes, Failure> {
        if !self.offers_updates {
            return Err(jsonrpc::method_not_found(Exchange::Subscribe.method()).into());
        }
        if !self.subscriptions.borrow().contains_key(uri) {
            let filter = Object::default().with("resourceSubscriptions", &[uri]);
            let stream = listen(self.transport.clone(), self.terms.clone(), filter);
            self.subscriptions.borrow_mut().insert(uri.into(), stream);
            timeout(SETTING, self.inbox.subscribed()).await.ok();
        }
        Ok("{}".into())
    }

    /// Retries a request to a new server with what it asks the caller for, until it is complete.
    async fn in_rounds(
        &self,
        exchange: Exchange,
        mut params: Object<'_>,
        caller: Option<&Caller>,
    ) -> Result<Bytes, Failure> {
        for round in 0..MAX_ROUNDS {
            let sent =
                self.transport.request(&self.terms, exchange.method(), params.clone(), caller);
            let result = sent.await.map_err(|failure| match failure {
                // The program has seen the request, so nobody may start it again.
                Failure::Undelivered(why) if round > 0 => Failure::Lost(why),
                failure => failure,
            })?;
            let result = jsonrpc::result(&result)?;
            if result.get("resultType") != Some(INPUT_REQUIRED) {
                return Ok(generation::to_old_result(result)?.to_bytes());
            }
            params.remove("inputResponses");
            params.remove("requestState");
            if let Some(state) = result.raw("requestState") {
                params.set("requestState", state);
            }
            match result.object("inputRequests").filter(|requests| !requests.is_empty()) {
                Some(requests) => {
                    params.set("inputResponses", &ask(caller, &requests.to_bytes()).await?);
                }
                None => sleep(RETRY).await,
            }
        }
        let why = format_args!("the server still wanted input after {MAX_ROUNDS} rounds");
        Err(McpError::internal(why).into())
    }
}

async fn ask(caller: Option<&Caller>, requests: &[u8]) -> Result<Box<RawValue>, McpError> {
    let nobody = Caller::new(Default::default(), Default::default()).0;
    Ok(jsonrpc::result(&caller.unwrap_or(&nobody).ask(requests).await?)?.to_raw())
}

pub(super) fn uri(params: &Object) -> Result<String, McpError> {
    let missing = || McpError::new(McpError::INVALID_PARAMS, "the request needs a `uri`");
    params.get("uri").ok_or_else(missing)
}

/// The filter that asks a new server for each change that it can announce.
fn changes(capabilities: &Object) -> Object<'static> {
    let announced = LISTS.iter().filter(|list| {
        capabilities.object(list.capability).and_then(|list| list.get("listChanged")) == Some(true)
    });
    announced.fold(Object::default(), |filter, list| filter.with(list.filter, &true))
}

/// Keeps a stream for notifications open, where they need one and the program offers it, until the
/// guard is dropped.
fn listen(transport: Transport, terms: Terms, filter: Object<'static>) -> DropGuard {
    let listener = async move {
        loop {
            let ended = match (terms.generation, &transport) {
                (Generation::Old, Transport::Http(http)) => http.listen(&terms).await,
                (Generation::New, _) if !filter.is_empty() => {
                    let params = Object::default().with("notifications", &filter.to_raw());
                    transport.request(&terms, LISTEN, params, None).await.map(drop)
                }
                _ => return,
            };
            match ended {
                Ok(()) | Err(Failure::Lost(_)) => sleep(REOPEN).await,
                Err(_) => return,
            }
        }
    };
    let listening = CancellationToken::new();
    tokio::task::spawn_local(listening.clone().run_until_cancelled_owned(listener));
    listening.drop_guard()
}
