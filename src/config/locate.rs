//! Finds the config file, and resolves the paths in it.

use std::path::{Path, PathBuf};
use std::{env, io};

use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;

use super::error::{Checked, ConfigError};
use super::node::Node;

/// The config's name in the working folder and in the user's config folder.
pub(crate) const FILE_NAME: &str = "purser.toml";

/// The state folder beside a config. In the working folder, it may hold the config too.
pub(crate) const STATE_FOLDER: &str = ".purser";

const SYSTEM_FOLDER: &str = "/etc/purser";

/// Where to look for the config file if the user did not name one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Search {
    /// The working folder, then the user's config folder, then the system's.
    Everywhere,
    /// For a command that editors run inside repositories that may be untrusted.
    SkipWorkingFolder,
}

/// The file that the user named, with `-c` or else `$PURSER_CONFIG`.
pub(crate) fn chosen(flag: Option<&Path>) -> Option<PathBuf> {
    let variable = || env::var_os("PURSER_CONFIG").filter(|path| !path.is_empty());
    flag.map(PathBuf::from).or_else(|| variable().map(PathBuf::from))
}

/// The config file to use.
pub(crate) fn locate(flag: Option<&Path>, search: Search) -> Result<PathBuf, ConfigError> {
    if let Some(path) = chosen(flag) {
        return Ok(path);
    }
    let here = (search != Search::SkipWorkingFolder).then(|| PathBuf::from("."));
    // The config in the state folder comes first, because an agent that works on the working folder
    // can write a `purser.toml` there.
    let hidden = Path::new(STATE_FOLDER).join(FILE_NAME);
    if here.is_some() && hidden.exists() {
        return Ok(hidden);
    }
    let users = Xdg::new().ok().map(user_folder);
    // Only root can reach the system service's state.
    let systems = rustix::process::geteuid().is_root().then(|| PathBuf::from(SYSTEM_FOLDER));
    let folders: Vec<_> = [here, users, systems].into_iter().flatten().collect();
    // A broken link counts, so that it is reported and another config is not used in its place.
    let mut files = folders.iter().map(|folder| folder.join(FILE_NAME));
    files.find(|file| file.symlink_metadata().is_ok()).ok_or_else(|| {
        let folders: Vec<_> = folders.iter().map(|path| format!("{}/", path.display())).collect();
        ConfigError::NotFound { searched: folders.join(" or ") }
    })
}

/// Where the user's own config is, or would be.
pub(crate) fn users() -> Option<PathBuf> {
    Xdg::new().ok().map(|xdg| user_folder(xdg).join(FILE_NAME))
}

fn user_folder(xdg: Xdg) -> PathBuf {
    xdg.config_dir().join("purser")
}

/// Where a config file is. The folder is canonical, so every path to the file gives the same state
/// folder.
#[derive(Debug)]
pub(super) struct Location {
    pub(super) file: PathBuf,
    folder: PathBuf,
}

impl Location {
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let (folder, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
        let folder = folder.canonicalize()?;
        Ok(Self { file: folder.join(name), folder })
    }

    /// The absolute form of `path`, which `node` holds.
    pub(super) fn resolve(&self, node: &Node, path: &str) -> Checked<PathBuf> {
        let unexpanded = |cause| node.problem(cause, "write the path out in full");
        let absolute = match Path::new(path).strip_prefix("~") {
            Ok(rest) => {
                env::home_dir().ok_or_else(|| unexpanded("there is no home folder"))?.join(rest)
            }
            Err(_) if path.is_empty() => return Err(unexpanded("the path is empty")),
            Err(_) if path.starts_with(['~', '$']) => {
                return Err(unexpanded("only `~/` is expanded in a path"));
            }
            Err(_) => self.folder.join(path),
        };
        Ok(absolute.components().collect())
    }

    pub(super) fn default_state_dir(&self) -> PathBuf {
        let is_the_users = |xdg: &Xdg| {
            Self::of(&user_folder(xdg.clone()).join(FILE_NAME)).is_ok_and(|it| it.file == self.file)
        };
        match Xdg::new().ok().filter(is_the_users).and_then(|xdg| xdg.state_dir()) {
            Some(state) => state.join("purser"),
            None => self.folder.join(STATE_FOLDER),
        }
    }
}
