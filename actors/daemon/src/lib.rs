//! Decides what runs, and with which secrets.
//!
//! ```text
//!   api, gateway ──► Agent ──► Run ──► provider
//!        │             │        ▲ │
//!        │        Supervisor    │ └──► Vault ──► store
//!        │             │        │
//!        └─────────► Tool ──────┘
//! ```
//!
//! Every actor runs on one thread. Each is a shell around a state machine that is tested without it.

mod account;
mod agent;
pub mod api;
mod bindings;
mod blueprint;
pub mod config;
mod daemon;
mod database;
mod deadline;
mod declared;
mod fault;
mod gateway;
pub mod journal;
mod lifecycle;
mod load;
mod monitor;
mod mounts;
mod plan;
mod provider;
pub mod rules;
mod run;
mod state;
mod store;
mod supervisor;
mod tally;
mod template;
mod tool;
mod toolbox;
mod vault;

pub use daemon::shutdown::Shutdown;
pub use daemon::{Daemon, DaemonError, Reread, Wiring};
pub use database::PrivateData;
pub use provider::{Dial, PullObserver};
pub use state::State;
pub use store::{FolderLock, Snapshot, StoreError};
