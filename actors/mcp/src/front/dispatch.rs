//! What a request gets, whichever transport it came on.

use std::future::ready;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use serde_json::{Map, Value, json};

use super::notifications;
use crate::Server;
use crate::generation::{self, Generation, LISTEN, LISTS, OLD_VERSION, VERSIONS, implementation};
use crate::jsonrpc::{self, Call, Id};
use crate::raw::Object;

/// The messages that answer a request, each a line. Dropping it cancels the request.
pub(super) enum Reply {
    One(LocalBoxFuture<'static, Bytes>),
    Subscription(LocalBoxStream<'static, Bytes>),
}

/// A request in the old generation's form, and the generation in which to answer it.
pub(super) struct Request<'a> {
    pub(super) id: &'a Id,
    pub(super) method: &'a str,
    pub(super) params: Object<'a>,
    pub(super) generation: Generation,
    /// `params` as they came, unless translating changed them.
    verbatim: Option<&'a Bytes>,
}

impl<'a> Request<'a> {
    pub(super) fn read(id: &'a Id, call: &'a Call) -> Result<Self, McpError> {
        let mut params = jsonrpc::params(&call.params)?;
        let introduced = generation::take_introduction(&mut params)?;
        Ok(Self {
            id,
            method: &call.method,
            params,
            generation: introduced.unwrap_or(Generation::Old),
            verbatim: introduced.is_none().then_some(&call.params),
        })
    }

    /// Only an exchange waits for the server. The error is that the method is unknown.
    pub(super) fn dispatch(self, server: &dyn Server) -> Result<Reply, McpError> {
        if let Some(exchange) = Exchange::of_method(self.method) {
            return Ok(Reply::One(self.relay(server, exchange)));
        }
        let result = match (self.method, self.generation) {
            ("initialize", _) => initialize(&self.params),
            ("server/discover", _) => discover(),
            ("ping", Generation::Old) => Object::default(),
            ("resources/templates/list", generation) => generation
                .shape_result(Object::default().with("resourceTemplates", &json!([])), true),
            (LISTEN, Generation::New) => {
                let stream = notifications::subscription(server, self.id.clone(), &self.params);
                return Ok(Reply::Subscription(stream));
            }
            (method, _) => return Err(jsonrpc::method_not_found(method)),
        };
        Ok(Reply::One(ready(jsonrpc::encode_result(self.id, &result)).boxed_local()))
    }

    fn relay(self, server: &dyn Server, exchange: Exchange) -> LocalBoxFuture<'static, Bytes> {
        let (id, generation) = (self.id.clone(), self.generation);
        let params = self.verbatim.cloned().unwrap_or_else(|| self.params.to_bytes());
        let answer = server.exchange(exchange, params);
        Box::pin(async move {
            let line = answer.await.and_then(|result| {
                let cacheable = exchange != Exchange::CallTool;
                let result = generation.shape_result(jsonrpc::result(&result)?, cacheable);
                Ok(jsonrpc::encode_result(&id, &result))
            });
            line.unwrap_or_else(|error| {
                jsonrpc::encode_error(Some(&id), &generation.shape_error(error))
            })
        })
    }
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

fn capabilities() -> Map<String, Value> {
    LISTS.iter().map(|list| (list.capability.into(), json!({ "listChanged": true }))).collect()
}
