//! The config, the store, the journal and the threads. Nothing here knows of any one actor.

pub mod config;
pub(crate) mod deadline;
pub(crate) mod job;
pub mod journal;
pub(crate) mod observation;
pub(crate) mod published;
pub(crate) mod store;
pub(crate) mod template;
pub(crate) mod threads;
