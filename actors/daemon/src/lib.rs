//! The daemon decides what runs, and with which secrets. It has five layers:
//!
//! ```text
//!   doors      the API, the MCP gateway, metrics and health
//!   fleet      agents, service tools and the supervisor: what should run, and when
//!   run        one container's life, and the launcher that starts it
//!   resources  the vault, the broker, databases and providers
//!   base       the config, the store and the journal
//! ```
//!
//! A layer imports only from those below it, and no two modules of a layer import each other.
//! `tests/layers.rs` checks both. [`Daemon`] puts the layers together.
//!
//! The larger public futures are boxed. An `async fn` is compiled in the crate that awaits it, with
//! all that it awaits, and the command line's crate is optimised less.

mod base;
mod daemon;
mod doors;
mod fleet;
mod resources;
pub mod rules;
mod run;

pub use base::store::{FolderLock, Snapshot, StoreError};
pub use base::{config, journal};
pub use daemon::{Daemon, Wiring};
pub use doors::api;
pub use fleet::shutdown::Shutdown;
pub use fleet::state_folder::StateFolder;
pub use fleet::storage::OwnVolumes;
pub use fleet::{DaemonError, Reread};
pub use resources::broker::send_for_sign_in;
pub use resources::database::PrivateData;
pub use resources::provider::{Dial, PullObserver};
pub use resources::sign_in::{OAuthClient, StoredLogin};
