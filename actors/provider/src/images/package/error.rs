//! Why a package cannot be installed.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use purser_wire::payload::Failure;
use purser_wire::payload::package::{Ecosystem, Package, Python};

use crate::images::ImageError;

#[derive(Debug, thiserror::Error)]
pub(super) enum PackageError {
    #[error("{}, or use `image` instead", missing(*.0))]
    NoToolchain(Ecosystem),
    #[error("no Python {0} was found; install one with uv or pyenv, or change `python`")]
    NoSuchPython(Python),
    #[error(
        "building it from git would show its code the credential or the proxy in your registry settings; \
         use a release from the registry, or an `image`"
    )]
    GuardedGit,
    #[error("uv's settings name a registry, but `uv` is not on the daemon's PATH; put it there")]
    NoUv,
    #[error("cannot read the registry settings in {0:?}: {1}")]
    Settings(PathBuf, io::Error),
    #[error(
        "it could not be fetched ({0}); check its name and version, and your registry settings"
    )]
    Fetch(Failure),
    #[error(
        "it could not be fetched ({0}); check its name and version, and your registry settings. \
         Because the settings hold a credential or a proxy, no dependency is taken from git or built from a \
         source archive"
    )]
    GuardedFetch(Failure),
    #[error("it was fetched, but its install failed ({0}); try another version, or use `image`")]
    Build(Failure),
    #[error("{0}. Without that, {1}")]
    Refused(String, Box<Self>),
    #[error(
        "{0}. Its versions and hashes are locked; if they no longer install, run `purser upgrade`, or take it out of the lock file"
    )]
    Locked(Box<Self>),
    #[error("cannot read {0:?} ({1}); repair it, or delete it to lock what is installed")]
    ReadLock(PathBuf, io::Error),
    #[error("cannot write {0:?}: {1}")]
    WriteLock(PathBuf, io::Error),
    #[error("its install did not end within {} minutes", .0.as_secs() / 60)]
    TimedOut(Duration),
    #[error(transparent)]
    Store(#[from] ImageError),
}

fn missing(ecosystem: Ecosystem) -> &'static str {
    match ecosystem {
        Ecosystem::Npm => "no working `node` is on the daemon's PATH; install Node.js with npm",
        Ecosystem::Pypi => "no working `python3` is on the daemon's PATH; install Python with venv",
    }
}

impl PackageError {
    /// The innermost error, without any `Refused` or `Locked` around it.
    fn cause(&self) -> &Self {
        if let Self::Refused(_, cause) | Self::Locked(cause) = self { cause.cause() } else { self }
    }

    /// Whether pip or uv refused a package for its `requires-python`.
    pub(super) fn wants_other_python(&self) -> bool {
        let (Self::Fetch(step) | Self::GuardedFetch(step)) = self.cause() else { return false };
        // uv wraps its lines.
        let words: Vec<_> = step.output().flat_map(str::split_whitespace).collect();
        let output = words.join(" ").to_lowercase();
        ["a different python", "the current python version"].iter().any(|it| output.contains(it))
    }

    /// The failure, with the installer's last output. `install` is set if the installer ran.
    pub(super) fn about(&self, package: &Package) -> Failure {
        let failure = Failure::new("image", format!("cannot install {package}: {self}"));
        match self.cause() {
            Self::Fetch(step) | Self::GuardedFetch(step) | Self::Build(step) => {
                failure.with("install", true).with("output", step.output().collect::<Vec<_>>())
            }
            Self::TimedOut(_) => failure.with("install", true),
            _ => failure,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refused_python_version_has_another_python_tried() {
        let wants_other = |output: &[&str]| {
            PackageError::Fetch(Failure::new("image", "").with("output", output.to_vec()))
                .wants_other_python()
        };
        assert!(wants_other(&["ERROR: Package 'a' requires a different Python: 3.11.2 not in"]));
        assert!(wants_other(&[
            "Because the current Python",
            "  version (3.11.2) does not satisfy"
        ]));
        assert!(!wants_other(&["ERROR: No matching distribution found for a"]));
    }
}
