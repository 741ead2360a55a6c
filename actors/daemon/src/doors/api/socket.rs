//! The control socket: a Unix socket in the state folder that only its owner can open.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tokio::net::{UnixListener, UnixStream};

const NAME: &str = "control.sock";

pub(crate) struct ControlSocket(PathBuf);

impl ControlSocket {
    /// The caller holds the state folder's lock, so any socket that is already there is stale.
    pub(crate) fn bind(state_dir: &Path) -> io::Result<(Self, UnixListener)> {
        let folder = File::open(state_dir)?;
        // Bind under a temporary name, so that no client can connect before the mode is set.
        let unready = short_path(&folder, "control.new");
        fs::remove_file(&unready).ok();
        let listener = UnixListener::bind(&unready)?;
        fs::set_permissions(&unready, Permissions::from_mode(0o600))?;
        fs::rename(&unready, state_dir.join(NAME))?;
        Ok((Self(state_dir.join(NAME)), listener))
    }

    pub(super) async fn connect(state_dir: &Path) -> io::Result<UnixStream> {
        let folder = File::open(state_dir)?;
        UnixStream::connect(short_path(&folder, NAME)).await
    }

    pub(super) fn exists(state_dir: &Path) -> bool {
        state_dir.join(NAME).exists()
    }

    pub(crate) fn remove(&self) {
        fs::remove_file(&self.0).ok();
    }
}

/// A socket's address holds only 107 bytes, and a state folder's path can be longer.
fn short_path(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}
