//! `images::export`: one local image, in the form of the oci channels, for another provider.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use futures_util::StreamExt;
use oci_spec::image::MediaType;
use purser_wire::payload::image::{Image, Wanted};
use purser_wire::payload::tagged;
use purser_wire::tags::{Channel, Tags};
use purser_wire::{Event, Events, Incoming, Responder, Scope};
use tokio::io::AsyncReadExt;

use super::Images;
use super::digest::Digest;
use super::documents::{self, Manifest};
use super::store::Store;

const PIECE: usize = 256 << 10;

/// The repository path in the answer to an oci-has channel. The store has no repositories.
const REPOSITORY: &str = "local";

/// An image whose manifest, configuration and packed layers are all in the store.
struct Exported {
    store: Arc<Store>,
    digest: Digest,
    media_type: String,
    blobs: Vec<Digest>,
}

impl Images {
    /// Answers the scope's channels until its client leaves. Only `image` can be read. If the
    /// store lacks part of it, every channel is finished with no answer.
    pub(crate) async fn export(self, image: Image, _scope: Scope, mut events: Events) {
        let found = tokio::task::spawn_blocking(move || Exported::find(self.store, &image)).await;
        let exported = found.ok().flatten().map(Arc::new);
        while let Some(event) = events.next().await {
            if let (Event::Opened(incoming), Some(exported)) = (event, exported.clone()) {
                actix::spawn(async move {
                    if let Err(error) = exported.answer(incoming).await {
                        tracing::warn!(actor = "provider", "cannot read the image store: {error}");
                    }
                });
            }
        }
    }
}

impl Exported {
    fn find(store: Arc<Store>, image: &Image) -> Option<Self> {
        let digest = image.digest.parse().ok()?;
        let manifest: Manifest = documents::read(&store.blob(digest), "manifest").ok()?;
        let parts = [manifest.config?].into_iter().chain(manifest.layers);
        let blobs: Vec<_> = parts.map(|part| part.digest).collect();
        let media_type = manifest.media_type.unwrap_or(MediaType::ImageManifest.to_string());
        let is_whole = blobs.iter().all(|blob| store.blob(*blob).exists());
        is_whole.then_some(Self { store, digest, media_type, blobs })
    }

    async fn answer(&self, Incoming { request, responder }: Incoming) -> io::Result<()> {
        let asked = Tags::export().split(&request).and_then(|(channel, body)| {
            let Wanted { digest } = serde_json::from_slice(&body).ok()?;
            Some((channel, digest.parse::<Digest>().ok()?))
        });
        match asked {
            Some((Channel::OciHas, digest)) if digest == self.digest => {
                responder.answer(tagged(1, REPOSITORY.as_bytes()));
            }
            Some((Channel::OciManifest, digest)) if digest == self.digest => {
                let length = u16::try_from(self.media_type.len()).map_err(io::Error::other)?;
                let manifest = tokio::fs::read(self.store.blob(digest)).await?;
                let parts = [&length.to_be_bytes(), self.media_type.as_bytes(), &manifest];
                responder.answer(parts.concat().into());
            }
            Some((Channel::OciBlob, digest)) if self.blobs.contains(&digest) => {
                send_file(self.store.blob(digest), responder).await?;
            }
            _ => {}
        }
        Ok(())
    }
}

async fn send_file(path: PathBuf, mut responder: Responder) -> io::Result<()> {
    let mut file = tokio::fs::File::open(path).await?;
    loop {
        let mut piece = BytesMut::with_capacity(PIECE).limit(PIECE);
        if file.read_buf(&mut piece).await? == 0
            || !responder.send_paced(piece.into_inner().freeze()).await
        {
            return Ok(());
        }
    }
}
