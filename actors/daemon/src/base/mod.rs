//! The config, the store and the journal. Nothing here knows of an actor.

pub mod config;
pub(crate) mod deadline;
pub(crate) mod job;
pub mod journal;
pub(crate) mod observation;
pub(crate) mod store;
pub(crate) mod template;
