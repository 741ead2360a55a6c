//! Downloads from a registry or from the client, and verifies both in the same way.

use bytes::Bytes;

use super::ImageError;
use super::digest::Digest;
use super::documents::Descriptor;
use super::job::Job;
use super::registry::Repository;
use super::store::Blob;
use super::supplier::Supplier;

#[derive(Clone, Copy)]
pub(super) enum Remote<'a> {
    Registry(&'a Repository),
    Client(&'a Supplier),
}

impl Remote<'_> {
    pub(super) async fn manifest(self, digest: Digest) -> Result<Bytes, ImageError> {
        let content = match self {
            Self::Registry(repository) => repository.manifest(Some(digest)).await?,
            Self::Client(client) => client.manifest(digest).await?,
        };
        digest.verify(Digest::of(&content))?;
        Ok(content)
    }

    pub(super) async fn blob(self, wanted: &Descriptor, job: &Job) -> Result<Blob, ImageError> {
        let blob = match self {
            Self::Registry(repository) => {
                let mut body = repository.blob(wanted.digest).await?;
                download(wanted, job, async || repository.next_piece(&mut body).await).await?
            }
            Self::Client(client) => {
                let mut pieces = client.blob(wanted.digest);
                let blob = download(wanted, job, async || Supplier::next_piece(&mut pieces).await);
                let whole = Some(blob.await?).filter(|blob| blob.size == wanted.size);
                whole.ok_or_else(|| ImageError::NotSupplied(wanted.digest.to_string()))?
            }
        };
        wanted.digest.verify(blob.digest)?;
        Ok(blob)
    }
}

async fn download(
    wanted: &Descriptor,
    job: &Job,
    mut next_piece: impl AsyncFnMut() -> Result<Option<Bytes>, ImageError>,
) -> Result<Blob, ImageError> {
    let mut blob = job.store.new_blob()?;
    while let Some(piece) = next_piece().await? {
        if blob.size() + piece.len() as u64 > wanted.size {
            return Err(ImageError::Mismatch(wanted.digest.to_string()));
        }
        job.progress.pass(piece.len() as u64);
        blob.write(&piece)?;
    }
    Ok(blob.finish())
}
