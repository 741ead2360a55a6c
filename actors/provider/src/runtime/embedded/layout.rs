//! The runtime's part of the state folder.
//!
//! ```text
//! runtime/                 made anew at each start
//! volumes/IDENTITY/NAME/   the named volumes
//! exposed/                 a link to each host folder that a container could ever write to
//! ```

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::cgroup::Cgroups;
use super::error::{Doing, Error};

/// The canonical path of the state folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Layout(PathBuf);

impl Layout {
    pub(super) fn at(state: &Path) -> Result<Self, Error> {
        private_folder(state)
            .and_then(|()| state.canonicalize())
            .map(Self)
            .doing(format_args!("open the state folder {state:?}"))
    }

    pub(super) fn state(&self) -> &Path {
        &self.0
    }

    /// For whatever need not outlive the daemon.
    pub(super) fn scratch(&self) -> PathBuf {
        self.0.join("runtime")
    }

    pub(super) fn proxy(&self) -> PathBuf {
        self.scratch().join("proxy")
    }

    pub(super) fn host_layer(&self) -> PathBuf {
        self.scratch().join("host")
    }

    /// An empty folder, which each launcher mounts over in its own namespace.
    pub(super) fn stage(&self) -> PathBuf {
        self.scratch().join("stage")
    }

    pub(super) fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    /// The folder of one named volume.
    pub(super) fn volume(&self, identity: &str, name: &str) -> PathBuf {
        self.volumes().join(identity).join(name)
    }

    /// Where named volumes are filled, before they are renamed into place, and where they are erased.
    pub(super) fn unfinished_volumes(&self) -> PathBuf {
        self.volumes().join(".unfinished")
    }

    fn exposed(&self) -> PathBuf {
        self.0.join("exposed")
    }

    fn cgroups(&self) -> PathBuf {
        self.scratch().join("cgroups.json")
    }

    /// Where the last daemon of this folder kept its cgroups.
    pub(super) fn recorded_cgroups(&self) -> Option<Cgroups> {
        serde_json::from_slice(&fs::read(self.cgroups()).ok()?).ok()
    }

    /// Replaces what the last daemon left.
    pub(super) fn renew(&self, proxy: &[u8], cgroups: &Cgroups) -> Result<(), Error> {
        let renew = || {
            unless(ErrorKind::NotFound, fs::remove_dir_all(self.scratch()))?;
            unless(ErrorKind::NotFound, super::volumes::erase(&self.unfinished_volumes()))?;
            for folder in [self.stage(), self.unfinished_volumes(), self.exposed()] {
                private_folder(&folder)?;
            }
            fs::write(self.cgroups(), serde_json::to_vec(cgroups)?)?;
            fs::write(self.proxy(), proxy)?;
            fs::set_permissions(self.proxy(), Permissions::from_mode(0o555))
        };
        renew().doing(format_args!("prepare {:?}", self.scratch()))
    }

    /// Records permanently that a container can write to the host's `folder`.
    pub(super) fn expose(&self, folder: &Path) -> io::Result<()> {
        unless(ErrorKind::AlreadyExists, symlink(folder, self.exposed().join(fingerprint(folder))))
    }

    /// Whether a container could ever have written the entry at the canonical `path`.
    pub(super) fn was_exposed(&self, path: &Path) -> bool {
        let is_exposed = |folder| self.exposed().join(fingerprint(folder)).is_symlink();
        path.starts_with(self.volumes()) || path.ancestors().skip(1).any(is_exposed)
    }
}

/// A short name that stands for `path`.
pub(super) fn fingerprint(path: &Path) -> String {
    hex::encode(&Sha256::digest(path.as_os_str().as_bytes())[..8])
}

pub(super) fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Treats one kind of error as success.
pub(super) fn unless(
    harmless: ErrorKind,
    result: Result<(), impl Into<io::Error>>,
) -> io::Result<()> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == harmless => Ok(()),
        result => result,
    }
}
