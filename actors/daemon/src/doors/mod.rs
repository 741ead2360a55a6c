//! How the outside reaches the daemon. These modules translate requests, and decide nothing.

pub mod api;
mod first_request;
pub(crate) mod gateway;
pub(crate) mod http;
mod jobs;
mod monitor;
mod rows;
