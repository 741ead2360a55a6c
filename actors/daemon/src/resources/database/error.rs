//! Database errors, and the part of each that a container may see.

use std::io;
use std::path::PathBuf;

use bytes::Bytes;
use purser_wire::payload::Failure;

use super::handshake;
use super::private::OLDEST_VERSION;
use crate::base::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum DatabaseError {
    #[error(transparent)]
    Start(#[from] StartError),
    #[error(
        "cannot reach the database server: {0}; see `purser logs`, and `[database] url` if you have set it"
    )]
    Unreachable(#[from] io::Error),
    #[error("cannot log in to the database server: {0}")]
    Login(String),
    #[error("the database server says: {}", .0.field(b'M'))]
    Refused(Refusal),
    #[error("cannot copy the databases: {0}; correct that, or back up while the daemon is down")]
    Copy(String),
    #[error(
        "there is no database scope {0:?}; one is made at its first connection, and `purser db ls` lists them"
    )]
    Missing(String),
    #[error("its sessions were ended twice for growing it too far, and {0}")]
    Overfull(String),
    #[error("it has its {0} sessions already; close some, or raise `[database] connections`")]
    TooManySessions(u32),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Why the private server is not running.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error(
        "Purser found no PostgreSQL server, version {OLDEST_VERSION} or later; on its machine, install the package `postgresql` (`postgresql-server` on Fedora), or set `programs` or `url` under `[database]`"
    )]
    NotInstalled,
    #[error(
        "the databases in {} need PostgreSQL {version}; install that version, or name its folder in `[database] programs`",
        data.display()
    )]
    OtherVersion { data: PathBuf, version: u32 },
    #[error("cannot start the private database server: {0}")]
    Failed(String),
    #[error("the daemon is shutting down")]
    ShuttingDown,
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// The body of a server's ErrorResponse.
#[derive(Debug)]
pub(crate) struct Refusal(pub(super) Bytes);

impl Refusal {
    fn field(&self, tag: u8) -> String {
        let text = self.0.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(&[tag]));
        String::from_utf8_lossy(text.unwrap_or_default()).into()
    }

    /// Whether the role's own limit on connections caused it, and not the server's.
    pub(super) fn is_past_connections_of(&self, role: &str) -> bool {
        self.is(TOO_MANY_CONNECTIONS) && self.field(b'M').contains(role)
    }

    /// Whether its SQLSTATE is this one, or of this class.
    fn is(&self, code: &str) -> bool {
        self.field(b'C').starts_with(code)
    }
}

const CONNECTION_FAILURE: &str = "08006";
const INVALID_AUTHORIZATION: &str = "28";
const NO_SUCH_DATABASE: &str = "3D000";
pub(super) const DISK_FULL: &str = "53100";
const TOO_MANY_CONNECTIONS: &str = "53300";
const CANNOT_CONNECT_NOW: &str = "57P03";

impl DatabaseError {
    /// Whether this error is expected from a server that is still starting.
    pub(super) fn is_too_early(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
        match self {
            Self::Refused(refusal) => refusal.is(CANNOT_CONNECT_NOW),
            Self::Unreachable(error) => {
                matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | BrokenPipe)
            }
            _ => false,
        }
    }

    /// Whether this error suggests that the scope's role or database was changed or dropped.
    pub(super) fn is_stale_login(&self) -> bool {
        match self {
            Self::Refused(why) => why.is(INVALID_AUTHORIZATION) || why.is(NO_SUCH_DATABASE),
            other => matches!(other, Self::Login(_)),
        }
    }

    /// The error packet for a container. It omits the operator's paths, hosts and user names.
    pub(super) fn for_container(&self) -> Bytes {
        let refused =
            |code| handshake::fatal(code, &format!("Purser refuses this database: {self}"));
        let message = match self {
            Self::Overfull(_) => return refused(DISK_FULL),
            Self::TooManySessions(_) => return refused(TOO_MANY_CONNECTIONS),
            Self::Start(StartError::NotInstalled | StartError::ShuttingDown) => self.to_string(),
            _ => "Purser cannot provide the database; `purser logs` says why".to_owned(),
        };
        handshake::fatal(CONNECTION_FAILURE, &message)
    }
}

impl From<DatabaseError> for Failure {
    fn from(error: DatabaseError) -> Self {
        let is_missing = matches!(error, DatabaseError::Missing(_));
        Self::new(if is_missing { "missing" } else { "database" }, error)
    }
}
