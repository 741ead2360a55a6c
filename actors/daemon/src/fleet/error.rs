//! Why the daemon cannot start, take a new config, or end cleanly.

use std::io;
use std::net::SocketAddr;

use crate::base::config::VaultKey;

#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    /// The HTTP address is in use, or is not an address of this machine.
    #[error("cannot listen on {0}: {1}; set another `listen` in the config")]
    Listen(SocketAddr, io::Error),
    #[error("cannot create the control socket in the state folder: {0}")]
    ControlSocket(io::Error),
    /// The changed file does not load.
    #[error("{0}")]
    Config(String),
    #[error(
        "`{0}` cannot change while the daemon runs, so nothing was reloaded; undo that change or restart `purser up`"
    )]
    NeedsRestart(&'static str),
    #[error("the daemon is shutting down")]
    ShuttingDown,
    #[error(
        "the daemon was forced to exit, and the rotation of `{}` is lost because the state folder's disk refused it; log in again, and store the login with `purser vault set`",
        .0.join("`, `")
    )]
    Unsaved(Vec<VaultKey>),
}
