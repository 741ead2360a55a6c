//! Finds problems in a config that loads, such as a missing folder. The daemon still starts with
//! such a config, and refuses to start only the agents and tools that have a problem.

use std::cell::LazyCell;

use purser_daemon::OwnVolumes;
use purser_daemon::config::{
    AgentConfig, Config, ContainerConfig, Lifetime, Placement, ServiceScope, ToolConfig,
};
use purser_provider::images::LockFile;
use purser_provider::runtime::pod_support::{Needs, Unsupported};
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::sandbox::VolumeSource;

use super::agents::{self, DeclaredSecret};
use super::error::{Checked, ConfigError, Problem};
use super::nearest::is_typo;
use super::node::{Node, Table};
use super::{Loaded, RuntimeConfig, volumes};

/// Returns the problems in the file's order. `loaded` was read from `root`.
pub(super) fn problems(root: &Table, loaded: &Loaded) -> Checked<Vec<Problem>> {
    let config = &loaded.daemon;
    let has_pods = loaded.runtime != RuntimeConfig::Embedded;
    let unavailable = |entry: &Table, container: &ContainerConfig| match container.placement {
        Placement::Embedded if has_pods => unsupported_in_a_pod(entry, container),
        _ => missing_paths(entry, container),
    };
    let mut problems = Vec::new();
    for (node, tool) in root.table("tools")?.nodes().zip(config.tools.values()) {
        if tool.is_enabled {
            problems.extend(unavailable(node.table()?, &tool.container)?);
            problems.extend(node.table()?.get("project").filter(|_| has_pods).map(|key| {
                key.problem("a pod cannot mount a folder of this machine", "remove `project`")
            }));
        }
    }
    for (node, agent) in root.table("agents")?.nodes().zip(config.agents.values()) {
        let table = agents::keys(root, node)?;
        if let Some(container) = &agent.container {
            problems.extend(unavailable(&table, container)?);
        }
        problems.extend(unbound(node, agent, config));
        for (item, tool) in agents::listed(&table, &agent.tools)? {
            problems.extend(binding_conflict(item, &node.key, agent, &config.tools[tool], config));
        }
    }
    let is_unused =
        |node: &&Node| config.containers().all(|(_, it)| !it.volume_sizes.contains_key(&node.key));
    let own = LazyCell::new(|| OwnVolumes::of(config));
    problems.extend(root.table("volumes")?.nodes().filter(is_unused).map(|node| {
        // A home is often written with only the tool's name.
        let tool = node.key.split_once('@').map(|(_, tool)| format!(".{tool}"));
        let remedy = match tool.and_then(|tool| own.names().find(|it| it.ends_with(&tool))) {
            Some(home) => format!("a tool's home has its agent's name too, as in {home:?}"),
            None => "correct its name, or remove the table".into(),
        };
        node.problem("no agent or tool has this volume", remedy)
    }));
    problems.sort_by(|a, b| (a.at, &a.cause).cmp(&(b.at, &b.cause)));
    // A problem in a template is found once for each agent that uses the template.
    problems.dedup_by(|a, b| (a.at, &a.cause) == (b.at, &b.cause));
    Ok(problems)
}

/// Only a config with packages needs its lock file.
pub(super) fn unreadable_lock(Loaded { path, daemon, .. }: &Loaded) -> Option<ConfigError> {
    daemon.containers().find(|(_, it)| matches!(it.image, ImageSource::Package(_)))?;
    let error = LockFile::of(path, &daemon.state_dir).check().err()?;
    Some(ConfigError::Lock(error.to_string()))
}

