//! Answers a request, on either transport.

use std::future::ready;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::notifications;
use super::parked::RetryKey;
use super::reply::{AwaitingInput, Line, ReplyEncoder};
use super::session::Session;
use crate::generation::{self, Generation, LISTEN, OLD_VERSION, VERSIONS, implementation};
use crate::jsonrpc::{self, Call, Id};
use crate::raw::Object;
use crate::{CallOptions, Capabilities, Dialogue, Server, headers, task};

/// After this long, a handshake is answered without the server's instructions.
const DESCRIBE_WAIT: Duration = Duration::from_secs(3);

/// The messages that answer a request, each a line. Dropping it cancels the request.
pub(super) enum Reply {
    One(LocalBoxFuture<'static, Bytes>),
    Dialogue(LocalBoxStream<'static, Line>),
    Subscription(LocalBoxStream<'static, Bytes>),
}

/// What a transport knows of a client. A new client sends its capabilities and log level in each
/// request instead.
pub(super) struct Peer<'a> {
    pub(super) options: CallOptions,
    pub(super) session: &'a dyn Fn() -> Rc<Session>,
    /// Fires when the client can send no more.
    pub(super) input_closed: Option<&'a CancellationToken>,
    pub(super) awaiting: &'a AwaitingInput,
}

/// A request in the old generation's form, and the generation in which to answer it.
pub(super) struct Request<'a> {
    pub(super) id: &'a Id,
    pub(super) method: &'a str,
    pub(super) params: Object<'a>,
    pub(super) generation: Generation,
    client_options: CallOptions,
    /// `params` as they came, unless translating changed them.
    verbatim: Option<&'a Bytes>,
}

impl<'a> Request<'a> {
    pub(super) fn read(id: &'a Id, call: &'a Call) -> Result<Self, McpError> {
        let mut params = jsonrpc::params(&call.params)?;
        let client_meta = generation::take_client_meta(&mut params)?;
        let (generation, client_options) =
            client_meta.unwrap_or((Generation::Old, CallOptions::default()));
        let verbatim = client_meta.is_none().then_some(&call.params);
        Ok(Self { id, method: &call.method, params, generation, client_options, verbatim })
    }

    /// The client's capabilities, if this is an `initialize`.
    pub(super) fn capabilities(&self) -> Option<Capabilities> {
        let declared = || Capabilities::of(&self.params.object("capabilities").unwrap_or_default());
        // An old client gets a task only if its call asks for one, whatever extensions it declares.
        (self.method == "initialize").then(|| declared().with_tasks(false))
    }

    pub(super) fn dispatch(self, server: &dyn Server, peer: &Peer) -> Result<Reply, McpError> {
        if let Some(exchange) =
            Exchange::of_method(self.method).filter(|it| self.generation.has(*it))
        {
            return Ok(self.relay(server, exchange, peer));
        }
        let done = || ready(Ok(Object::default())).boxed_local();
        let result = match (self.method, self.generation) {
            ("initialize", Generation::Old) => describe(server, initialize(&self.params)),
            ("server/discover", _) => describe(server, discover()),
            ("ping", Generation::Old) => done(),
            ("logging/setLevel", Generation::Old) => {
                let level = self.param("level", "a `level` such as \"info\"")?;
                (peer.session)().level.set(Some(level));
                done()
            }
            ("resources/subscribe", Generation::Old) => {
                let subscribed = (peer.session)().subscribe(server, self.param("uri", "a `uri`")?);
                subscribed.map(|done| done.map(|()| Object::default())).boxed_local()
            }
            ("resources/unsubscribe", Generation::Old) => {
                (peer.session)().unsubscribe(&self.param::<String>("uri", "a `uri`")?);
                done()
            }
            (LISTEN, Generation::New) => {
                let stream = notifications::subscription(server, self.id.clone(), &self.params);
                return Ok(Reply::Subscription(stream));
            }
            (method, _) => return Err(jsonrpc::method_not_found(method)),
        };
        let id = self.id.clone();
        let line = result.map(move |result| match result {
            Ok(result) => jsonrpc::encode_result(&id, &result),
            Err(error) => jsonrpc::encode_error(Some(&id), &error),
        });
        Ok(Reply::One(line.boxed_local()))
    }

