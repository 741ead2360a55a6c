//! The MCP relay that the proxy and the daemon share.
//!
//! It reads only the JSON-RPC envelope and keeps bodies as raw bytes, so members that it does not
//! know survive.

mod server;

pub use server::Server;
