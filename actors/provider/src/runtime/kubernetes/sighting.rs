//! What a pod's status means for its run.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodStatus};
use purser_wire::payload::pod::LINK_PORT;
use purser_wire::payload::run::Exit;

use super::manifest::{MAIN, PREPARE};

const PULL_FAILURES: [&str; 5] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "RegistryUnavailable",
];
const KILLED: i32 = 128 + libc::SIGKILL;

/// A pod, as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Sighting {
    pub(super) stage: Stage,
    /// The cluster is taking it away, or has.
    pub(super) removal: Option<Removal>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Pending,
    /// No node has room for it, in the scheduler's words.
    Unplaced(String),
    Unpulled {
        image: String,
        answer: String,
    },
    Uncreated(String),
    /// The proxy listens, or soon will. The status may lag behind it.
    Prepared {
        address: SocketAddr,
        certificate: String,
        is_running: bool,
    },
    /// Its processes are gone. The message is what the container that failed last wrote.
    Ended {
        exit: Exit,
        message: String,
    },
    /// It is gone, and no kubelet says that its processes are.
    Vanished,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Removal {
    Evicted(String),
    Deleted,
}

impl Stage {
    pub(super) fn is_over(&self) -> bool {
        matches!(self, Self::Ended { .. } | Self::Vanished)
    }
}

impl Sighting {
    pub(super) fn of(pod: Option<&Pod>) -> Self {
        let Some(pod) = pod else {
            return Self { stage: Stage::Vanished, removal: Some(Removal::Deleted) };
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
            Some("ContainerStatusUnknown") => Stage::Vanished,
            _ => Stage::Ended { exit: exit(end), message: text(&end.message) },
        };
    }
    if matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        return Stage::Vanished;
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
    let unplaced = || condition(status, "PodScheduled", "False").map(Stage::Unplaced);
    containers().find_map(stuck).or_else(prepared).or_else(unplaced).unwrap_or_default()
}

fn stuck(container: &ContainerStatus) -> Option<Stage> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let (reason, answer) = (waiting.reason.as_deref()?, text(&waiting.message));
    if PULL_FAILURES.contains(&reason) {
        return Some(Stage::Unpulled { image: container.image.clone(), answer });
    }
    reason.ends_with("Error").then_some(Stage::Uncreated(answer))
}

fn terminated(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.as_ref()?.terminated.as_ref()
}

/// The runtime says `OOMKilled` if it lost any process that way, at any time.
fn exit(end: &ContainerStateTerminated) -> Exit {
    match end.exit_code {
        KILLED if end.reason.as_deref() == Some("OOMKilled") => Exit::OutOfMemory,
        code @ 129..=192 => Exit::Signal(code - 128),
        code => Exit::Status(code),
    }
}

/// A kubelet that evicts or refuses a pod says so in its status, and all others in a condition.
fn eviction(status: &PodStatus) -> Option<String> {
    let by_kubelet = status.reason.as_ref().map(|_| text(&status.message));
    by_kubelet.or_else(|| condition(status, "DisruptionTarget", "True"))
}

/// The message of a condition that has this value.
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

    use super::super::manifest::typed;
    use super::*;

    fn ended_with(end: Value) -> Stage {
        let main = json!({ "name": MAIN, "state": { "terminated": end } });
        Sighting::of(Some(&typed(json!({ "status": { "containerStatuses": [main] } })))).stage
    }

    #[test]
    fn a_program_that_outlived_a_childs_death_for_memory_keeps_its_own_status() {
        for (code, exit) in [(3, Exit::Status(3)), (137, Exit::OutOfMemory)] {
            let stage = ended_with(json!({ "exitCode": code, "reason": "OOMKilled" }));
            assert_eq!(stage, Stage::Ended { exit, message: String::new() });
        }
    }

    #[test]
    fn an_end_that_no_kubelet_saw_is_not_taken_for_the_end_of_the_processes() {
        let unknown = ended_with(json!({ "exitCode": 137, "reason": "ContainerStatusUnknown" }));
        let failed = Sighting::of(Some(&typed(json!({ "status": { "phase": "Failed" } }))));
        assert_eq!([unknown, failed.stage], [Stage::Vanished, Stage::Vanished]);
    }
}
