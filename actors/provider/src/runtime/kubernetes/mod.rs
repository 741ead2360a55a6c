//! The runtime that runs each container as a Kubernetes pod.
//!
//! ```text
//! provider ──create, watch──► API server ──► kubelet ──► prepare ─► seed ─► proxy (PID 1)
//!    └────────────────────────── link, in TLS ───────────────────────────────┘
//! ```
//!
//! The provider and the proxy authenticate each other without putting a secret in any Kubernetes
//! object. The provider makes a token, and writes only its hash to the manifest. The `prepare`
//! container makes the proxy's TLS key, and reports only its certificate in the pod's status.

mod claims;
mod cluster;
mod dial;
mod error;
mod firewall;
mod manifest;
mod names;
mod preflight;
mod prepare;
mod run;
mod state;

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use purser_wire::payload::Failure;

use self::cluster::Cluster;
pub use self::error::Error;
pub use self::names::is_dns_label;
pub use self::preflight::Preflight;
pub use self::prepare::prepare_pod;
use super::pod_support::Unsupported;
use super::{ContainerSpec, Runtime, Started};

/// The settings of `[provider.kubernetes]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// `None` if the provider runs in a pod, from which it then reads its name and image.
    pub out_of_cluster: Option<OutOfCluster>,
    pub storage: Storage,
}

/// The name and image of a provider that does not run in a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutOfCluster {
    /// A DNS label that no other provider in the namespace has.
    pub name: String,
    /// An image of this same version of Purser.
    pub image: String,
}

/// The settings of the PersistentVolumeClaim that is created for a named volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Storage {
    /// `None` is the cluster's default class.
    pub class: Option<String>,
    /// In bytes.
    pub size: u64,
    /// Such as `ReadWriteOnce`.
    pub access_mode: &'static str,
}

/// Runs containers as pods of one namespace.
pub struct Kubernetes(Arc<Cluster>);

impl Kubernetes {
    /// Connects with the kubeconfig that `kubectl` would use, or else with the pod's service
    /// account. Then deletes the pods that an earlier provider of this name left behind.
    pub async fn connect(settings: Settings) -> Result<Self, Error> {
        Cluster::connect(settings).await.map(Self)
    }
}

impl Runtime for Kubernetes {
    fn start(&self, spec: ContainerSpec) -> LocalBoxFuture<'static, Result<Started, Failure>> {
        let cluster = self.0.clone();
        async { Ok(run::start(cluster, spec).await?) }.boxed_local()
    }

    fn pulls_images(&self) -> bool {
        true
    }

    fn refuses_live_files(&self) -> Option<Failure> {
        Some(Error::from(Unsupported::LiveMount).into())
    }

    fn settled(&self) -> LocalBoxFuture<'static, ()> {
        let mut pods = self.0.in_use.subscribe();
        async move { drop(pods.wait_for(HashSet::is_empty).await) }.boxed_local()
    }

    fn volumes(&self, identity: &str) -> LocalBoxFuture<'static, io::Result<Vec<(String, u64)>>> {
        let (cluster, identity) = (self.0.clone(), identity.to_owned());
        async move { cluster.claims.list(&identity).await.map_err(io::Error::other) }.boxed_local()
    }

    fn delete_volume(&self, identity: &str, name: &str) -> LocalBoxFuture<'static, io::Result<()>> {
        self.0.claims.delete(identity, name).boxed_local()
    }
}
