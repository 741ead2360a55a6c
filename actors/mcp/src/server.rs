//! What stands between a front and a client.

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use purser_wire::payload::mcp::Answer;
use purser_wire::tags::Exchange;

use crate::{Caller, Quota};

/// An MCP request with its envelope taken off.
#[derive(Clone)]
pub struct Request {
    /// What is asked.
    pub exchange: Exchange,
    /// JSON, `null` if there are none.
    pub params: Bytes,
    /// Whom to tell or ask something before the answer. `None` wants only the answer.
    pub caller: Option<Caller>,
}

impl Request {
    /// A request that wants only its answer.
    pub fn plain(exchange: Exchange, params: Bytes) -> Self {
        Self { exchange, params, caller: None }
    }
}

/// An MCP server with its handshake and envelopes taken off. Types are those of MCP 2025-11-25.
pub trait Server {
    /// One exchange. Dropping the future cancels it.
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer>;

    /// From now on, the notifications that belong to no request, each as `{"method","params"?}`.
    fn notifications(&self) -> LocalBoxStream<'static, Bytes>;

    /// The memory that its clients' requests and unread answers may take.
    fn quota(&self) -> Quota {
        Quota::default()
    }

    /// A [plain](Request::plain) request.
    fn exchange(&self, exchange: Exchange, params: Bytes) -> LocalBoxFuture<'static, Answer> {
        self.request(Request::plain(exchange, params))
    }
}
