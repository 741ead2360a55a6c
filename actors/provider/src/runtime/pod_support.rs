//! Which settings of an agent or tool a Kubernetes pod cannot have.
//!
//! The Kubernetes runtime asks this before it creates a pod, and `purser check` asks it about a
//! config file.

use std::fmt;
use std::path::PathBuf;

use purser_wire::payload::image::ImageSource;
use purser_wire::payload::sandbox::{Ceiling, Volume, VolumeSource};

/// The settings that decide whether a container can run as a pod.
pub struct Needs<'a> {
    /// Where its image is, or `None` if the image is known only by its digest.
    pub image: Option<&'a ImageSource>,
    pub volumes: &'a [Volume],
    pub required: &'a [Ceiling],
    pub has_live_mounts: bool,
}

/// A setting that a pod cannot have.
#[derive(Debug, thiserror::Error)]
pub enum Unsupported {
    /// An image that no node can pull, such as a folder or a package.
    LocalImage,
    HostPath {
        /// Its position in [`Needs::volumes`].
        index: usize,
        path: PathBuf,
    },
    Pids,
    LiveMount,
}

impl Needs<'_> {
    /// Every one of these settings that a pod cannot have.
    pub fn unsupported(&self) -> impl Iterator<Item = Unsupported> {
        let image = self.image.is_some_and(is_local).then_some(Unsupported::LocalImage);
        let host_paths = self.volumes.iter().enumerate().filter_map(|(index, volume)| {
            let VolumeSource::Host(path) = &volume.source else { return None };
            Some(Unsupported::HostPath { index, path: path.clone() })
        });
        let pids = self.required.contains(&Ceiling::Pids).then_some(Unsupported::Pids);
        let mounts = self.has_live_mounts.then_some(Unsupported::LiveMount);
        image.into_iter().chain(host_paths).chain(pids).chain(mounts)
    }
}

/// Whether only the provider's own machine can get this image. A pod's `host` image is Purser's
/// own, which is in a registry.
pub(crate) fn is_local(image: &ImageSource) -> bool {
    !matches!(image, ImageSource::Registry(_) | ImageSource::Host)
}

impl Unsupported {
    /// Why the setting is refused, and what to do instead.
    pub fn cause_and_remedy(&self) -> (&'static str, &'static str) {
        match self {
            Self::LocalImage => {
                ("a pod's image must be in a registry", "push one, and name it as `image`")
            }
            Self::HostPath { .. } => ("a pod cannot mount a host path", "use a named volume"),
            Self::Pids => (
                "Kubernetes has no `pids` ceiling for one pod",
                "remove it, and set the kubelet's `podPidsLimit`",
            ),
            Self::LiveMount => (
                "a live mount would need a privileged pod",
                "share a named volume, or place the tool and its agent on a provider with the \
                 embedded runtime",
            ),
        }
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cause, remedy) = self.cause_and_remedy();
        match self {
            Self::HostPath { path, .. } => write!(f, "{cause} ({path:?}); {remedy}"),
            _ => write!(f, "{cause}; {remedy}"),
        }
    }
}
