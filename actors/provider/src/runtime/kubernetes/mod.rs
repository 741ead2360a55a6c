//! The runtime that makes each container a pod.
//!
//! ```text
//! provider ──create, watch──► API server ──► kubelet ──► prepare ─► seed ─► proxy (PID 1)
//!    └────────────────────────── link, in TLS ───────────────────────────────┘
//! ```
//!
//! No secret of the link is in an object either. The provider makes a token, and the manifest has
//! its hash. The `prepare` container makes the proxy's key, and the pod's status has its certificate.

mod claims;
mod cluster;
mod dial;
mod error;
mod firewall;
mod manifest;
mod names;
mod prepare;
mod run;
mod sighting;
mod trial;

use std::collections::HashSet;
use std::io;
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use purser_wire::payload::Failure;

use self::cluster::Cluster;
pub use self::error::Error;
pub use self::names::is_dns_label;
pub use self::prepare::prepare_pod;
pub use self::trial::Trial;
use super::pod_support::Unsupported;
use super::{ContainerSpec, Runtime, Started};

/// What the Kubernetes runtime is started with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// What a provider says of itself when it has no pod of its own to read that from.
    pub outside: Option<Outside>,
    /// What new claims ask for.
    pub storage: Storage,
}

/// A provider that runs in no pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outside {
    /// A DNS label that no other provider in the namespace has.
    pub name: String,
    /// An image of this same version of Purser.
    pub image: String,
}

/// What the claim of a named volume asks for.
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
pub struct Kubernetes(Rc<Cluster>);

impl Kubernetes {
    /// Reaches the cluster as `kubectl` would, or else as the pod's service account, and ends the
    /// pods that an earlier provider of this name left there.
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
