//! The provider's rules, seen from a client and a proxy that both send raw frames.
#![cfg(test)]

mod closing;
mod connect;
mod endpoints;
mod files;
mod halves;
mod harness;
mod registration;
mod relay;
mod start;
mod teardown;
