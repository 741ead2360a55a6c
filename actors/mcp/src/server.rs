//! The interface that fronts call and that clients implement.

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use purser_wire::payload::mcp::Answer;
use purser_wire::tags::Exchange;

use crate::{Caller, Quota};

/// An MCP request without its JSON-RPC envelope.
#[derive(Clone)]
pub struct Request {
    /// The method.
    pub exchange: Exchange,
    /// JSON, `null` if there are none.
    pub params: Bytes,
    /// Receives notifications and questions before the answer. `None` if only the answer is wanted.
    pub caller: Option<Caller>,
}

impl Request {
    /// A request that wants only its answer.
    pub fn plain(exchange: Exchange, params: Bytes) -> Self {
        Self { exchange, params, caller: None }
    }
}

/// An MCP server without the handshake and the JSON-RPC envelopes. Types are those of MCP 2025-11-25.
pub trait Server {
    /// Makes one request. Dropping the future cancels it.
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer>;

    /// From now on, the notifications that belong to no request, each as `{"method","params"?}`.
    fn notifications(&self) -> LocalBoxStream<'static, Bytes>;

    /// The memory that its clients' requests and unread answers may take.
    fn quota(&self) -> Quota {
        Quota::default()
    }

    /// Called when an old client on stdio that has roots is ready, and when its roots change. `ask`
    /// sends the client `roots/list`.
    fn roots_changed(&self, _ask: &dyn Fn() -> LocalBoxFuture<'static, Answer>) {}

    /// A [plain](Request::plain) request.
    fn exchange(&self, exchange: Exchange, params: Bytes) -> LocalBoxFuture<'static, Answer> {
        self.request(Request::plain(exchange, params))
    }
}
