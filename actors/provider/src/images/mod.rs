//! Images: from what an operator wrote to a root that a runtime can mount.

use std::io;
use std::path::{Path, PathBuf};

use purser_wire::payload::Failure;
use purser_wire::payload::image::{Image, ImageSource};
use sha2::{Digest, Sha256};

use crate::runtime::{ImageProcess, Root};

/// Why an image cannot be had.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    /// A file or folder cannot be used.
    #[error("{0}: {1}")]
    Io(PathBuf, io::Error),
    /// The source is of a kind that is not read.
    #[error("only `host` and `rootfs:` images are supported")]
    Unsupported,
}

impl ImageError {
    pub(crate) fn about(&self, image: &impl std::fmt::Display) -> Failure {
        Failure::new("image", format!("cannot get the image {image}: {self}"))
    }
}

#[derive(Default)]
pub(crate) struct Progress(Option<(u64, u64)>);

impl Progress {
    pub(crate) fn read(&self) -> Option<(u64, u64)> {
        self.0
    }
}

#[derive(Clone)]
pub(crate) struct Images;

impl Images {
    pub(crate) fn open(folder: &Path) -> Result<Self, ImageError> {
        std::fs::create_dir_all(folder).map_err(|error| ImageError::Io(folder.into(), error))?;
        Ok(Self)
    }

    pub(crate) async fn resolve(
        &self,
        source: &ImageSource,
        _: &Progress,
    ) -> Result<Image, ImageError> {
        root(Some(source)).await?;
        let digest = format!("sha256:{}", hex::encode(Sha256::digest(source.to_string())));
        Ok(Image { digest, references: Vec::new() })
    }

    pub(crate) async fn find(
        &self,
        image: &Image,
        source: Option<&ImageSource>,
    ) -> Result<(Root, ImageProcess), Failure> {
        Ok((
            root(source).await.map_err(|error| error.about(&image.digest))?,
            ImageProcess::default(),
        ))
    }
}

async fn root(source: Option<&ImageSource>) -> Result<Root, ImageError> {
    match source {
        Some(ImageSource::Host) => Ok(Root::Host),
        Some(ImageSource::Rootfs(folder)) => match tokio::fs::read_dir(folder).await {
            Ok(_) => Ok(Root::Folder(folder.clone())),
            Err(error) => Err(ImageError::Io(folder.clone(), error)),
        },
        _ => Err(ImageError::Unsupported),
    }
}
