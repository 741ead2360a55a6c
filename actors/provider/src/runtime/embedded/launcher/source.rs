//! A file or folder of the host that a container is to see.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use rustix::fs::{CWD, ResolveFlags};
use rustix::io::Errno;

use super::guard::Guard;
use super::tree;
use crate::runtime::embedded::error::{Doing, Error};
use crate::runtime::embedded::message::LaunchRequest;

/// As many as the kernel follows in one path.
const MAX_LINKS: usize = 40;

/// A host path that has been checked and opened.
pub(super) struct Source {
    /// A canonical path.
    pub(super) path: PathBuf,
    pub(super) file: OwnedFd,
    pub(super) guard: Guard,
}

impl Source {
    pub(super) fn open(given: &Path, launch: &LaunchRequest) -> Result<Self, Error> {
        let action = format_args!("open {given:?}");
        let Resolution { links, end: path, .. } = Resolution::of(given).doing(action)?;
        if let Some(link) = links.into_iter().find(|link| launch.layout.was_exposed(link)) {
            return Err(Error::UntrustedLink { path: given.to_owned(), link });
        }
        if path == Path::new("/") || path.starts_with("/proc") || path.starts_with("/sys") {
            return Err(Error::KernelSource(given.to_owned()));
        }
        // The path has no links now. If one was swapped in meanwhile, this fails.
        let file = match tree::resolve(CWD, &path, ResolveFlags::NO_SYMLINKS) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Error::MissingSource(given.to_owned()));
            }
            file => file.doing(action)?,
        };
        Ok(Self { guard: Guard::of(&path, &launch.guarded)?, path, file })
    }
}

/// Every entry that decides where a path leads, each by its canonical path.
#[derive(Debug, Default)]
pub(super) struct Resolution {
    pub(super) folders: Vec<PathBuf>,
    pub(super) links: Vec<PathBuf>,
    /// The resolved path, which need not exist.
    pub(super) end: PathBuf,
}

impl Resolution {
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        let backwards = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let mut ahead = backwards(&path::absolute(path)?);
        let mut resolution = Self::default();
        while let Some(name) = ahead.pop() {
            if name == ".." {
                resolution.end.pop();
            } else if name != "." {
                resolution.end.push(name);
                if let Ok(target) = resolution.end.read_link() {
                    if resolution.links.len() == MAX_LINKS {
                        return Err(Errno::LOOP.into());
                    }
                    resolution.links.push(resolution.end.clone());
                    resolution.end.pop();
                    ahead.extend(backwards(&target));
                } else if resolution.end.is_dir() {
                    resolution.folders.push(resolution.end.clone());
                }
            }
        }
        Ok(resolution)
    }
}

/// The rest of `path` below `base`, if it is `base` or lies in it. Both are canonical. They are
/// compared by inode, since the host may have one folder mounted in two places.
pub(super) fn below<'a>(base: &Path, path: &'a Path) -> Option<&'a Path> {
    let identity = |path: &Path| path.symlink_metadata().ok().map(|at| (at.dev(), at.ino()));
    let base = identity(base)?;
    path.strip_prefix(path.ancestors().find(|ancestor| identity(ancestor) == Some(base))?).ok()
}
