//! The MCP relay that the proxy and the daemon share.
//!
//! It reads only the JSON-RPC envelope and keeps bodies as raw bytes, so members that it does not
//! know survive.
//!
//! ```text
//! an MCP client ──► front ──► Server ──► client ──► an MCP server
//!                             │    ▲
//!                             remote: the five channels of a scope
//! ```
//!
//! A [`front`] and a [`client`] each speak both generations of MCP, and translate at the edge.
//! Everything here stays on one thread, and needs a tokio `LocalSet`, which an actix arbiter has.

pub mod client;
pub mod front;
mod generation;
mod headers;
mod jsonrpc;
mod lines;
pub mod raw;
pub mod remote;
mod server;
pub mod sse;

pub use server::Server;
