//! Under `tests/kubernetes/run`, each test's containers are pods in a namespace of its own. The
//! daemon runs on the node, where the test can signal it and see the pods' processes.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};
use std::{env, fs};

use serde_json::Value;

use super::{Process, Running, wait_until};

pub(crate) fn is_in_use() -> bool {
    env::var_os("E2E_RUNTIME").is_some_and(|runtime| runtime == "kubernetes")
}

/// The cluster's registry, which has `box`, `everything`, `pause` and `purser`.
pub(crate) fn registry() -> String {
    env::var("REGISTRY").expect("this test runs under tests/kubernetes/run")
}

/// The certificate with which a daemon checks that registry.
pub(super) fn authority() -> String {
    fs::read_to_string(env::var_os("SSL_CERT_FILE").unwrap()).unwrap()
}

/// Puts the network namespace of a process or a thread on the pods' bridge, if there is a cluster.
pub(super) fn plug_in(id: u32) {
    const SCRIPT: &str = "
        nsenter --net --target 1 ip link add plug$1 master cni0 up type veth peer name node netns $0
        nsenter --net --target $0 ip address add 10.88.255.$1/16 dev node
        nsenter --net --target $0 ip link set node up";
    static NEXT_HOST: AtomicU8 = AtomicU8::new(1);
    if is_in_use() {
        let host = NEXT_HOST.fetch_add(1, Ordering::Relaxed);
        let mut plug = Command::new("sh");
        plug.args(["-ec", SCRIPT, &id.to_string(), &host.to_string()]);
        Running::spawn(plug).ok();
    }
}

/// The PID 1 of a run's pod.
pub(super) fn proxy_of(run: &str) -> Option<Process> {
    let mut find = Command::new("kubectl");
    find.args(["get", "pods", "--all-namespaces", "--selector", &format!("purser/run={run}")]);
    find.args(["--output", "jsonpath={.items[0].metadata.uid}"]);
    let pod = Running::spawn(find).ok();
    Process::all()
        .find(|it| it.file("cmdline") == "/dev/purser/proxy\0" && it.file("cgroup").contains(&pod))
}

pub(crate) struct Namespace {
    kubeconfig: PathBuf,
}

impl Namespace {
    /// Makes `shared` in `folder` a link to what the volume `shared` holds.
    pub(super) fn create(folder: &Path) -> Self {
        let name = folder.file_name().unwrap().to_str().unwrap().to_lowercase();
        let cluster = PathBuf::from(env::var_os("CLUSTER").unwrap());
        let namespace = Self { kubeconfig: cluster.join(format!("{name}.conf")) };
        fs::copy(env::var_os("KUBECONFIG").unwrap(), &namespace.kubeconfig).unwrap();
        namespace.kubectl(&["config", "set-context", "--current", "--namespace", &name]).ok();
        namespace.kubectl(&["create", "namespace", &name]).ok();
        wait_until("the namespace's account", || {
            namespace.kubectl(&["get", "serviceaccount", "default"]).wait().success()
        });
        let shared = cluster.join("volumes").join(name).join("shared/data");
        fs::create_dir_all(&shared).unwrap();
        symlink(shared, folder.join("shared")).unwrap();
        namespace
    }

    pub(super) fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    pub(crate) fn kubectl(&self, arguments: &[&str]) -> Running {
        let mut command = Command::new("kubectl");
        command.args(arguments).env("KUBECONFIG", &self.kubeconfig);
        Running::spawn(command)
    }

    #[track_caller]
    pub(crate) fn pods(&self) -> Vec<Value> {
        let list = self.kubectl(&["get", "pods", "--output", "json"]).json();
        list["items"].as_array().unwrap().clone()
    }

    pub(super) fn has(&self, container: Process) -> bool {
        let cgroups = container.file("cgroup");
        self.pods().iter().any(|pod| cgroups.contains(pod["metadata"]["uid"].as_str().unwrap()))
    }

    /// Waits until there is one pod, in which the proxy runs.
    #[track_caller]
    #[cfg(feature = "kubernetes")]
    pub(crate) fn pod(&self) -> Value {
        super::wait_for("one running pod", || match &self.pods()[..] {
            [pod] if pod["status"]["phase"] == "Running" => Some(pod.clone()),
            _ => None,
        })
    }

    /// Waits until no pod is running. The pod objects of a killed daemon have no owner, so they
    /// stay until the daemon is started again.
    #[track_caller]
    pub(super) fn wait_until_nothing_runs(&self) {
        let has_ended =
            |pod: &Value| matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        wait_until("the pods to end", || self.pods().iter().all(has_ended));
    }
}