fn missing_paths(entry: &Table, container: &ContainerConfig) -> Checked<Vec<Problem>> {
    let image = match &container.image {
        ImageSource::Oci { folder: path, .. }
        | ImageSource::OciArchive(path)
        | ImageSource::DockerArchive(path)
        | ImageSource::Rootfs(path) => entry.get("image").zip(Some(path)),
        ImageSource::Registry(_)
        | ImageSource::DockerDaemon(_)
        | ImageSource::Host
        | ImageSource::Package(_) => None,
    };
    let volumes = volumes::nodes(entry)?.iter().zip(&container.volumes);
    let volumes = volumes.filter_map(|(node, volume)| match &volume.source {
        VolumeSource::Host(path) => Some((node, path)),
        VolumeSource::Named(_) => None,
    });
    let problems = image.into_iter().chain(volumes).filter_map(|(node, path)| {
        let cause = format!("{}: {}", path.display(), path.metadata().err()?);
        Some(node.problem(
            cause,
            "create it, or correct the path; a relative one starts at the config's folder",
        ))
    });
    Ok(problems.collect())
}

/// Points at the key of each setting that the Kubernetes runtime would refuse.
fn unsupported_in_a_pod(entry: &Table, container: &ContainerConfig) -> Checked<Vec<Problem>> {
    let (volumes, mounts) = (volumes::nodes(entry)?, entry.list("mounts", "[]")?);
    let needs = Needs {
        image: Some(&container.image),
        volumes: &container.volumes,
        required: &container.ceilings.required(),
        has_live_mounts: !mounts.is_empty(),
    };
    let problems = needs.unsupported().filter_map(|setting| {
        let node = match setting {
            Unsupported::LocalImage => entry.get("package").or(entry.get("image")),
            Unsupported::HostPath { index, .. } => volumes.get(index),
            Unsupported::Pids => entry.get("pids"),
            Unsupported::LiveMount => mounts.first(),
        };
        let (cause, remedy) = setting.cause_and_remedy();
        Some(node?.problem(cause, remedy))
    });
    Ok(problems.collect())
}

fn unbound(node: &Node, agent: &AgentConfig, config: &Config) -> Vec<Problem> {
    let unbound = agents::declared_secrets(agent, &config.tools)
        .filter(|it| !agent.bind.contains_key(it.name));
    let problems = unbound.map(|DeclaredSecret { name, by, .. }| {
        let is_taken = |it: &str| {
            agents::declared_secrets(agent, &config.tools).any(|secret| secret.name == it)
        };
        let remedy = match agent.bind.keys().find(|it| is_typo(it, name) && !is_taken(it)) {
            Some(typo) => format!("rename {typo} to {name} in the agent's `bind` table"),
            None => format!(
                "add {name} = \"KEY\" to the agent's `bind` table, and run `purser vault set KEY`"
            ),
        };
        node.problem(
            format!("{by} takes the secret {name}, which this agent does not bind"),
            remedy,
        )
    });
    problems.collect()
}

/// Compares `agent`'s bindings for `tool` with those of the earlier agents that share its container.
fn binding_conflict(
    node: &Node,
    name: &str,
    agent: &AgentConfig,
    tool: &ToolConfig,
    config: &Config,
) -> Option<Problem> {
    let entry = &tool.container.entry;
    let shares = |other: &AgentConfig| match tool.lifetime {
        Lifetime::Service(ServiceScope::Global) => true,
        Lifetime::Service(ServiceScope::Template) => {
            agent.template.is_some() && agent.template == other.template
        }
        Lifetime::Service(ServiceScope::Instance) | Lifetime::Transient => false,
    };
    let earlier = config.agents.iter().take_while(|(other, _)| &***other != name);
    let mut sharers = earlier
        .filter(|(_, other)| shares(other) && other.tools.iter().any(|it| **it == entry.name));
    sharers.find_map(|(other_name, other)| {
        entry.secrets.keys().find_map(|secret| {
            let (ours, theirs) = (agent.bind.get(secret)?, other.bind.get(secret)?);
            (ours != theirs).then(|| {
                node.problem(
                    format!(
                        "{name} and {other_name} share the service {}, but bind {secret} to {ours} and to {theirs}",
                        entry.name
                    ),
                    format!("bind the same key, or set scope = \"instance\" in [tools.{}]", entry.name),
                )
            })
        })
    })
}
