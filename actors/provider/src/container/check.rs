//! Checks a request before anything is fetched or started.

use std::collections::HashSet;
use std::path::PathBuf;

use purser_net::InvalidEntry;
use purser_wire::payload::fuse::MAX_MOUNTS;
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::run::{FuseMount, RunRequest};
use purser_wire::payload::sandbox::{Ceiling, VolumeSource};
use purser_wire::payload::{ContainerPath, Failure, InvalidPath};

use crate::Identity;

/// Why a request is not served.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(transparent)]
    Path(#[from] InvalidPath),
    #[error(transparent)]
    Network(#[from] InvalidEntry),
    #[error("nothing can be mounted at `/`; choose a folder below it")]
    Root,
    #[error("two mounts are at {0}; give each a path of its own")]
    SamePath(ContainerPath),
    #[error("the mount at {inner} lies inside the one at {outer}; move one of them")]
    Nested { inner: ContainerPath, outer: ContainerPath },
    #[error("two FUSE mounts have the id {0:?}; give each an id of its own")]
    RepeatedId(String),
    #[error("this provider has no volume named {0:?}")]
    UnknownVolume(String),
    #[error(
        "{0:?} cannot name a volume; start with a letter or digit, and add only `_`, `.` and `-`"
    )]
    VolumeName(String),
    #[error("the host path {0:?} is relative; give it from `/`")]
    RelativeHostPath(PathBuf),
    #[error("a remote provider does not mount its host's path {0:?}; use a named volume")]
    HostPath(PathBuf),
    #[error("a remote provider does not open `{0}` on its host; use an image from a registry")]
    LocalImage(Box<ImageSource>),
    #[error(
        "a remote provider does not show containers its own /usr; use another image, or set `allow_host_image = true` in its [provider] table"
    )]
    HostImage,
    #[error("the `{0}` ceiling must be above zero")]
    Zero(Ceiling),
    #[error("a container can have {MAX_MOUNTS} FUSE mounts; mount a folder that holds several")]
    TooManyMounts,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let denied =
            matches!(refusal, Refusal::HostPath(_) | Refusal::LocalImage(_) | Refusal::HostImage);
        Self::new(if denied { "denied" } else { "request" }, refusal)
    }
}

impl Refusal {
    pub(crate) fn check_image_source(client: &Identity, source: &ImageSource) -> Result<(), Self> {
        match source {
            ImageSource::Host if !client.may_run_host_image() => Err(Self::HostImage),
            ImageSource::Host | ImageSource::Registry(_) => Ok(()),
            _ if client.may_name_host_paths() => Ok(()),
            _ => Err(Self::LocalImage(Box::new(source.clone()))),
        }
    }

    pub(super) fn check_run(client: &Identity, request: &RunRequest) -> Result<(), Self> {
        check_mount_points(request)?;
        if let Some(mount) = request.volume_mounts.first() {
            return Err(Self::UnknownVolume(mount.volume_name.clone()));
        }
        for source in request.sandbox.volume_sources() {
            check_volume_source(client, &source)?;
        }
        if let Some(source) = &request.sandbox.image {
            Self::check_image_source(client, source)?;
        }
        check_ceilings(request)?;
        let mounts = fuse_mounts(request).count().max(request.sandbox.split_folders.len());
        if mounts > MAX_MOUNTS { Err(Self::TooManyMounts) } else { Ok(()) }
    }
}

fn fuse_mounts(request: &RunRequest) -> impl Iterator<Item = &FuseMount> {
    request.fuse_file_mounts.iter().chain(&request.fuse_directory_mounts)
}

/// Volumes and memory-backed folders may lie inside each other. Nothing may lie in a FUSE mount.
fn check_mount_points(request: &RunRequest) -> Result<(), Refusal> {
    let served = fuse_mounts(request).map(FuseMount::path).collect::<Result<Vec<_>, _>>()?;
    let volumes = request.sandbox.volumes.iter().map(|volume| &volume.path);
    let mut paths: Vec<_> =
        served.iter().chain(volumes).chain(&request.sandbox.memory_folders).collect();
    if paths.iter().any(|path| path.is_root()) {
        return Err(Refusal::Root);
    }

    // Once sorted, whatever lies at or below a path comes directly after it.
    paths.sort();
    let served: HashSet<_> = served.iter().collect();
    for (&outer, &inner) in paths.iter().zip(paths.iter().skip(1)) {
        if inner == outer {
            return Err(Refusal::SamePath(inner.clone()));
        }
        if inner.starts_with(outer) && served.contains(outer) {
            return Err(Refusal::Nested { inner: inner.clone(), outer: outer.clone() });
        }
    }

    let mut ids = HashSet::new();
    let repeated = fuse_mounts(request).find(|mount| !ids.insert(&mount.id));
    repeated.map_or(Ok(()), |mount| Err(Refusal::RepeatedId(mount.id.clone())))
}

pub(crate) fn is_volume_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.@-".contains(c))
}

fn check_volume_source(client: &Identity, source: &VolumeSource) -> Result<(), Refusal> {
    match source {
        VolumeSource::Named(name) if !is_volume_name(name) => {
            Err(Refusal::VolumeName(name.clone()))
        }
        VolumeSource::Host(path) if !client.may_name_host_paths() => {
            Err(Refusal::HostPath(path.clone()))
        }
        VolumeSource::Host(path) if path.is_relative() => {
            Err(Refusal::RelativeHostPath(path.clone()))
        }
        VolumeSource::Named(_) | VolumeSource::Host(_) => Ok(()),
    }
}

/// To the kernel, a limit of zero often means no limit.
fn check_ceilings(request: &RunRequest) -> Result<(), Refusal> {
    let ceilings = [
        (Ceiling::Memory, request.memory > 0),
        (Ceiling::Disk, request.disk > 0),
        (Ceiling::Cpus, request.sandbox.cpus.is_none_or(|cpus| cpus > 0.0)),
        (Ceiling::Pids, request.sandbox.pids != Some(0)),
    ];
    let zero = ceilings.into_iter().find(|(_, above_zero)| !above_zero);
    zero.map_or(Ok(()), |(ceiling, _)| Err(Refusal::Zero(ceiling)))
}
