//! Offers a [`Server`](crate::Server) to MCP clients of either generation.

mod dispatch;
mod http;
mod in_flight;
mod listen;
mod notifications;
mod param_headers;
mod parked;
mod reply;
mod response;
mod session;
mod sessions;
mod stdio;

pub use self::http::{HttpFront, read_body};
pub use self::listen::{
    Connection, accept_with_tokens, listen, mark_authenticated, names_loopback,
};
pub use self::response::{Body, SendBody, refusal};
pub use self::stdio::serve_stdio;
