//! The two ends of `purser cp`, which exchange a tar archive. One runs in the command line, and the
//! other in the container. Both block.

mod pack;
#[cfg(test)]
mod tests;
mod unpack;

use std::io;
use std::path::{Path, PathBuf};

pub use self::pack::pack;
pub use self::unpack::unpack;

const BUFFER: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("cannot {action} {path:?}: {error}")]
    Io { action: &'static str, path: PathBuf, error: io::Error },
    #[error("the archive is cut short or damaged: {0}")]
    Archive(#[from] io::Error),
    #[error("the archive has {0:?}, which is outside what is being copied")]
    Outside(PathBuf),
    #[error("cannot put a folder in place of the file {0:?}; name a folder, or a new path")]
    FolderOverFile(PathBuf),
    #[error("cannot put a file in place of the link {0:?}; name the file that it points to")]
    OverLink(PathBuf),
    #[error("there is no folder {0:?}; make it first")]
    NoFolder(PathBuf),
}

/// The note about a file that [`pack`] did not copy.
pub fn left_out(path: &Path) -> String {
    format!("left out {path:?}, which is a socket, a pipe or a device")
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> CopyError {
    move |error| CopyError::Io { action, path: path.to_owned(), error }
}

/// The name that a copy of `source` gets in a folder. It is `.` for `FOLDER/.`, which stands for
/// that folder's contents.
fn name_of(source: &Path) -> &Path {
    let is_contents = source.as_os_str().as_encoded_bytes().ends_with(b"/.");
    Path::new(source.file_name().filter(|_| !is_contents).unwrap_or(".".as_ref()))
}
