//! Offers a [`Server`](crate::Server) to MCP clients of either generation.

mod dispatch;
mod http;
mod in_flight;
mod listen;
mod notifications;
mod response;
mod stdio;

pub use self::http::serve_http;
pub use self::listen::{listen, names_loopback};
pub use self::response::{Body, refusal};
pub use self::stdio::serve_stdio;
