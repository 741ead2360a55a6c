//! The errors of the Kubernetes runtime, and helpers that turn API errors into them.

use std::io;
use std::time::Duration;

use purser_wire::payload::{ContainerPath, Failure};

use crate::cause::innermost;
use crate::runtime::pod_support::Unsupported;

/// Why the Kubernetes runtime, or one of its pods, did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find a cluster: {0}; run Purser in a pod, or set KUBECONFIG")]
    NoCluster(String),
    #[error(
        "Purser does not know which pod it runs in; set the variable PURSER_POD to the pod's \
         name, or set `name` and `image` in [provider.kubernetes]"
    )]
    NoOwnPod,
    #[error("the pod {0} has no container named `purser`; give Purser's container that name")]
    NoOwnContainer(String),
    #[error("cannot {action}: {message}")]
    Api { action: &'static str, message: String },
    #[error(
        "Purser's account may not {}, in the namespace {namespace}; bind it to the Role of \
         deploy/kubernetes/access.yaml", .missing.join(", ")
    )]
    Rights { namespace: String, missing: Vec<String> },

    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    #[error(
        "{0} is in a volume and holds a rotating secret, and a pod cannot save the folder's other \
         files without the secret; move the secret's `file` out of the volume, and mount a volume \
         at each subfolder to keep, as in \"sessions:/login/sessions\""
    )]
    RotatingInVolume(ContainerPath),
    #[error("nothing can be mounted at {0}; choose another path")]
    ReservedPath(ContainerPath),

    #[error(
        "the node cannot pull the image {image}: {message:?}; check that nodes reach its registry, \
         and the `imagePullSecrets` of Purser's pod"
    )]
    Pull { image: String, message: String },
    #[error("the node cannot start the container: {0:?}")]
    Create(String),
    #[error("the container's pod ended before it was ready: {0}")]
    Ended(String),
    #[error("the pod {pod} did not start within {} minutes and was deleted; to see why, run `kubectl describe pod` during the next attempt", .waited.as_secs() / 60)]
    StartTimeout { pod: String, waited: Duration },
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

/// Returns the API server's message, or else the innermost cause, such as "connection refused".
pub(super) fn cause_of(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return status.message.clone();
    }
    innermost(error).to_string()
}

const API_TIMEOUT: Duration = Duration::from_secs(30);

/// Awaits one request to the API server, with a timeout. An error reads "cannot `action`: …".
pub(super) async fn api_call<T>(
    action: &'static str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    let message = match tokio::time::timeout(API_TIMEOUT, request).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => cause_of(&error),
        Err(_) => format!("the API server did not answer within {API_TIMEOUT:?}"),
    };
    Err(Error::Api { action, message })
}

/// Turns an API error that has this reason, such as `NotFound`, into `Ok(None)`.
pub(super) fn none_if<T>(reason: &str, result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.reason == reason => Ok(None),
        result => result.map(Some),
    }
}
