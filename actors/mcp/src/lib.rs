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
//! A [`front`] and a [`client`] each speak both generations of MCP, and translate at the edge.
//! Everything here stays on one thread, and needs a tokio `LocalSet`, which an actix arbiter has.

pub mod client;
mod dialogue;
pub mod front;
mod generation;
mod headers;
mod jsonrpc;
mod lines;
mod mirror;
pub mod notice;
mod quota;
pub mod raw;
pub mod remote;
mod server;
pub mod sse;

pub use dialogue::{Abilities, Caller, Dialogue, Level, Question, Questions, Turn, Wishes};
pub use quota::{ChargedAnswer, Quota};
pub use server::{Request, Server};
