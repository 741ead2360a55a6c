//! One container's life, as the daemon sees it: registration, feeds, work and the stop.
//!
//! The [`launcher`] starts a run and returns its handle, a [`Run`]. The rules are in [`machine`], and
//! the actor carries them out.

mod actor;
pub(crate) mod fault;
mod handle;
pub(crate) mod launcher;
pub mod machine;
pub(crate) mod mounts;
mod output;
mod registration;
mod secrets;
mod services;
mod status;
mod work;

pub(crate) use self::handle::{Hold, Pending, Run};
pub(crate) use self::machine::{DRAIN, Outcome};
pub(crate) use self::status::RunStatus;
pub(crate) use self::work::{Fragment, Progress, Work, is_error};
