//! Builds the manifest of the pod for one container.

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
use crate::runtime::{CAPABILITIES, ContainerSpec, DEFAULT_CPUS, DEFAULT_PATH, Root, is_reserved};

pub(super) const PREPARE: &str = "prepare";
const SEED: &str = "seed";
pub(super) const MAIN: &str = "main";

/// The name of the container that runs Purser, in the provider's own pod.
const OWN_CONTAINER: &str = "purser";

/// The folder under which the `seed` container mounts the volumes that it fills.
const SEED_MOUNTS: &str = "/dev/purser-volumes";

/// A pod's resource requests. They are far below its limits, because most tools are idle.
const REQUESTED_MEMORY: u64 = 64 << 20;
const REQUESTED_MILLICORES: u64 = 10;

/// Added to the `disk` ceiling, because the kubelet also counts the proxy's binary and the logs.
const DISK_OVERHEAD: u64 = 32 << 20;

/// How long an evicted or deleted pod has to finish its work and return its rotated secrets.
const GRACE_SECONDS: u32 = 20;

/// The facts about the provider that go into the manifest of each pod that it creates.
#[derive(Debug, Default)]
pub(super) struct ProviderInfo {
    pub(super) name: String,
    pub(super) image: String,
    pub(super) pull_policy: Option<String>,
    pub(super) pull_secrets: Option<Vec<LocalObjectReference>>,
    /// The provider's own pod. When that is deleted, Kubernetes deletes the pods that it owns.
    pub(super) owner: Option<OwnerReference>,
}

