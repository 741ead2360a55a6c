//! Images from each source, through the endpoints, to the root that a runtime is given.
#![cfg(test)]

mod harness;
mod layout;
mod local;
mod registry;
mod supplied;
