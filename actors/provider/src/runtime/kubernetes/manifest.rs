//! A container's pod, as it is written to the API server.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{LocalObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use oci_spec::image::Arch;
use purser_wire::payload::ContainerPath;
use purser_wire::payload::egress::RESOLVER;
use purser_wire::payload::pod::{CLAIM_CONTENT, FOLDER, PROXY, Seed, TASK_VARIABLE, Task};
use purser_wire::payload::sandbox::VolumeSource;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Error, names};
use crate::runtime::pod_support::{Needs, Unsupported};
use crate::runtime::{CAPABILITIES, ContainerSpec, DEFAULT_CPUS, DEFAULT_PATH, Root};

pub(super) const PREPARE: &str = "prepare";
const SEED: &str = "seed";
pub(super) const MAIN: &str = "main";

/// The container of the provider's own pod that runs Purser.
const OWN_CONTAINER: &str = "purser";

/// Where the `seed` container has the volumes.
const SEEDED: &str = "/dev/purser-volumes";

/// A ceiling is no forecast, and most tools are idle. So a pod reserves little.
const RESERVED_MEMORY: u64 = 64 << 20;
const RESERVED_MILLICORES: u64 = 10;

/// The proxy's binary and the logs count as the pod's writes.
const OWN_DISK: u64 = 32 << 20;

/// How long a pod that the cluster takes away has, to finish its work and hand its secrets back.
const NOTICE_SECONDS: u32 = 20;

/// What pods take from their provider.
#[derive(Debug, Default)]
pub(super) struct Home {
    pub(super) name: String,
    pub(super) image: String,
    pub(super) pull_policy: Option<String>,
    pub(super) pull_secrets: Option<Vec<LocalObjectReference>>,
    /// The provider's pod, with which Kubernetes deletes them.
    pub(super) owner: Option<OwnerReference>,
}

impl Home {
    pub(super) fn of(pod: Pod) -> Result<Self, Error> {
        let (name, owner) = (pod.name_any(), pod.controller_owner_ref(&()));
        // Blocking its deletion would take a permission of its own.
        let owner = owner.map(|owner| OwnerReference { block_owner_deletion: None, ..owner });
        let spec = pod.spec.unwrap_or_default();
        let own = spec.containers.into_iter().find(|container| container.name == OWN_CONTAINER);
        let own = own.ok_or_else(|| Error::NoOwnContainer(name.clone()))?;
        Ok(Self {
            name,
            image: own.image.unwrap_or_default(),
            pull_policy: own.image_pull_policy,
            pull_secrets: spec.image_pull_secrets,
            owner,
        })
    }
}

pub(super) fn pod(home: &Home, spec: &ContainerSpec, token_hash: [u8; 32]) -> Result<Pod, Error> {
    let sandbox = &spec.sandbox;
    let needs = Needs {
        image: sandbox.image.as_ref(),
        volumes: &sandbox.volumes,
        required: &sandbox.required,
        has_live_mounts: !spec.fuse_mounts.is_empty(),
    };
    needs.unsupported().next().map_or(Ok(()), Err)?;
    let (image, pull_policy) = match &spec.root {
        Root::Registry(image) => (image, None),
        // To a provider in a pod, that is the host's `/usr`.
        Root::Host => (&home.image, home.pull_policy.as_ref()),
        _ => return Err(Unsupported::LocalImage.into()),
    };
    if let Some(folder) = sandbox.split_folders.first() {
        return Err(Error::RotatingInVolume(folder.clone()));
    }
    let Volumes { mut volumes, mounts, seed_mounts, claims, memory, covers, folders } =
        Volumes::of(home, spec)?;
    volumes.push(json!({ "name": "purser", "emptyDir": {} }));
    let own_mount = json!({ "name": "purser", "mountPath": FOLDER });

    let millicores = (sandbox.cpus.unwrap_or(DEFAULT_CPUS) * 1000.0).clamp(1.0, 1e9) as u64;
    let resources = json!({
        "limits": {
            "cpu": format!("{millicores}m"),
            "memory": spec.memory.to_string(),
            "ephemeral-storage": spec.disk.saturating_add(OWN_DISK).to_string(),
        },
        "requests": {
            "cpu": format!("{}m", millicores.min(RESERVED_MILLICORES)),
            "memory": spec.memory.min(RESERVED_MEMORY).to_string(),
            "ephemeral-storage": OWN_DISK.to_string(),
        },
    });
    let confined = |capabilities: &[&str]| {
        json!({
            "allowPrivilegeEscalation": false,
            "capabilities": { "drop": ["ALL"], "add": capabilities },
        })
    };
    let proxy = |name: &str, task: Task, mut mounts: Vec<Value>| {
        mounts.push(own_mount.clone());
        json!({
            "name": name,
            "image": image,
            "imagePullPolicy": pull_policy,
            "command": [PROXY],
            "workingDir": "/",
            "env": [{ "name": TASK_VARIABLE, "value": verbatim(&task) }],
            "resources": resources,
            "securityContext": confined(&CAPABILITIES),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": mounts,
        })
    };

    let mut init = vec![json!({
        "name": PREPARE,
        "image": home.image,
        "imagePullPolicy": home.pull_policy,
        "args": ["prepare-pod", verbatim(&sandbox.network)],
        "resources": resources,
        "securityContext": confined(&["NET_ADMIN"]),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [own_mount],
    })];
    let user = || spec.user().to_owned();
    if !seed_mounts.is_empty() {
        let seed = Task::Seed { user: user(), claims, memory, covers, folders };
        init.push(proxy(SEED, seed, seed_mounts));
    }
    let covered = sandbox.secret_files.iter().map(ContainerPath::to_path_buf).collect();
    let main = proxy(
        MAIN,
        Task::Serve { user: user(), boot: spec.boot(DEFAULT_PATH), covered, token_hash },
        mounts,
    );

    let name = sandbox.name.as_deref().unwrap_or_default();
    Ok(typed(json!({
        "metadata": {
            "name": names::object(&home.name, name, &[&spec.run]),
            "labels": {
                names::PROVIDER: home.name,
                names::NAME: names::slug(name),
                names::RUN: spec.run,
            },
            "ownerReferences": home.owner.as_slice(),
        },
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": NOTICE_SECONDS,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "imagePullSecrets": home.pull_secrets,
            // The digest is that of the image for this kind of machine.
            "nodeSelector": { "kubernetes.io/os": "linux", "kubernetes.io/arch": Arch::default() },
            "hostname": names::slug(name),
            "dnsPolicy": "None",
            "dnsConfig": { "nameservers": [RESOLVER] },
            "securityContext": {
                // The proxy's. It starts the program as the image's user.
                "runAsUser": 0,
                "runAsGroup": 0,
                "seccompProfile": { "type": "RuntimeDefault" },
                "sysctls": [{ "name": "net.ipv4.ip_unprivileged_port_start", "value": "0" }],
            },
            "initContainers": init,
            "containers": [main],
            "volumes": volumes,
        },
    })))
}

