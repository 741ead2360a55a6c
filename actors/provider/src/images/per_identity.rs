//! An image store for each identity. The stores share nothing, so one identity can neither run
//! another's image nor detect it, even by timing an answer.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use purser_wire::payload::Failure;
use tokio::sync::Mutex;

use super::job::blocking;
use super::{ImageError, Images};
use crate::Identity;

#[derive(Clone)]
pub(crate) struct ImageStores {
    pub(crate) embedded: Images,
    remote_folder: Arc<PathBuf>,
    remote: Arc<Mutex<HashMap<Identity, Images>>>,
}

impl ImageStores {
    pub(crate) fn open(state_dir: &Path, keeps_layers: bool) -> Result<Self, ImageError> {
        Ok(Self {
            embedded: Images::open(&state_dir.join("images"), keeps_layers)?,
            remote_folder: state_dir.join("images/identities").into(),
            remote: Arc::default(),
        })
    }

    /// A remote identity's store is opened at its first use.
    pub(crate) async fn of(&self, owner: &Identity) -> Result<Images, Failure> {
        if owner.is_embedded() {
            return Ok(self.embedded.clone());
        }
        let mut opened = self.remote.lock().await;
        if let Some(images) = opened.get(owner) {
            return Ok(images.clone());
        }
        let folder = self.remote_folder.join(owner.file_name());
        let keeps_layers = self.embedded.store.keeps_layers;
        let images = blocking(move || Images::open(&folder, keeps_layers)).await;
        let images = images.map_err(|error| Failure::new("image", error))?;
        Ok(opened.entry(owner.clone()).or_insert(images).clone())
    }
}