    fn param<T: serde::de::DeserializeOwned>(&self, name: &str, what: &str) -> Result<T, McpError> {
        let why = format_args!("`{}` needs {what}", self.method);
        self.params.get(name).ok_or_else(|| McpError::new(McpError::INVALID_PARAMS, why))
    }

    fn relay(mut self, server: &dyn Server, exchange: Exchange, peer: &Peer) -> Reply {
        let is_new = self.generation == Generation::New;
        let name = is_new.then(|| headers::name(self.method, &self.params)).flatten();
        let quota = server.quota();
        let encoder = ReplyEncoder {
            id: self.id.clone(),
            generation: self.generation,
            retry_key: RetryKey { client: peer.options.client, exchange, name },
            progress_token: self
                .params
                .object("_meta")
                .and_then(|it| Id::read(&it, "progressToken")),
            input_closed: peer.input_closed.cloned(),
            awaiting: peer.awaiting.clone(),
            share: quota.answers.clone(),
        };
        if is_new && let Some(state) = self.params.get("requestState") {
            let responses = self.params.object("inputResponses").unwrap_or_default();
            return Reply::Dialogue(encoder.resume(state, responses.to_bytes()));
        }
        if is_new && exchange.is_about_tasks() && !self.client_options.capabilities.has_tasks() {
            let refusal = encoder.answer(task::missing_extension().into());
            return Reply::Dialogue(stream::iter([refusal]).boxed_local());
        }
        if is_new {
            self.params.remove("task");
        }
        // A task belongs to one client, and only the options identify the client, so they must be sent.
        let is_about_task = exchange.is_about_tasks() || self.params.raw("task").is_some();
        let declared = if is_new { self.client_options } else { peer.options };
        let progress = encoder.progress_token.is_some();
        let options = CallOptions { client: peer.options.client, progress, ..declared };
        let params =
            self.verbatim.cloned().unwrap_or_else(|| quota.requests.count(self.params.to_bytes()));
        if (options.are_default() && !is_about_task) || exchange.is_listing() {
            let answer = server.exchange(exchange, params);
            let line = async move {
                encoder.answer_aside(quota.admit_answer(answer.await).await).await.into()
            };
            return Reply::One(line.boxed_local());
        }
        Reply::Dialogue(encoder.lines(Dialogue::start(server, exchange, params, Some(options))))
    }
}

/// Adds the server's instructions to the result of a handshake.
fn describe(
    server: &dyn Server,
    mut info: Object<'static>,
) -> LocalBoxFuture<'static, Result<Object<'static>, McpError>> {
    let description = timeout(DESCRIBE_WAIT, server.exchange(Exchange::Describe, "null".into()));
    Box::pin(async move {
        if let Ok(Ok(description)) = description.await
            && let Some(description) = Object::parse(&description)
            && let Some(instructions) = description.get::<String>("instructions")
        {
            info.set("instructions", &instructions);
        }
        Ok(info)
    })
}

fn initialize(params: &Object) -> Object<'static> {
    let asked = params.get::<&str>("protocolVersion");
    let version = asked.filter(|asked| Generation::of(asked) == Ok(Generation::Old));
    let (version, mut capabilities) = (version.unwrap_or(OLD_VERSION), capabilities());
    if version == OLD_VERSION {
        let requests = json!({ "tools": { "call": {} } });
        capabilities["tasks"] = json!({ "list": {}, "cancel": {}, "requests": requests });
    }
    Object::default()
        .with("protocolVersion", version)
        .with("capabilities", &capabilities)
        .with("serverInfo", &implementation())
}

fn discover() -> Object<'static> {
    let mut capabilities = capabilities();
    capabilities["extensions"] = json!({ task::EXTENSION: {} });
    let result = Object::default()
        .with("supportedVersions", &VERSIONS)
        .with("capabilities", &capabilities)
        .with("_meta", &json!({ "io.modelcontextprotocol/serverInfo": implementation() }));
    Generation::New.shape_result(result, true)
}

/// Offers every capability, since a tool that has it may be added while the client is connected.
fn capabilities() -> Value {
    json!({
        "tools": { "listChanged": true },
        "resources": { "listChanged": true, "subscribe": true },
        "prompts": { "listChanged": true },
        "completions": {},
        "logging": {},
    })
}
