//! Asks providers for their volumes, images, memory use and capacity.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::StreamExt;
use purser_wire::Event;
use purser_wire::payload::inventory::{
    Claim, Collect, DeleteVolume, ListedImage, ListedVolume, Pruned,
};
use purser_wire::payload::provider::Capacity;
use purser_wire::payload::{outcome, tagged, tagged_json};
use purser_wire::tags::provider::*;
use serde::de::DeserializeOwned;

use super::{ProviderError, Providers};
use crate::base::config::Placement;

/// More responses than this to one request are an error.
const MAX_RESPONSES: usize = 1 << 16;

impl Providers {
    pub(crate) async fn capacity(&self, place: &Placement) -> Result<Capacity, ProviderError> {
        let decode = |response: &[u8]| serde_json::from_slice(response).ok();
        let mut answers = self.ask(place, tagged(CAPACITY, &[]), |it| Ok(decode(&it))).await?;
        answers.pop().ok_or_else(|| ProviderError::no_answer(place))
    }

    pub(crate) async fn volumes(
        &self,
        place: &Placement,
    ) -> Result<Vec<ListedVolume>, ProviderError> {
        let decode = |response| Ok(serde_json::from_slice(&body(&response)?).ok());
        self.ask(place, tagged(VOLUMES_LIST, &[]), decode).await
    }

    pub(crate) async fn delete_volume(
        &self,
        place: &Placement,
        name: String,
    ) -> Result<(), ProviderError> {
        let request = tagged_json(VOLUMES_DELETE, &DeleteVolume { name });
        let mut answers = self.ask(place, request, |it| body(&it).map(|_| Some(()))).await?;
        answers.pop().ok_or_else(|| ProviderError::no_answer(place))
    }

    pub(crate) async fn images(
        &self,
        place: &Placement,
        claims: &[Claim],
    ) -> Result<Vec<ListedImage>, ProviderError> {
        self.ask_one(place, tagged_json(IMAGES_LIST, &claims)).await
    }

    pub(crate) async fn prune_images(
        &self,
        place: &Placement,
        claims: &[Claim],
    ) -> Result<Pruned, ProviderError> {
        self.ask_one(place, tagged_json(IMAGES_PRUNE, &claims)).await
    }

    pub(crate) async fn collect_images(
        &self,
        place: &Placement,
        request: &Collect,
    ) -> Result<Pruned, ProviderError> {
        self.ask_one(place, tagged_json(IMAGES_COLLECT, request)).await
    }

    /// Bytes in use, by the id of the run.
    pub(crate) async fn memory(
        &self,
        place: &Placement,
    ) -> Result<BTreeMap<String, u64>, ProviderError> {
        self.ask_one(place, tagged(MEMORY, &[])).await
    }

    pub(super) async fn ask_one<T: DeserializeOwned>(
        &self,
        place: &Placement,
        request: Bytes,
    ) -> Result<T, ProviderError> {
        let decode = |response| Ok(serde_json::from_slice(&body(&response)?).ok());
        self.ask(place, request, decode).await?.pop().ok_or_else(|| ProviderError::no_answer(place))
    }

    /// Every response that decodes. A list that a lost link cut short is an error.
    async fn ask<T>(
        &self,
        place: &Placement,
        request: Bytes,
        decode: impl Fn(Bytes) -> Result<Option<T>, ProviderError>,
    ) -> Result<Vec<T>, ProviderError> {
        let (_scope, mut events) = self.connect(place).await?.open(request);
        let mut answers = Vec::new();
        loop {
            match events.next().await {
                Some(Event::Finished) => return Ok(answers),
                Some(Event::Response(it)) if answers.len() < MAX_RESPONSES => {
                    answers.extend(decode(it)?)
                }
                _ => return Err(ProviderError::no_answer(place)),
            }
        }
    }
}

fn body(response: &Bytes) -> Result<Bytes, ProviderError> {
    outcome::decode(response).map_err(ProviderError::Refused)
}