#[derive(Default)]
struct Volumes {
    volumes: Vec<Value>,
    mounts: Vec<Value>,
    seed_mounts: Vec<Value>,
    claims: Vec<Seed>,
    memory: Vec<Seed>,
    covers: Vec<PathBuf>,
    folders: Vec<PathBuf>,
}

impl Volumes {
    fn of(home: &Home, spec: &ContainerSpec) -> Result<Self, Error> {
        let mut all = Self::default();
        // Each claim's path in the container, and where the `seed` container has its content.
        let mut contents: Vec<(&ContainerPath, PathBuf)> = Vec::new();
        let mut volumes: Vec<_> = spec.sandbox.volumes.iter().collect();
        volumes.sort_by_key(|volume| &volume.path);
        for volume in volumes {
            // `pod` has refused host paths already.
            let VolumeSource::Named(name) = &volume.source else { continue };
            let claim = names::claim(&home.name, &spec.identity, name);
            // A pod that names a claim twice never starts.
            let source = json!({ "claimName": claim });
            let known = all.volumes.iter().position(|it| it["persistentVolumeClaim"] == source);
            let name = known.map_or_else(|| all.add("persistentVolumeClaim", source), Self::name);
            all.mounts.push(json!({
                "name": name,
                "mountPath": target(&volume.path)?,
                "subPath": CLAIM_CONTENT,
                "readOnly": volume.read_only,
            }));
            // Only the image seeds it, not an outer volume that happens to be there.
            let is_image = !contents.iter().any(|(outer, _)| volume.path.starts_with(outer));
            let seeded = Path::new(SEEDED).join(name);
            contents.push((&volume.path, seeded.join(CLAIM_CONTENT)));
            let from = is_image.then(|| volume.path.to_path_buf());
            all.claims.push(Seed { from, volume: seeded });
        }
        let in_claim = |path: &ContainerPath| {
            let (outer, content) = contents.iter().rfind(|(outer, _)| path.starts_with(outer))?;
            Some(content.join(path.components()[outer.components().len()..].join("/")))
        };
        let in_memory = || json!({ "medium": "Memory", "sizeLimit": spec.memory.to_string() });
        for path in spec.sandbox.whole_memory_folders() {
            let name = all.add("emptyDir", in_memory());
            all.mounts.push(json!({ "name": name, "mountPath": target(path)? }));
            let from = in_claim(path).unwrap_or_else(|| path.to_path_buf());
            all.memory.push(Seed { from: Some(from), volume: Path::new(SEEDED).join(name) });
        }
        // The container's root lies on the node's disk too, so every secret's file gets a cover.
        if !spec.sandbox.secret_files.is_empty() {
            let name = all.add("emptyDir", in_memory());
            for (place, file) in spec.sandbox.secret_files.iter().enumerate() {
                let cover = place.to_string();
                all.mounts
                    .push(json!({ "name": name, "mountPath": target(file)?, "subPath": cover }));
                all.covers.push(Path::new(SEEDED).join(&name).join(cover));
                all.folders.extend(file.split().and_then(|(folder, _)| in_claim(&folder)));
            }
        }
        Ok(all)
    }

    fn add(&mut self, kind: &str, source: Value) -> String {
        let name = Self::name(self.volumes.len());
        self.volumes.push(json!({ "name": name, kind: source }));
        self.seed_mounts.push(json!({ "name": name, "mountPath": Path::new(SEEDED).join(&name) }));
        name
    }

    fn name(place: usize) -> String {
        format!("volume-{place}")
    }
}

fn target(path: &ContainerPath) -> Result<String, Error> {
    let at = path.to_path_buf();
    let is_system = ["/dev", "/proc", "/sys"].iter().any(|system| at.starts_with(system));
    if is_system && !at.starts_with("/dev/shm") {
        return Err(Error::ReservedTarget(path.clone()));
    }
    Ok(path.to_string())
}

/// JSON with no `$`, since the kubelet expands `$(NAME)` and `$$` in arguments and variables.
fn verbatim(value: &impl Serialize) -> String {
    json!(value).to_string().replace('$', r"\u0024")
}

pub(super) fn typed<T: DeserializeOwned>(manifest: Value) -> T {
    serde_json::from_value(manifest).expect("a manifest's shape does not depend on any input")
}
