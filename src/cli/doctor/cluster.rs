//! Checks the cluster, for `runtime = "kubernetes"`.

use purser_provider::runtime::kubernetes::{Error, Preflight, Settings};

use super::{Report, Verdict};

pub(super) async fn check(report: &mut Report, settings: &Settings) {
    let preflight = match Preflight::connect().await {
        Ok(preflight) => preflight,
        Err(error) => {
            let remedy = "check KUBECONFIG, or in a pod, check its service account and that it can reach the API server";
            return fail(report, "cluster", &error, remedy);
        }
    };
    report.add("cluster", Verdict::Ok, format_args!("Kubernetes {} answers", preflight.version));

    if let Err(error) = preflight.check_rights().await {
        return fail(report, "rights", &error, "check the credentials that Purser has");
    }
    let rights = format!("Purser may manage pods and claims in {}", preflight.namespace());
    report.add("rights", Verdict::Ok, rights);

    match preflight.check_admission(settings).await {
        Ok(()) => report.add("pods", Verdict::Ok, "the namespace admits a pod, in a dry run"),
        Err(error) => {
            let remedy = "give Purser a namespace like that of deploy/kubernetes/namespace.yaml";
            fail(report, "pods", &error, remedy);
        }
    }
}

/// Adds `remedy` to the API server's errors. The other errors include their own.
fn fail(report: &mut Report, check: &'static str, error: &Error, remedy: &str) {
    match error {
        Error::Api { .. } => report.add(check, Verdict::Fail, format_args!("{error}; {remedy}")),
        _ => report.add(check, Verdict::Fail, error),
    }
}
