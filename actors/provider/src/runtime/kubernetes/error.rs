//! Why a pod did not start.

use std::time::Duration;
use std::{io, iter};

use purser_wire::payload::{ContainerPath, Failure};

use crate::runtime::pod_support::Unsupported;

/// Why the Kubernetes runtime, or one of its pods, did not start.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message describes it")]
pub enum Error {
    #[error("cannot find a cluster: {0}; run Purser in a pod, or set KUBECONFIG")]
    NoCluster(String),
    #[error(
        "Purser does not know its own pod; give its container PURSER_POD, the pod's name, or set \
         `name` and `image` in [provider.kubernetes]"
    )]
    NoOwnPod,
    #[error("the pod {0} has no container named `purser`; give Purser's container that name")]
    NoOwnContainer(String),
    #[error("cannot {action}: {answer}")]
    Api { action: &'static str, answer: String },
    #[error(
        "Purser's account may not {}, in the namespace {namespace}; bind it to the Role of \
         deploy/kubernetes/access.yaml", .lacking.join(", ")
    )]
    Rights { namespace: String, lacking: Vec<String> },

    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    #[error(
        "{0} is in a volume and holds a rotating secret, and a pod cannot save the folder's other \
         files without the secret; move the secret's `file` out of the volume, and mount a volume \
         at each subfolder to keep, as in \"sessions:/login/sessions\""
    )]
    RotatingInVolume(ContainerPath),
    #[error("nothing can be mounted at {0}; choose another path")]
    ReservedTarget(ContainerPath),

    #[error(
        "the node cannot pull the image {image}: {answer:?}; check that nodes reach its registry, \
         and the `imagePullSecrets` of Purser's pod"
    )]
    Pull { image: String, answer: String },
    #[error("the node cannot start the container: {0:?}")]
    Create(String),
    #[error("the container's pod ended before it was ready: {0}")]
    Ended(String),
    #[error("the pod {pod} did not start within {} minutes; `kubectl describe pod` shows why while it waits", .waited.as_secs() / 60)]
    Late { pod: String, waited: Duration },
    #[error(
        "cannot reach the proxy at {0}: {1}; check that network policies let Purser's pod reach \
         that port"
    )]
    Unreachable(std::net::SocketAddr, io::Error),

    #[error("cannot {0}: {1}")]
    Prepare(&'static str, io::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new("runtime", error)
    }
}

/// The API server's own words, or else the innermost cause, such as "connection refused".
pub(super) fn explain(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return status.message.clone();
    }
    let first: &dyn std::error::Error = error;
    iter::successors(Some(first), |error| error.source()).last().unwrap_or(first).to_string()
}

const ANSWER_TIME: Duration = Duration::from_secs(30);

/// Makes one request of the API server. `action` completes "cannot …".
pub(super) async fn ask<T>(
    action: &'static str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    let answer = match tokio::time::timeout(ANSWER_TIME, request).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(error)) => explain(&error),
        Err(_) => format!("the API server did not answer within {ANSWER_TIME:?}"),
    };
    Err(Error::Api { action, answer })
}

/// Turns the refusal with this reason into `None`.
pub(super) fn unless<T>(reason: &str, answer: kube::Result<T>) -> kube::Result<Option<T>> {
    match answer {
        Err(kube::Error::Api(status)) if status.reason == reason => Ok(None),
        answer => answer.map(Some),
    }
}
