//! Runs containers and relays their traffic unread.

pub mod runtime;
