//! An image that the client holds, read over the oci channels of its run.

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use purser_wire::payload::image::{BLOB_WINDOW, Image, Wanted};
use purser_wire::payload::json;
use purser_wire::tags::{Channel, Tags};
use purser_wire::{Replies, Scope};
use serde::Serialize;

use super::ImageError;
use super::digest::Digest;
use super::documents;
use super::limits::READ_TIMEOUT;

/// The client of one run, as a source of its image.
pub(crate) struct Supplier {
    pub(crate) run: Scope,
    pub(crate) tags: Tags,
}

impl Supplier {
    pub(super) async fn has(&self, image: &Image) -> Result<bool, ImageError> {
        let answer = next(&mut self.ask(Channel::OciHas, image)).await?;
        Ok(answer.is_some_and(|answer| answer.starts_with(&[1])))
    }

    pub(super) async fn manifest(&self, digest: Digest) -> Result<Bytes, ImageError> {
        let mut answers = self.ask(Channel::OciManifest, &Wanted { digest: digest.to_string() });
        let manifest = next(&mut answers).await?.and_then(|mut answer| {
            let media_type = usize::from(answer.try_get_u16().ok()?);
            (media_type <= answer.len()).then(|| answer.slice(media_type..))
        });
        let manifest = manifest.ok_or_else(|| ImageError::NotSupplied(digest.to_string()))?;
        documents::check_size(manifest.len() as u64)?;
        Ok(manifest)
    }

    pub(super) fn blob(&self, digest: Digest) -> Replies {
        let pieces = self.ask(Channel::OciBlob, &Wanted { digest: digest.to_string() });
        pieces.credit(BLOB_WINDOW);
        pieces
    }

    pub(super) async fn next_piece(pieces: &mut Replies) -> Result<Option<Bytes>, ImageError> {
        Ok(next(pieces).await?.inspect(|piece| pieces.credit(piece.len() as u32)))
    }

    fn ask(&self, channel: Channel, body: &impl Serialize) -> Replies {
        self.run.open(self.tags.request(channel, &json(body)))
    }
}

/// Other runs may be waiting for the same layer, so a client that stalls times out.
async fn next(answers: &mut Replies) -> Result<Option<Bytes>, ImageError> {
    tokio::time::timeout(READ_TIMEOUT, answers.next()).await.map_err(|_| ImageError::Stalled)
}
