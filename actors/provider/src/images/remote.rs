//! Downloads from a registry or from the client, and verifies both in the same way.

use std::time::Duration;

use bytes::Bytes;

use super::ImageError;
use super::digest::Digest;
use super::documents::Descriptor;
use super::job::Job;
use super::registry::Repository;
use super::store::{Blob, BlobWriter};
use super::supplier::Supplier;

/// The pause before each retry of a broken download. The list starts again after any progress.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(3)];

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
            Self::Registry(repository) => Download::new(repository, wanted, job)?.run().await?,
            Self::Client(client) => {
                let (mut pieces, mut blob) = (client.blob(wanted.digest), job.store.new_blob()?);
                while let Some(piece) = Supplier::next_piece(&mut pieces).await? {
                    append(&mut blob, &piece, wanted, job)?;
                }
                let whole = Some(blob.finish()).filter(|blob| blob.size == wanted.size);
                whole.ok_or_else(|| ImageError::NotSupplied(wanted.digest.to_string()))?
            }
        };
        wanted.digest.verify(blob.digest)?;
        Ok(blob)
    }
}

/// A blob on its way from a registry. If it is dropped unfinished, the store keeps what has come.
struct Download<'a> {
    repository: &'a Repository,
    wanted: &'a Descriptor,
    job: &'a Job,
    /// The store's key for the unfinished download. It includes the repository, so that one
    /// registry cannot spoil another's download.
    key: String,
    blob: Option<BlobWriter>,
}

impl<'a> Download<'a> {
    fn new(
        repository: &'a Repository,
        wanted: &'a Descriptor,
        job: &'a Job,
    ) -> Result<Self, ImageError> {
        let key = format!("{} {} {}", repository.base, wanted.digest, wanted.size);
        let blob = job.store.take_unfinished(&key).map_or_else(|| job.store.new_blob(), Ok)?;
        job.progress.pass(blob.size());
        Ok(Self { repository, wanted, job, key, blob: Some(blob) })
    }

    /// Reconnects after each broken connection, for as long as the download makes progress.
    async fn run(mut self) -> Result<Blob, ImageError> {
        let (mut furthest, mut pauses) = (self.size(), PAUSES.iter());
        let outcome = loop {
            match self.receive().await {
                Err(error @ ImageError::Unreachable { .. }) => {
                    if self.size() > furthest {
                        (furthest, pauses) = (self.size(), PAUSES.iter());
                    }
                    tokio::time::sleep(*pauses.next().ok_or(error)?).await;
                }
                Err(error @ ImageError::RateLimited { .. }) => return Err(error),
                outcome => break outcome,
            }
        };
        let blob = self.blob.take().ok_or(ImageError::Cancelled)?;
        outcome.map(|()| blob.finish())
    }

    async fn receive(&mut self) -> Result<(), ImageError> {
        let Self { repository, wanted, job, .. } = *self;
        let Some(blob) = self.blob.as_mut().filter(|it| it.size() < wanted.size) else {
            return Ok(());
        };
        let (mut body, is_from_start) = repository.blob(wanted.digest, blob.size()).await?;
        let mut known = if is_from_start { blob.size() } else { 0 };
        while let Some(piece) = repository.next_piece(&mut body).await? {
            let skipped = known.min(piece.len() as u64);
            known -= skipped;
            append(blob, &piece[skipped as usize..], wanted, job)?;
        }
        Ok(())
    }

    fn size(&self) -> u64 {
        self.blob.as_ref().map_or(0, BlobWriter::size)
    }
}

impl Drop for Download<'_> {
    fn drop(&mut self) {
        if let Some(blob) = self.blob.take().filter(|blob| blob.size() > 0) {
            self.job.store.keep_unfinished(std::mem::take(&mut self.key), blob);
        }
    }
}

fn append(
    blob: &mut BlobWriter,
    piece: &[u8],
    wanted: &Descriptor,
    job: &Job,
) -> Result<(), ImageError> {
    if blob.size() + piece.len() as u64 > wanted.size {
        return Err(ImageError::Mismatch(wanted.digest.to_string()));
    }
    job.progress.pass(piece.len() as u64);
    blob.write(piece)
}
