//! The provider's place in the cluster, and the collecting of pods that no run has.

use std::collections::HashSet;
use std::rc::{Rc, Weak};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};
use purser_wire::LOST_LINK_SILENCE;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::claims::Claims;
use super::error::{Error, ask, explain, unless};
use super::manifest::Home;
use super::{Outside, Settings};

/// The environment variable that names the provider's own pod.
const OWN_POD: &str = "PURSER_POD";

/// By when a proxy that has lost its link has exited, whatever the API server knows of it.
pub(super) const PRESUMED_DEAD: Duration = LOST_LINK_SILENCE.saturating_mul(2);

const COLLECT_INTERVAL: Duration = Duration::from_secs(60);
const LEFTOVER_POLL: Duration = Duration::from_millis(250);

pub(super) struct Cluster {
    pub(super) pods: Api<Pod>,
    pub(super) claims: Claims,
    pub(super) home: Home,
    /// The names of the pods that a run has, or is about to create.
    pub(super) in_use: watch::Sender<HashSet<String>>,
}

pub(super) async fn client() -> Result<Client, Error> {
    // It fails only if a provider is installed already.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is small")]
    rustls::crypto::ring::default_provider().install_default().ok();
    Client::try_default().await.map_err(|error| Error::NoCluster(explain(&error)))
}

pub(super) async fn home(pods: &Api<Pod>, outside: Option<Outside>) -> Result<Home, Error> {
    if let Some(Outside { name, image }) = outside {
        return Ok(Home { name, image, ..Home::default() });
    }
    let name = std::env::var(OWN_POD).map_err(|_| Error::NoOwnPod)?;
    Home::of(ask("read Purser's own pod", pods.get(&name)).await?)
}

impl Cluster {
    pub(super) async fn connect(
        Settings { outside, storage }: Settings,
    ) -> Result<Rc<Self>, Error> {
        let client = client().await?;
        let pods = Api::default_namespaced(client.clone());
        let home = home(&pods, outside).await?;
        let claims = Claims::new(Api::default_namespaced(client), home.name.clone(), storage);
        let cluster = Rc::new(Self { pods, claims, home, in_use: watch::Sender::default() });

        // A leftover may hold a rotating secret, which a new container must not get meanwhile.
        let deadline = Instant::now() + PRESUMED_DEAD;
        while cluster.collect().await? > 0 && Instant::now() < deadline {
            sleep(LEFTOVER_POLL).await;
        }
        actix::spawn(Self::keep_collecting(Rc::downgrade(&cluster)));
        Ok(cluster)
    }

    /// A grace of zero would remove the object without waiting for its processes.
    pub(super) async fn delete(&self, pod: &str) -> Result<(), Error> {
        let soon = DeleteParams::default().grace_period(1);
        let delete = async { unless("NotFound", self.pods.delete(pod, &soon).await) };
        ask("delete a pod", delete).await.map(drop)
    }

    /// Deletes this provider's pods that no run has, and says how many there were.
    async fn collect(&self) -> Result<usize, Error> {
        let label = format!("{}={}", super::names::PROVIDER, self.home.name);
        let ours = ListParams::default().labels(&label);
        let mut pods = ask("list the pods", self.pods.list_metadata(&ours)).await?.items;
        pods.retain(|pod| !self.in_use.borrow().contains(&pod.name_any()));
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            info!(actor = "provider", "deleting the leftover pod {}", pod.name_any());
            self.delete(&pod.name_any()).await?;
        }
        Ok(pods.len())
    }

    /// Catches the pods whose deletion the API server missed.
    async fn keep_collecting(cluster: Weak<Self>) {
        loop {
            sleep(COLLECT_INTERVAL).await;
            let Some(cluster) = cluster.upgrade() else { return };
            if let Err(error) = cluster.collect().await {
                warn!(actor = "provider", "{error}");
            }
        }
    }
}
