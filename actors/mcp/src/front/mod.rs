//! Offers a [`Server`](crate::Server) to MCP clients of either generation.

mod dispatch;
mod http;
mod in_flight;
mod listen;
mod marks;
mod notifications;
mod parked;
mod response;
mod session;
mod sessions;
mod stdio;
mod turns;

pub use self::http::HttpFront;
pub use self::listen::{listen, listen_with_tokens, mark_authenticated, names_loopback};
pub use self::response::{Body, refusal};
pub use self::stdio::serve_stdio;
