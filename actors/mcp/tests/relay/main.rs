//! The relay against rmcp, an independent peer, and against peers that send raw bytes.
#![cfg(test)]

mod client_http;
mod client_stdio;
mod front_http;
mod front_stdio;
mod remote;
mod rmcp_client;
mod rmcp_server;
mod support;
