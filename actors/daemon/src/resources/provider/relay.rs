//! Serves a run's image to its provider, from the embedded provider's store.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use purser_wire::payload::image::BLOB_WINDOW;
use purser_wire::payload::tagged_json;
use purser_wire::tags::{self, Channel, Tags};
use purser_wire::{Client, Event, Events, Incoming, Responder};
use tokio::sync::Semaphore;

use super::{Dial, Providers};
use crate::resources::blueprint::Blueprint;

/// How many of one run's image requests are served at once. Each may buffer [`BLOB_WINDOW`] bytes.
const AT_ONCE: usize = 4;

/// Offers one run's provider that run's image, and no other.
#[derive(Clone)]
pub(crate) struct ImageRelay {
    embedded: Arc<Dial>,
    export: Bytes,
    turns: Arc<Semaphore>,
}

impl Providers {
    pub(crate) fn image_relay(&self, blueprint: &Blueprint) -> ImageRelay {
        ImageRelay {
            embedded: self.embedded.clone(),
            export: tagged_json(tags::provider::IMAGES_EXPORT, &blueprint.template.image),
            turns: Semaphore::new(AT_ONCE).into(),
        }
    }
}

impl ImageRelay {
    /// Answers in the background. A channel that is not an image request is finished with no response.
    pub(crate) fn answer(&self, channel: Channel, body: &[u8], mut responder: Responder) {
        let (relay, request) = (self.clone(), Tags::export().request(channel, body));
        actix::spawn(async move {
            let _turn = relay.turns.acquire().await;
            let Ok(link) = (relay.embedded)().await else { return };
            let (scope, _events) = Client::start(link).open(relay.export.clone());
            let mut pieces = scope.open(request);
            pieces.credit(BLOB_WINDOW);
            while let Some(piece) = pieces.next().await {
                let size = piece.len() as u32;
                if !responder.send_paced(piece).await {
                    return;
                }
                pieces.credit(size);
            }
        });
    }

    /// Returns the next item of a run's main stream, and meanwhile serves only its image requests.
    pub(crate) async fn next_response(&self, tags: Tags, events: &mut Events) -> Option<Bytes> {
        loop {
            match events.next().await? {
                Event::Response(payload) => return Some(payload),
                Event::Opened(Incoming { request, responder }) => {
                    if let Some((channel, body)) = tags.split(&request) {
                        self.answer(channel, &body, responder);
                    }
                }
                _ => {}
            }
        }
    }
}
