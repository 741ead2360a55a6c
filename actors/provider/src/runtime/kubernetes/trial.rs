//! Asks the cluster whether Purser could work there. It changes nothing, so a provider may be up.

use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::api::PostParams;
use kube::{Api, Client};
use purser_wire::payload::sandbox::Sandbox;
use serde_json::json;

use super::error::{Error, ask};
use super::{Settings, cluster, manifest};
use crate::runtime::{ContainerSpec, ImageProcess, Root};

const RIGHTS: [(&str, &[&str]); 2] = [
    ("pods", &["create", "get", "list", "watch", "delete"]),
    ("persistentvolumeclaims", &["create", "get", "list", "delete"]),
];

/// An API server that has answered.
pub struct Trial {
    client: Client,
    /// Such as `v1.34.1`.
    pub version: String,
}

impl Trial {
    /// Reaches the cluster as the runtime does.
    pub async fn begin() -> Result<Self, Error> {
        let client = cluster::client().await?;
        let version = ask("reach the API server", client.apiserver_version()).await?.git_version;
        Ok(Self { client, version })
    }

    /// Where Purser's pods go.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Fails with every right that the runtime needs and lacks.
    pub async fn check_rights(&self) -> Result<(), Error> {
        let reviews: Api<SelfSubjectAccessReview> = Api::all(self.client.clone());
        let (namespace, mut lacking) = (self.namespace().to_owned(), Vec::new());
        for (resource, verbs) in RIGHTS {
            for verb in verbs {
                let wanted = json!({ "namespace": namespace, "resource": resource, "verb": verb });
                let review = manifest::typed(json!({ "spec": { "resourceAttributes": wanted } }));
                let review =
                    ask("ask for Purser's rights", reviews.create(&PostParams::default(), &review))
                        .await?;
                if !review.status.is_some_and(|status| status.allowed) {
                    lacking.push(format!("{verb} {resource}"));
                }
            }
        }
        if lacking.is_empty() { Ok(()) } else { Err(Error::Rights { namespace, lacking }) }
    }

    /// Has the namespace's policies and quotas judge a small tool's pod, in a dry run.
    pub async fn check_admission(&self, settings: &Settings) -> Result<(), Error> {
        let pods = Api::default_namespaced(self.client.clone());
        let home = cluster::home(&pods, settings.outside.clone()).await?;
        let spec = ContainerSpec {
            run: "trial".into(),
            identity: String::new(),
            root: Root::Host,
            process: ImageProcess::default(),
            memory: 64 << 20,
            disk: 1 << 20,
            sandbox: Sandbox::default(),
            fuse_mounts: Vec::new(),
        };
        let pod = manifest::pod(&home, &spec, [0; 32])?;
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        ask("create a pod", pods.create(&dry_run, &pod)).await.map(drop)
    }
}
