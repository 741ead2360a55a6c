//! A program after its handshake: its capabilities, and how each exchange is sent to it.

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

use super::inbox::Inbox;
use super::transport::{Failure, Protocol, Transport};
use super::{handshake, roots, tasks};
use crate::generation::{self, Generation, INPUT_REQUIRED, LISTEN, LISTS, OLD_VERSION};
use crate::raw::Object;
use crate::{Caller, Level, jsonrpc, notice};

/// The pause before a notification stream that ended is opened again.
const REOPEN_PAUSE: Duration = Duration::from_secs(1);
/// The longest that a request waits for the program to take a log level or a subscription.
const SETTING_TIMEOUT: Duration = Duration::from_secs(2);
/// How many times a new server may answer one request with `input_required`.
const MAX_ROUNDS: usize = 64;
/// The pause before a retry for which the server asked no input.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

type SecondSession = Shared<LocalBoxFuture<'static, Option<Rc<Session>>>>;

pub(super) struct Session {
    transport: Transport,
    inbox: Inbox,
    protocol: Protocol,
    /// The answer to [`Exchange::Describe`].
    description: Bytes,
    offers: Vec<String>,
    offers_updates: bool,
    /// An old server has one level for all callers: the lowest that any has asked for.
    level: Cell<Option<Level>>,
    /// A new server has a stream for each subscribed resource.
    subscriptions: RefCell<HashMap<String, DropGuard>>,
    /// A second session with the program, in the new generation. It is opened at first use.
    second_session: OnceCell<SecondSession>,
    _listening: DropGuard,
}

impl Session {
    pub(super) fn new(
        transport: Transport,
        inbox: Inbox,
        protocol: Protocol,
        info: &Object,
    ) -> Self {
        let capabilities = info.object("capabilities").unwrap_or_default();
        let offered = capabilities.members().filter(|(_, it)| it.get().starts_with('{'));
        let resources = capabilities.object("resources").unwrap_or_default();
        let description = Object::default()
            .with("capabilities", &capabilities.to_raw())
            .with("instructions", &info.get::<String>("instructions"));
        Self {
            _listening: listen(transport.clone(), protocol.clone(), changes(&capabilities)),
            transport,
            inbox,
            protocol,
            description: description.to_bytes(),
            offers: offered.map(|(name, _)| name).collect(),
            offers_updates: resources.get("subscribe") == Some(true),
            second_session: OnceCell::new(),
            level: Cell::new(None),
            subscriptions: RefCell::default(),
        }
    }

    pub(super) async fn exchange(
        &self,
        exchange: Exchange,
        mut params: Object<'_>,
        caller: Option<&Caller>,
    ) -> Result<Bytes, Failure> {
        if let Some(answer) = self.local_answer(exchange) {
            return Ok(answer);
        }
        if self.needs_second_session(exchange, caller)
            && let Some(second_session) = self.second_session().await
        {
            return Box::pin(second_session.exchange(exchange, params, caller)).await;
        }
        let asks_for_task = exchange == Exchange::CallTool && params.raw("task").is_some();
        let is_about_task = asks_for_task || exchange.is_about_tasks();
        if asks_for_task && self.protocol.generation == Generation::New {
            params.remove("task");
        }
        match (self.protocol.generation, caller.is_some_and(|it| it.options.stateless)) {
            (Generation::Old, true) if is_about_task => {
                Box::pin(tasks::with_old_server(self, exchange, params, caller)).await
            }
            (Generation::New, false) if is_about_task => {
                Box::pin(tasks::with_new_server(self, exchange, params, caller)).await
            }
            _ => self.send(exchange, params, caller).await,
        }
    }

    /// Sends a request whose tasks, if it has any, are in the form of this session's generation.
    pub(super) async fn send(
        &self,
        exchange: Exchange,
        params: Object<'_>,
        caller: Option<&Caller>,
    ) -> Result<Bytes, Failure> {
        match (self.protocol.generation, exchange) {
            (_, Exchange::Watch) => Err(jsonrpc::method_not_found(exchange.method()).into()),
            (Generation::Old, _) => {
                if let Some(level) = caller.and_then(|caller| caller.options.log)
                    && self.level.get().is_none_or(|current| level < current)
                {
                    Box::pin(self.set_level(level)).await;
                }
                self.transport.request(&self.protocol, exchange.method(), params, caller).await
            }
            (Generation::New, Exchange::Subscribe) => self.subscribe(&uri(&params)?).await,
            (Generation::New, Exchange::Unsubscribe) => {
                self.subscriptions.borrow_mut().remove(&uri(&params)?);
                Ok("{}".into())
            }
            (Generation::New, _) => Box::pin(self.in_rounds(exchange, params, caller)).await,
        }
    }

    /// A program that speaks both generations often has tools that can ask questions in only one of
    /// them, so each caller is served in the caller's generation. That needs HTTP, since on stdio
    /// the first message fixes the generation. The program must also support the last old version.
    fn needs_second_session(&self, exchange: Exchange, caller: Option<&Caller>) -> bool {
        matches!(self.transport, Transport::Http(_))
            && self.protocol.version.as_deref() == Some(OLD_VERSION)
            && match exchange {
                Exchange::Subscribe | Exchange::Unsubscribe => !self.offers_updates,
                _ => caller.is_some_and(|caller| caller.options.stateless),
            }
    }

    fn second_session(&self) -> SecondSession {
        let negotiate =
            || handshake::second_session(self.transport.clone(), self.inbox.clone()).boxed_local();
        self.second_session.get_or_init(|| negotiate().shared()).clone()
    }

