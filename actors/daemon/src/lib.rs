//! Decides what runs, and with which secrets.

pub mod config;
pub mod journal;
