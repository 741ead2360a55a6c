//! Runs containers and relays their traffic without parsing it.
//!
//! A [`Provider`] answers the endpoints on each link that it is given. A run becomes a Container
//! actor, which gets its image from the store in [`images`] and its container from a
//! [`Runtime`](runtime::Runtime).

mod atomic_file;
mod cause;
mod connect;
mod container;
pub mod disk;
mod egress;
mod endpoints;
mod files;
mod identity;
pub mod images;
pub mod listener;
mod noted_owner;
mod running;
pub mod runtime;
mod usage;
mod volumes;

/// The provider's state machine, for the simulation that runs it with those of the other parties.
pub mod rules {
    pub use crate::container::lifecycle::{Action, DRAIN, GRACE, Input, Lifecycle, Question};
}

pub use self::endpoints::Provider;
pub use self::identity::Identity;
