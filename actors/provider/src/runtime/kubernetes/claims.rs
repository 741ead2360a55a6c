//! Keeps each named volume in a PersistentVolumeClaim, which stays when pods and providers end.

use std::io;
use std::time::Duration;

use bytesize::ByteSize;
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::watch;

use super::error::{Error, api_call, none_if};
use super::{Storage, names};

/// How often to check whether the deletion of a claim has finished.
const POLL: Duration = Duration::from_millis(500);

pub(super) struct Claims {
    api: Api<Claim>,
    provider: String,
    storage: Storage,
    /// Each delete request in flight holds a receiver, so that `ensure` can wait for them all.
    deletions: watch::Sender<()>,
}

impl Claims {
    pub(super) fn new(api: Api<Claim>, provider: String, storage: Storage) -> Self {
        Self { api, provider, storage, deletions: watch::Sender::default() }
    }

    /// Creates the claim if it does not exist. If it is being deleted, waits for that first.
    pub(super) async fn ensure(&self, identity: &str, volume: &str) -> Result<(), Error> {
        self.deletions.closed().await;
        let name = names::claim(&self.provider, identity, volume);
        while let Some(claim) = api_call("read a volume's claim", self.api.get_opt(&name)).await? {
            if claim.metadata.deletion_timestamp.is_none() {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
        let Storage { class, size, access_mode } = &self.storage;
        let claim = super::manifest::from_json(json!({
            "metadata": {
                "name": name,
                "labels": { names::PROVIDER: self.provider },
                "annotations": { names::IDENTITY: identity, names::VOLUME: volume },
            },
            "spec": {
                "accessModes": [access_mode],
                "storageClassName": class,
                "resources": { "requests": { "storage": size.to_string() } },
            },
        }));
        let create = async {
            none_if("AlreadyExists", self.api.create(&PostParams::default(), &claim).await)
        };
        api_call("create a volume's claim", create).await.map(drop)
    }

    /// Returns each volume's name and requested size. The API does not say how full a claim is.
    pub(super) async fn list(&self, identity: &str) -> Result<Vec<(String, u64)>, Error> {
        let ours = ListParams::default().labels(&format!("{}={}", names::PROVIDER, self.provider));
        let claims = api_call("list the claims", self.api.list(&ours)).await?.into_iter();
        let listed = claims.filter_map(|claim| {
            let is_theirs = claim.annotations().get(names::IDENTITY)? == identity;
            let name = claim.annotations().get(names::VOLUME)?.clone();
            (is_theirs && claim.metadata.deletion_timestamp.is_none())
                .then(|| (name, size(claim).unwrap_or(0)))
        });
        let mut listed: Vec<_> = listed.collect();
        listed.sort();
        Ok(listed)
    }

    pub(super) fn delete(
        &self,
        identity: &str,
        volume: &str,
    ) -> impl Future<Output = io::Result<()>> + use<> {
        let (api, name) = (self.api.clone(), names::claim(&self.provider, identity, volume));
        let pending = self.deletions.subscribe();
        async move {
            let _pending = pending;
            let delete =
                async { none_if("NotFound", api.delete(&name, &DeleteParams::default()).await) };
            let deleted = api_call("delete its claim", delete).await.map_err(io::Error::other)?;
            deleted.map(drop).ok_or(io::ErrorKind::NotFound.into())
        }
    }
}

fn size(claim: Claim) -> Option<u64> {
    let quantity = claim.spec?.resources?.requests?.remove("storage")?;
    quantity.0.parse().ok().map(|ByteSize(bytes)| bytes)
}
