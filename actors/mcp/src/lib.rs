//! The MCP relay that the proxy and the daemon share.
//!
//! It reads only the JSON-RPC envelope and keeps bodies as raw bytes, so members that it does not
//! know survive.
//!
//! ```text
//! an MCP client ──► front ──► Server ──► client ──► an MCP server
//!                             │    ▲
//!                             remote: the MCP channels of a scope
//! ```
//!
//! A [`front`] and a [`client`] each speak both generations of MCP: the old one (up to 2025-11-25,
//! with `initialize`) and the new one (2026-07-28, stateless). Between them, messages have the old form.
//! Everything here stays on one thread, and needs a tokio `LocalSet`, which an actix arbiter has.

pub mod client;
mod dialogue;
pub mod front;
mod generation;
pub mod headers;
mod jsonrpc;
mod lines;
pub mod notice;
mod param_headers;
mod quota;
pub mod raw;
pub mod remote;
mod server;
pub mod sse;
pub mod surrogates;
pub mod task;

pub use dialogue::{
    CallOptions, Caller, Capabilities, Dialogue, Event, Level, Question, Questions,
};
pub use quota::{ChargedAnswer, Quota};
pub use server::{Request, Server};
