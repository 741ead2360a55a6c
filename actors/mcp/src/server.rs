//! What stands between a front and a client: the five MCP channels, as a trait.

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use purser_wire::payload::mcp::Answer;
use purser_wire::tags::Exchange;

/// An MCP server with its handshake and envelopes taken off. Types are those of MCP 2025-11-25.
pub trait Server {
    /// One exchange. `params` is JSON, `null` if there are none. Dropping the future cancels it.
    fn exchange(&self, exchange: Exchange, params: Bytes) -> LocalBoxFuture<'static, Answer>;

    /// The server's notifications from now on, each as `{"method","params"?}`.
    fn notifications(&self) -> LocalBoxStream<'static, Bytes>;
}
