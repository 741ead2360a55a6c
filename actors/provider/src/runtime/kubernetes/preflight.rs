//! The cluster checks of `purser doctor`. They change nothing, so they can run beside a provider.

use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::api::PostParams;
use kube::{Api, Client};
use purser_wire::payload::sandbox::Sandbox;
use serde_json::json;

use super::error::{Error, api_call};
use super::{Settings, cluster, manifest};
use crate::runtime::{ContainerSpec, ImageProcess, Root};

const RIGHTS: [(&str, &[&str]); 2] = [
    ("pods", &["create", "get", "list", "watch", "delete"]),
    ("persistentvolumeclaims", &["create", "get", "list", "delete"]),
];

/// A connection to an API server, on which the checks run.
pub struct Preflight {
    client: Client,
    /// The server's version, such as `v1.34.1`.
    pub version: String,
}

impl Preflight {
    /// Connects to the cluster in the same way as the runtime.
    pub async fn connect() -> Result<Self, Error> {
        let client = cluster::client().await?;
        let version =
            api_call("reach the API server", client.apiserver_version()).await?.git_version;
        Ok(Self { client, version })
    }

    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Checks the rights that the runtime needs. The error lists all that are missing.
    pub async fn check_rights(&self) -> Result<(), Error> {
        let reviews: Api<SelfSubjectAccessReview> = Api::all(self.client.clone());
        let (namespace, mut missing) = (self.namespace().to_owned(), Vec::new());
        for (resource, verbs) in RIGHTS {
            for verb in verbs {
                let wanted = json!({ "namespace": namespace, "resource": resource, "verb": verb });
                let review =
                    manifest::from_json(json!({ "spec": { "resourceAttributes": wanted } }));
                let review = api_call(
                    "ask for Purser's rights",
                    reviews.create(&PostParams::default(), &review),
                )
                .await?;
                if !review.status.is_some_and(|status| status.allowed) {
                    missing.push(format!("{verb} {resource}"));
                }
            }
        }
        if missing.is_empty() { Ok(()) } else { Err(Error::Rights { namespace, missing }) }
    }

    /// Creates a small pod in a dry run, to see whether the namespace's policies and quotas allow it.
    pub async fn check_admission(&self, settings: &Settings) -> Result<(), Error> {
        let pods = Api::default_namespaced(self.client.clone());
        let provider = cluster::provider_info(&pods, settings.out_of_cluster.clone()).await?;
        let spec = ContainerSpec {
            run: "preflight".into(),
            identity: String::new(),
            root: Root::Host,
            process: ImageProcess::default(),
            memory: 64 << 20,
            disk: 1 << 20,
            sandbox: Sandbox::default(),
            fuse_mounts: Vec::new(),
        };
        let pod = manifest::pod(&provider, &spec, [0; 32])?;
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        api_call("create a pod", pods.create(&dry_run, &pod)).await.map(drop)
    }
}
