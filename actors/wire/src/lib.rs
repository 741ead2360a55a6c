//! Frames, scopes and channels, and the payloads that they carry.
//!
//! A [`Link`] carries [`Frame`]s. A [`Client`] opens scopes on it and a [`Server`] answers them.
//! Either end of a [`Scope`] opens channels, and only the other end answers and finishes them.
//!
//! Everything that arrives on a scope is delivered in the order in which it was sent, as one stream
//! of [`Event`]s. Dropping the handle of a scope or a channel closes it.
//!
//! The actors run on the current actix arbiter. This crate depends on neither the daemon, the
//! provider nor the proxy.

mod allocator;
mod budget;
mod connection;
mod duplex;
mod frame;
mod link;
mod outbox;
pub mod payload;
pub mod pem;
pub mod ports;
mod scope;
pub mod storage;
mod stream;
pub mod tags;
mod unauthenticated;

pub use allocator::Allocator;
pub use budget::{Budget, Charge, NoRoom, Share, holding};
pub use connection::{Client, Request, Server};
pub use duplex::{Dialer, Duplex, Inflow, Tap, connection_id};
pub use frame::{Frame, FrameType, MAX_MESSAGE, MAX_PAYLOAD};
pub use link::{
    AuthorizationError, LOST_LINK_SILENCE, Link, MAX_CREDENTIAL, Spin, trim_credential,
    websocket_config, websocket_fragments,
};
pub use scope::{
    ChannelId, Event, Events, Incoming, IncomingId, MAX_CHANNELS, Replies, Responder, Scope,
    Signal, Unanswered, next_free,
};
pub use stream::{Reader, Writer, split};
pub use unauthenticated::{Admission, Unauthenticated};
