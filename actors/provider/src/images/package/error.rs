//! Why a package cannot be installed.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use purser_wire::payload::Failure;
use purser_wire::payload::package::{Ecosystem, Package};

use crate::images::ImageError;

#[derive(Debug, thiserror::Error)]
pub(super) enum PackageError {
    #[error("{}, or use `image` instead", missing(*.0))]
    NoToolchain(Ecosystem),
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
         Because the settings hold a credential, nothing is taken from git or built from a \
         source archive"
    )]
    GuardedFetch(Failure),
    #[error("it was fetched, but its install failed ({0}); try another version, or use `image`")]
    Build(Failure),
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
    /// The failure, with the installer's last output.
    pub(super) fn about(&self, package: &Package) -> Failure {
        let failure = Failure::new("image", format!("cannot install {package}: {self}"));
        match self {
            Self::Fetch(step) | Self::GuardedFetch(step) | Self::Build(step) => {
                failure.with("output", step.output().collect::<Vec<_>>())
            }
            _ => failure,
        }
    }
}
