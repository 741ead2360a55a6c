//! Reduces the status that Kubernetes reports for a pod to what its run needs to know.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodStatus};
use purser_wire::payload::pod::LINK_PORT;
use purser_wire::payload::run::Exit;

use super::manifest::{MAIN, PREPARE};
use crate::runtime::exit_of_proxy;

const PULL_FAILURES: [&str; 5] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "RegistryUnavailable",
];
const KILLED: i32 = 128 + libc::SIGKILL;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct PodState {
    pub(super) stage: Stage,
    /// Set once the pod is being evicted or deleted.
    pub(super) removal: Option<Removal>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Pending,
    /// The scheduler found no node for it. Holds the scheduler's message.
    Unschedulable(String),
    /// The node cannot pull an image.
    PullFailed { image: String, message: String },
    /// The node cannot create a container. Holds the kubelet's message.
    CreateFailed(String),
    /// The `prepare` container has finished. The proxy may listen before `is_running` is set.
    Prepared { address: SocketAddr, certificate: String, is_running: bool },
    /// Its processes have exited. The message is the last output of the container that failed.
    Ended { exit: Exit, message: String },
    /// The pod is deleted or finished, but no kubelet has confirmed that its processes exited.
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Removal {
    Evicted(String),
    Deleted,
}

impl Stage {
    pub(super) fn is_over(&self) -> bool {
        matches!(self, Self::Ended { .. } | Self::Lost)
    }
}

impl PodState {
    pub(super) fn of(pod: Option<&Pod>) -> Self {
        let Some(pod) = pod else {
            return Self { stage: Stage::Lost, removal: Some(Removal::Deleted) };
        };
        let deleted = pod.metadata.deletion_timestamp.as_ref().map(|_| Removal::Deleted);
        let status = pod.status.as_ref();
        Self {
            stage: status.map(stage).unwrap_or_default(),
            removal: status.and_then(eviction).map(Removal::Evicted).or(deleted),
        }
    }
}

fn stage(status: &PodStatus) -> Stage {
    let containers =
        || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let named = |name: &str| containers().find(|container| container.name == name);
    let ended = containers().find_map(|container| {
        terminated(container).filter(|end| container.name == MAIN || end.exit_code != 0)
    });
    if let Some(end) = ended {
        return match end.reason.as_deref() {
            Some("ContainerStatusUnknown") => Stage::Lost,
            _ => Stage::Ended { exit: exit(end), message: text(&end.message) },
        };
    }
    if matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        return Stage::Lost;
    }
    let prepared = || {
        Some(Stage::Prepared {
            address: SocketAddr::new(status.pod_ip.as_ref()?.parse().ok()?, LINK_PORT),
            certificate: terminated(named(PREPARE)?)?.message.clone()?,
            is_running: named(MAIN)
                .and_then(|main| main.state.as_ref()?.running.as_ref())
                .is_some(),
        })
    };
    let unschedulable = || condition(status, "PodScheduled", "False").map(Stage::Unschedulable);
    containers()
        .find_map(start_failure)
        .or_else(prepared)
        .or_else(unschedulable)
        .unwrap_or_default()
}

fn start_failure(container: &ContainerStatus) -> Option<Stage> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let (reason, message) = (waiting.reason.as_deref()?, text(&waiting.message));
    if PULL_FAILURES.contains(&reason) {
        return Some(Stage::PullFailed { image: container.image.clone(), message });
    }
    reason.ends_with("Error").then_some(Stage::CreateFailed(message))
}

fn terminated(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.as_ref()?.terminated.as_ref()
}

/// The reason is `OOMKilled` if any process of the container was ever killed for memory, so it
/// counts only if the container itself ended by SIGKILL.
fn exit(end: &ContainerStateTerminated) -> Exit {
    match end.exit_code {
        KILLED if end.reason.as_deref() == Some("OOMKilled") => Exit::OutOfMemory,
        code => exit_of_proxy(code),
    }
}

/// Returns why the pod was evicted. A kubelet that evicts or refuses a pod sets `status.reason`.
/// Other causes, such as a drain, add the condition `DisruptionTarget`.
fn eviction(status: &PodStatus) -> Option<String> {
    let by_kubelet = status.reason.as_ref().map(|_| text(&status.message));
    by_kubelet.or_else(|| condition(status, "DisruptionTarget", "True"))
}

/// Returns the message of the condition `kind`, if its status is `value`.
fn condition(status: &PodStatus, kind: &str, value: &str) -> Option<String> {
    let mut conditions = status.conditions.iter().flatten();
    conditions.find(|it| it.type_ == kind && it.status == value).map(|it| text(&it.message))
}

fn text(message: &Option<String>) -> String {
    message.as_deref().unwrap_or_default().trim().to_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::manifest::from_json;
    use super::*;

    fn ended_with(end: Value) -> Stage {
        let main = json!({ "name": MAIN, "state": { "terminated": end } });
        PodState::of(Some(&from_json(json!({ "status": { "containerStatuses": [main] } })))).stage
    }

    #[test]
    fn a_program_keeps_its_exit_status_if_only_its_child_was_killed_for_memory() {
        for (code, exit) in [(3, Exit::Status(3)), (137, Exit::OutOfMemory)] {
            let stage = ended_with(json!({ "exitCode": code, "reason": "OOMKilled" }));
            assert_eq!(stage, Stage::Ended { exit, message: String::new() });
        }
    }

    #[test]
    fn a_pod_is_lost_if_no_kubelet_confirms_that_its_processes_exited() {
        let unknown = ended_with(json!({ "exitCode": 137, "reason": "ContainerStatusUnknown" }));
        let failed = PodState::of(Some(&from_json(json!({ "status": { "phase": "Failed" } }))));
        assert_eq!([unknown, failed.stage], [Stage::Lost, Stage::Lost]);
    }
}
