//! What a request gets, whichever transport it came on.

use std::future::ready;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::notifications;
use super::parked::Subject;
use super::session::Session;
use super::turns::{AwaitingInput, Line, Wording};
use crate::generation::{self, Generation, LISTEN, OLD_VERSION, VERSIONS, implementation};
use crate::jsonrpc::{self, Call, Id};
use crate::raw::Object;
use crate::{Abilities, Dialogue, Level, Server, Wishes, headers};

/// A handshake goes without instructions rather than wait longer for them.
const DESCRIBE_WAIT: Duration = Duration::from_secs(1);

/// The messages that answer a request, each a line. Dropping it cancels the request.
pub(super) enum Reply {
    One(LocalBoxFuture<'static, Bytes>),
    Dialogue(LocalBoxStream<'static, Line>),
    Subscription(LocalBoxStream<'static, Bytes>),
}

/// What a transport knows of a client. A new client says the rest in each request.
pub(super) struct Peer<'a> {
    pub(super) client: u64,
    pub(super) abilities: Abilities,
    pub(super) level: Option<Level>,
    pub(super) session: &'a dyn Fn() -> Rc<Session>,
    /// Fires when the client can send no more.
    pub(super) hung_up: Option<&'a CancellationToken>,
    pub(super) awaiting: &'a AwaitingInput,
}

/// A request in the old generation's form, and the generation in which to answer it.
pub(super) struct Request<'a> {
    pub(super) id: &'a Id,
    pub(super) method: &'a str,
    pub(super) params: Object<'a>,
    pub(super) generation: Generation,
    introduced: Wishes,
    /// `params` as they came, unless translating changed them.
    verbatim: Option<&'a Bytes>,
}

impl<'a> Request<'a> {
    pub(super) fn read(id: &'a Id, call: &'a Call) -> Result<Self, McpError> {
        let mut params = jsonrpc::params(&call.params)?;
        let introduction = generation::take_introduction(&mut params)?;
        let (generation, introduced) = introduction.unwrap_or((Generation::Old, Wishes::default()));
        let verbatim = introduction.is_none().then_some(&call.params);
        Ok(Self { id, method: &call.method, params, generation, introduced, verbatim })
    }

    /// What an `initialize` says that its client can be asked.
    pub(super) fn abilities(&self) -> Option<Abilities> {
        (self.method == "initialize")
            .then(|| Abilities::of(&self.params.object("capabilities").unwrap_or_default()))
    }

    pub(super) fn dispatch(self, server: &dyn Server, peer: &Peer) -> Result<Reply, McpError> {
        if let Some(exchange) = Exchange::of_method(self.method) {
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

    fn relay(self, server: &dyn Server, exchange: Exchange, peer: &Peer) -> Reply {
        let is_new = self.generation == Generation::New;
        let name = is_new.then(|| headers::name(self.method, &self.params)).flatten();
        let quota = server.quota();
        let wording = Wording {
            id: self.id.clone(),
            generation: self.generation,
            subject: Subject { client: peer.client, exchange, name },
            progress_token: self
                .params
                .object("_meta")
                .and_then(|it| Id::read(&it, "progressToken")),
            hung_up: peer.hung_up.cloned(),
            awaiting: peer.awaiting.clone(),
            share: quota.answers.clone(),
        };
        if is_new && let Some(state) = self.params.get("requestState") {
            let responses = self.params.object("inputResponses").unwrap_or_default();
            return Reply::Dialogue(wording.resume(state, responses.to_bytes()));
        }
        let declared = match self.generation {
            Generation::Old => {
                Wishes { abilities: peer.abilities, log: peer.level, ..Wishes::default() }
            }
            Generation::New => self.introduced,
        };
        let progress = wording.progress_token.is_some();
        let wishes = Wishes { client: peer.client, progress, ..declared };
        let params =
            self.verbatim.cloned().unwrap_or_else(|| quota.requests.count(self.params.to_bytes()));
        if wishes.are_none() || exchange.is_listing() {
            let answer = server.exchange(exchange, params);
            let line = async move { wording.answer(quota.admit_answer(answer.await).await).into() };
            return Reply::One(line.boxed_local());
        }
        Reply::Dialogue(wording.lines(Dialogue::start(server, exchange, params, Some(wishes))))
    }
}

/// Adds the server's instructions to a greeting.
fn describe(
    server: &dyn Server,
    mut greeting: Object<'static>,
) -> LocalBoxFuture<'static, Result<Object<'static>, McpError>> {
    let description = timeout(DESCRIBE_WAIT, server.exchange(Exchange::Describe, "null".into()));
    Box::pin(async move {
        if let Ok(Ok(description)) = description.await
            && let Some(description) = Object::parse(&description)
            && let Some(instructions) = description.get::<String>("instructions")
        {
            greeting.set("instructions", &instructions);
        }
        Ok(greeting)
    })
}

fn initialize(params: &Object) -> Object<'static> {
    let asked = params.get::<&str>("protocolVersion");
    let version = asked.filter(|asked| Generation::of(asked) == Ok(Generation::Old));
    Object::default()
        .with("protocolVersion", version.unwrap_or(OLD_VERSION))
        .with("capabilities", &capabilities())
        .with("serverInfo", &implementation())
}

fn discover() -> Object<'static> {
    let result = Object::default()
        .with("supportedVersions", &VERSIONS)
        .with("capabilities", &capabilities())
        .with("_meta", &json!({ "io.modelcontextprotocol/serverInfo": implementation() }));
    Generation::New.shape_result(result, true)
}

/// All of them, since a tool that has any one may be added while the client is connected.
fn capabilities() -> Value {
    json!({
        "tools": { "listChanged": true },
        "resources": { "listChanged": true, "subscribe": true },
        "prompts": { "listChanged": true },
        "completions": {},
        "logging": {},
    })
}
