//! Errors in getting an image.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use purser_wire::payload::Failure;

use super::DockerError;

/// Why getting an image failed. Each message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("cannot read {0:?}: {1}; check the path in `image`")]
    Source(PathBuf, io::Error),
    #[error("cannot use the image store at {0:?}: {1}")]
    Store(PathBuf, io::Error),
    #[error("cannot start a thread to fetch it: {0}")]
    Thread(io::Error),
    #[error("the request was cancelled")]
    Cancelled,
    #[error("an image is being fetched; prune again when that is done")]
    Busy,
    #[error(transparent)]
    Docker(#[from] DockerError),

    #[error(
        "{0:?} is not an image reference; write it like `ghcr.io/owner/name:tag`, in lower case"
    )]
    Reference(String),
    #[error("{0:?} is not a digest; one is `sha256:` and 64 lower-case hex digits")]
    Digest(String),
    #[error("this provider does not have it, and the request names no registry that does")]
    NotInStore,
    #[error(
        "on Kubernetes the nodes pull images; push one to a registry, and name that as `image`"
    )]
    NotInRegistry,
    #[error("the daemon did not send all of {0}")]
    NotSupplied(String),
    #[error("the daemon stopped sending it")]
    Stalled,

    #[error("{0} has no such image; check the name and the tag")]
    NotFound(String),
    #[error(
        "{0} refuses anonymous access, so the name is wrong or the image is private; check the \
         name, or run `docker login {0}`"
    )]
    NoLogin(String),
    #[error("{0} refuses anonymous access, and no login could be read: {1}")]
    UnusableLogin(String, String),
    #[error(
        "{0} refuses the login in Docker's or Podman's config for this image; check the name, or run \
         `docker login {0}` again"
    )]
    LoginRefused(String),
    #[error(
        "{0} refuses anonymous access, and logins are used neither for an image that an agent \
         declares nor on a remote provider; check the name, or list the tool in the config with \
         an image that this machine can get"
    )]
    Unauthorized(String),
    #[error("{0}")]
    Blocked(String),
    #[error("cannot reach {registry}: {cause}; check the registry's name and the network")]
    Unreachable { registry: String, cause: String },
    #[error(
        "{registry} limits how often it is asked, so Purser will not ask it for another {seconds} s; \
         try again then"
    )]
    RateLimited { registry: String, seconds: u64 },
    #[error("{registry} answered with an error: {answer:?}")]
    Registry { registry: String, answer: String },

    #[error("it is built for {offered}, and this host is {wanted}; use a build for this host")]
    Platform { wanted: String, offered: String },
    #[error("it has no tag {tag:?}; its tags are {tags:?}")]
    NoSuchTag { tag: String, tags: Vec<String> },
    #[error("it holds several images, {0:?}; save one alone, or name one as `oci:DIR:TAG`")]
    Several(Vec<String>),
    #[error("{0:?} is not a whole tar archive of an image: {1}; save the image again")]
    Archive(PathBuf, io::Error),
    #[error(
        "the archive has no {0:?}; `oci-archive:` takes an OCI layout, `docker-archive:` what `docker save` writes"
    )]
    NotInArchive(String),
    #[error("it is not a container image: {0}")]
    Malformed(String),
    #[error(
        "the content of {0} does not match that digest; the source is damaged, so save or push the image again"
    )]
    Mismatch(String),
    #[error("{0}, which is the limit")]
    TooLarge(String),
    #[error("cannot unpack the layer {0}: {1}")]
    Unpack(String, io::Error),
}

impl ImageError {
    pub(super) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Source(path.to_owned(), error)
    }

    pub(super) fn storing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Store(path.to_owned(), error)
    }

    pub(super) fn about(&self, image: &impl Display) -> Failure {
        Failure::new("image", format!("cannot get the image {image}: {self}"))
    }
}