impl ProviderInfo {
    pub(super) fn of(pod: Pod) -> Result<Self, Error> {
        let (name, owner) = (pod.name_any(), pod.controller_owner_ref(&()));
        // Setting `blockOwnerDeletion` needs a permission that Purser's Role does not give.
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

pub(super) fn pod(
    provider: &ProviderInfo,
    spec: &ContainerSpec,
    token_hash: [u8; 32],
) -> Result<Pod, Error> {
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
        // The provider runs in a pod, so its host's files are those of Purser's own image.
        Root::Host => (&provider.image, provider.pull_policy.as_ref()),
        _ => return Err(Unsupported::LocalImage.into()),
    };
    if let Some(folder) = sandbox.split_folders.first() {
        return Err(Error::RotatingInVolume(folder.clone()));
    }
    let Volumes { mut volumes, mounts, seed_mounts, claims, memory, placeholders, folders } =
        Volumes::of(provider, spec)?;
    volumes.push(json!({ "name": "purser", "emptyDir": {} }));
    let own_mount = json!({ "name": "purser", "mountPath": FOLDER });

    let millicores = (sandbox.cpus.unwrap_or(DEFAULT_CPUS) * 1000.0).clamp(1.0, 1e9) as u64;
    let resources = json!({
        "limits": {
            "cpu": format!("{millicores}m"),
            "memory": spec.memory.to_string(),
            "ephemeral-storage": spec.disk.saturating_add(DISK_OVERHEAD).to_string(),
        },
        "requests": {
            "cpu": format!("{}m", millicores.min(REQUESTED_MILLICORES)),
            "memory": spec.memory.min(REQUESTED_MEMORY).to_string(),
            "ephemeral-storage": DISK_OVERHEAD.to_string(),
        },
    });
    let security_context = |capabilities: &[&str]| {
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
            "env": [{ "name": TASK_VARIABLE, "value": escaped_json(&task) }],
            "resources": resources,
            "securityContext": security_context(&CAPABILITIES),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": mounts,
        })
    };

    let mut init = vec![json!({
        "name": PREPARE,
        "image": provider.image,
        "imagePullPolicy": provider.pull_policy,
        "args": ["prepare-pod", escaped_json(&sandbox.network)],
        "resources": resources,
        "securityContext": security_context(&["NET_ADMIN"]),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [own_mount],
    })];
    let user = || spec.user().to_owned();
    if !seed_mounts.is_empty() {
        let seed = Task::Seed { user: user(), claims, memory, placeholders, folders };
        init.push(proxy(SEED, seed, seed_mounts));
    }
    let secret_files = sandbox.secret_files.iter().map(ContainerPath::to_path_buf).collect();
    let main = proxy(
        MAIN,
        Task::Serve { user: user(), boot: spec.boot(DEFAULT_PATH), secret_files, token_hash },
        mounts,
    );

    let name = sandbox.name.as_deref().unwrap_or_default();
    Ok(from_json(json!({
        "metadata": {
            "name": names::object(&provider.name, name, &[&spec.run]),
            "labels": {
                names::PROVIDER: provider.name,
                names::NAME: names::slug(name),
                names::RUN: spec.run,
            },
            "ownerReferences": provider.owner.as_slice(),
        },
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "imagePullSecrets": provider.pull_secrets,
            // The provider resolved the image's digest for its own architecture.
            "nodeSelector": { "kubernetes.io/os": "linux", "kubernetes.io/arch": Arch::default() },
            "hostname": names::slug(name),
            "dnsPolicy": "None",
            "dnsConfig": { "nameservers": [RESOLVER] },
            "securityContext": {
                // The proxy runs as root, and starts the program as the image's user.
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
    placeholders: Vec<PathBuf>,
    folders: Vec<PathBuf>,
}

impl Volumes {
    fn of(provider: &ProviderInfo, spec: &ContainerSpec) -> Result<Self, Error> {
        let mut all = Self::default();
        // For each claim: its path in the main container, and its path in the `seed` container.
        let mut contents: Vec<(&ContainerPath, PathBuf)> = Vec::new();
        let mut volumes: Vec<_> = spec.sandbox.volumes.iter().collect();
        volumes.sort_by_key(|volume| &volume.path);
        for volume in volumes {
            // `pod` has refused host paths already.
            let VolumeSource::Named(name) = &volume.source else { continue };
            let claim = names::claim(&provider.name, &spec.identity, name);
            // A pod that lists one claim as two volumes never starts, so reuse the first.
            let source = json!({ "claimName": claim });
            let known = all.volumes.iter().position(|it| it["persistentVolumeClaim"] == source);
            let name = known.map_or_else(|| all.add("persistentVolumeClaim", source), Self::name);
            all.mounts.push(json!({
                "name": name,
                "mountPath": mount_path(&volume.path)?,
                "subPath": CLAIM_CONTENT,
                "readOnly": volume.read_only,
            }));
            // A new volume starts as a copy of the image's folder. Inside another volume it
            // starts empty.
            let is_image = !contents.iter().any(|(outer, _)| volume.path.starts_with(outer));
            let seeded = Path::new(SEED_MOUNTS).join(name);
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
            all.mounts.push(json!({ "name": name, "mountPath": mount_path(path)? }));
            let from = in_claim(path).unwrap_or_else(|| path.to_path_buf());
            all.memory.push(Seed { from: Some(from), volume: Path::new(SEED_MOUNTS).join(name) });
        }
        // The container's root is on the node's disk. To keep secrets off that disk, an empty file
        // in memory is mounted at the path of each secret's file.
        if !spec.sandbox.secret_files.is_empty() {
            let name = all.add("emptyDir", in_memory());
            for (index, file) in spec.sandbox.secret_files.iter().enumerate() {
                let placeholder = index.to_string();
                all.mounts.push(
                    json!({ "name": name, "mountPath": mount_path(file)?, "subPath": placeholder }),
                );
                all.placeholders.push(Path::new(SEED_MOUNTS).join(&name).join(placeholder));
                all.folders.extend(file.split().and_then(|(folder, _)| in_claim(&folder)));
            }
        }
        Ok(all)
    }

    fn add(&mut self, kind: &str, source: Value) -> String {
        let name = Self::name(self.volumes.len());
        self.volumes.push(json!({ "name": name, kind: source }));
        self.seed_mounts
            .push(json!({ "name": name, "mountPath": Path::new(SEED_MOUNTS).join(&name) }));
        name
    }

    fn name(index: usize) -> String {
        format!("volume-{index}")
    }
}

fn mount_path(path: &ContainerPath) -> Result<String, Error> {
    if is_reserved(&path.to_path_buf()) {
        return Err(Error::ReservedPath(path.clone()));
    }
    Ok(path.to_string())
}

/// Escapes each `$` in the JSON, because the kubelet expands `$(NAME)` and `$$` in arguments and variables.
fn escaped_json(value: &impl Serialize) -> String {
    json!(value).to_string().replace('$', r"\u0024")
}

pub(super) fn from_json<T: DeserializeOwned>(manifest: Value) -> T {
    serde_json::from_value(manifest).expect("a manifest's shape does not depend on any input")
}
