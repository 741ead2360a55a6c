//! Why a path cannot be lent.

use std::io;
use std::path::PathBuf;

use purser_wire::payload::ContainerPath;

#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error(
        "{0:?} does not exist in the agent's container; correct the mount's `agent` path, or put \
         it in the image or a volume"
    )]
    Missing(PathBuf),
    #[error("{0:?} leads through a symbolic link; name the path that the link leads to")]
    Link(PathBuf),
    #[error("{0:?} is not a folder; to lend one file, add kind = \"file\"")]
    NotFolder(PathBuf),
    #[error("{0:?} is not a regular file; to lend a folder, remove `kind`")]
    NotFile(PathBuf),
    #[error("{0:?} lies in /proc, /sys or /dev, which are never lent")]
    System(PathBuf),
    #[error(
        "lending {path:?} would expose the secret in {secret}; keep that file elsewhere, or lend \
         a path that does not hold it"
    )]
    Secret { path: PathBuf, secret: ContainerPath },
    #[error("{0:?} cannot be opened: {1}")]
    Other(PathBuf, io::Error),
    #[error("no thread can be started to serve files: {0}; raise the agent's `pids`")]
    Thread(io::Error),
}