    /// Answers without asking the program, where it lacks the capability. Version 2024-11-05 has
    /// completion but no capability for it.
    fn local_answer(&self, exchange: Exchange) -> Option<Bytes> {
        let (capability, empty) = match exchange {
            Exchange::Describe => return Some(self.description.clone()),
            Exchange::ListTools => ("tools", r#"{"tools":[]}"#),
            Exchange::ListResources => ("resources", r#"{"resources":[]}"#),
            Exchange::ListTemplates => ("resources", r#"{"resourceTemplates":[]}"#),
            Exchange::ListPrompts => ("prompts", r#"{"prompts":[]}"#),
            Exchange::Complete if self.protocol.version.as_deref() != Some("2024-11-05") => {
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
            let set = self.transport.request(&self.protocol, "logging/setLevel", params, None);
            timeout(SETTING_TIMEOUT, set).await.ok();
        }
    }

    async fn subscribe(&self, uri: &str) -> Result<Bytes, Failure> {
        if !self.offers_updates {
            return Err(jsonrpc::method_not_found(Exchange::Subscribe.method()).into());
        }
        if !self.subscriptions.borrow().contains_key(uri) {
            let filter = Object::default().with("resourceSubscriptions", &[uri]);
            let stream = listen(self.transport.clone(), self.protocol.clone(), filter);
            self.subscriptions.borrow_mut().insert(uri.into(), stream);
            timeout(SETTING_TIMEOUT, self.inbox.subscribed()).await.ok();
        }
        Ok("{}".into())
    }

    /// Sends a request to a new server, and again with the caller's answers while it requires input.
    async fn in_rounds(
        &self,
        exchange: Exchange,
        mut params: Object<'_>,
        caller: Option<&Caller>,
    ) -> Result<Bytes, Failure> {
        for round in 0..MAX_ROUNDS {
            let sent =
                self.transport.request(&self.protocol, exchange.method(), params.clone(), caller);
            let result = sent.await.map_err(|failure| match failure {
                // The program has seen the request, so it must not be retried elsewhere.
                Failure::Undelivered(why) if round > 0 => Failure::Lost(why),
                failure => failure,
            })?;
            let result = jsonrpc::result(&result)?;
            if result.get("resultType") != Some(INPUT_REQUIRED) {
                let takes_tasks = caller.is_some_and(|it| it.options.capabilities.has_tasks());
                return Ok(generation::to_old_result(result, exchange, takes_tasks)?.to_bytes());
            }
            params.remove("inputResponses");
            params.remove("requestState");
            if let Some(state) = result.raw("requestState") {
                params.set("requestState", state);
            }
            match result.object("inputRequests").filter(|requests| !requests.is_empty()) {
                Some(requests) => {
                    params.set("inputResponses", &self.ask(caller, requests).await?);
                }
                None => sleep(RETRY_PAUSE).await,
            }
        }
        let why = format_args!("the server still wanted input after {MAX_ROUNDS} rounds");
        Err(McpError::internal(why).into())
    }

    pub(super) fn is_old(&self) -> bool {
        self.protocol.generation == Generation::Old
    }

    pub(super) async fn announce_roots(&self) {
        let line = jsonrpc::encode_notification(notice::ROOTS_CHANGED, &Object::default());
        self.transport.notify(&self.protocol, line).await;
    }

    /// Waits until an old server has read all that was sent to it.
    pub(super) async fn ping(&self) {
        let ping = self.transport.request(&self.protocol, "ping", Object::default(), None);
        timeout(SETTING_TIMEOUT, ping).await.ok();
    }

    /// The results of a new server's `inputRequests`. With a fixed root, `roots/list` is answered
    /// here and the caller is not asked.
    pub(super) async fn ask(
        &self,
        caller: Option<&Caller>,
        requests: Object<'_>,
    ) -> Result<Box<RawValue>, McpError> {
        let (mut results, mut rest) = (Object::default(), requests.clone());
        if let Some(fixed) = self.inbox.roots().fixed() {
            for (key, request) in requests.members() {
                if notice::method(request.get().as_bytes()).as_deref() == Some(roots::LIST) {
                    results.set(&key, &jsonrpc::result(fixed)?.to_raw());
                    rest.remove(&key);
                }
            }
        }
        if !rest.is_empty() {
            let incapable = Caller::incapable();
            let answer = caller.unwrap_or(&incapable).ask(&rest.to_bytes()).await?;
            jsonrpc::result(&answer)?.members().for_each(|(key, result)| results.set(&key, result));
        }
        Ok(results.to_raw())
    }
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

/// Keeps a notification stream open until the guard is dropped, if the session needs such a stream
/// and the program offers one.
fn listen(transport: Transport, protocol: Protocol, filter: Object<'static>) -> DropGuard {
    let listener = async move {
        loop {
            let ended = match (protocol.generation, &transport) {
                (Generation::Old, Transport::Http(http)) => http.listen(&protocol).await,
                (Generation::New, _) if !filter.is_empty() => {
                    let params = Object::default().with("notifications", &filter.to_raw());
                    transport.request(&protocol, LISTEN, params, None).await.map(drop)
                }
                _ => return,
            };
            match ended {
                Ok(()) | Err(Failure::Lost(_)) => sleep(REOPEN_PAUSE).await,
                Err(_) => return,
            }
        }
    };
    let listening = CancellationToken::new();
    tokio::task::spawn_local(listening.clone().run_until_cancelled_owned(listener));
    listening.drop_guard()
}
