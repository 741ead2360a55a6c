//! The channel that takes a browser's redirect to a program that signs in by itself.

use serde::{Deserialize, Serialize};

/// The request of [`Redirect`](crate::tags::Channel::Redirect): a GET on the container's loopback.
/// It has no `Debug`, since `target` holds an authorization code.
#[derive(Serialize, Deserialize)]
pub struct Redirect {
    pub port: u16,
    /// The `Host` header.
    pub host: String,
    /// The path and the query.
    pub target: String,
}
