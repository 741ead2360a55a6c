//! Connects to the cluster, and deletes this provider's pods that belong to no run.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};
use purser_wire::LOST_LINK_SILENCE;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::claims::Claims;
use super::error::{Error, api_call, cause_of, none_if};
use super::manifest::ProviderInfo;
use super::{OutOfCluster, Settings};

/// The environment variable that names the provider's own pod.
const OWN_POD: &str = "PURSER_POD";

/// A proxy exits when it loses its link. After this long it is certain to have exited, even if the
/// API server has no news of its node.
pub(super) const PROXY_EXIT_TIME: Duration = LOST_LINK_SILENCE.saturating_mul(2);

const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
const LEFTOVER_POLL: Duration = Duration::from_millis(250);

pub(super) struct Cluster {
    pub(super) pods: Api<Pod>,
    pub(super) claims: Claims,
    pub(super) provider: ProviderInfo,
    /// The names of the pods that belong to a run, including those that are being created.
    pub(super) in_use: watch::Sender<HashSet<String>>,
}

pub(super) async fn client() -> Result<Client, Error> {
    // This fails only if rustls has a default crypto provider already.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is small")]
    rustls::crypto::ring::default_provider().install_default().ok();
    Client::try_default().await.map_err(|error| Error::NoCluster(cause_of(&error)))
}

pub(super) async fn provider_info(
    pods: &Api<Pod>,
    out_of_cluster: Option<OutOfCluster>,
) -> Result<ProviderInfo, Error> {
    if let Some(OutOfCluster { name, image }) = out_of_cluster {
        return Ok(ProviderInfo { name, image, ..ProviderInfo::default() });
    }
    let name = std::env::var(OWN_POD).map_err(|_| Error::NoOwnPod)?;
    ProviderInfo::of(api_call("read Purser's own pod", pods.get(&name)).await?)
}

impl Cluster {
    pub(super) async fn connect(
        Settings { out_of_cluster, storage }: Settings,
    ) -> Result<Arc<Self>, Error> {
        let client = client().await?;
        let pods = Api::default_namespaced(client.clone());
        let provider = provider_info(&pods, out_of_cluster).await?;
        let claims = Claims::new(Api::default_namespaced(client), provider.name.clone(), storage);
        let cluster = Arc::new(Self { pods, claims, provider, in_use: watch::Sender::default() });

        // A leftover pod may still use a rotating secret, so wait for it to end before a new
        // container can get the same secret.
        let deadline = Instant::now() + PROXY_EXIT_TIME;
        while cluster.delete_leftovers().await? > 0 && Instant::now() < deadline {
            sleep(LEFTOVER_POLL).await;
        }
        actix::spawn(Self::keep_deleting_leftovers(Arc::downgrade(&cluster)));
        Ok(cluster)
    }

    /// Uses a grace period of 1 s. With 0, Kubernetes would remove the object while the pod's
    /// processes may still run.
    pub(super) async fn delete(&self, pod: &str) -> Result<(), Error> {
        let soon = DeleteParams::default().grace_period(1);
        let delete = async { none_if("NotFound", self.pods.delete(pod, &soon).await) };
        api_call("delete a pod", delete).await.map(drop)
    }

    /// Deletes this provider's pods that belong to no run, and returns how many it found.
    async fn delete_leftovers(&self) -> Result<usize, Error> {
        let label = format!("{}={}", super::names::PROVIDER, self.provider.name);
        let ours = ListParams::default().labels(&label);
        let mut pods = api_call("list the pods", self.pods.list_metadata(&ours)).await?.items;
        pods.retain(|pod| !self.in_use.borrow().contains(&pod.name_any()));
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            info!(actor = "provider", "deleting the leftover pod {}", pod.name_any());
            self.delete(&pod.name_any()).await?;
        }
        Ok(pods.len())
    }

    /// Runs at intervals, because the request to delete a run's pod may have failed.
    async fn keep_deleting_leftovers(cluster: Weak<Self>) {
        loop {
            sleep(CLEANUP_INTERVAL).await;
            let Some(cluster) = cluster.upgrade() else { return };
            if let Err(error) = cluster.delete_leftovers().await {
                warn!(actor = "provider", "{error}");
            }
        }
    }
}
