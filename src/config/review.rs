//! What is wrong with a config that loads. The daemon refuses only the starts that these affect.

use purser_daemon::config::{
    AgentConfig, Config, ContainerConfig, Lifetime, Placement, ServiceScope, ToolConfig,
};
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::sandbox::VolumeSource;

use super::agents::{self, Taken};
use super::error::{Checked, Problem};
use super::node::{Node, Table};
use super::{Loaded, RuntimeConfig, volumes};

/// The problems, in the file's order. `loaded` was read from `root`.
pub(super) fn problems(root: &Table, loaded: &Loaded) -> Checked<Vec<Problem>> {
    let config = &loaded.daemon;
    let has_pods = loaded.runtime != RuntimeConfig::Embedded;
    let unavailable = |entry: &Table, container: &ContainerConfig| match container.placement {
        Placement::Embedded if has_pods => beyond_a_pod(entry, container),
        _ => missing_paths(entry, container),
    };
    let mut problems = Vec::new();
    for (node, tool) in root.table("tools")?.nodes().zip(config.tools.values()) {
        problems.extend(unavailable(node.table()?, &tool.container)?);
    }
    for (node, agent) in root.table("agents")?.nodes().zip(config.agents.values()) {
        let table = agents::keys(root, node)?;
        if let Some(container) = &agent.container {
            problems.extend(unavailable(&table, container)?);
        }
        problems.extend(unbound(node, agent, config));
        for (item, tool) in agents::tool_nodes(&table)?.iter().zip(&agent.tools) {
            problems.extend(disagreement(item, &node.key, agent, &config.tools[tool], config));
        }
    }
    problems.sort_by(|a, b| (a.at, &a.cause).cmp(&(b.at, &b.cause)));
    // The agents of one template each find its problems.
    problems.dedup_by(|a, b| (a.at, &a.cause) == (b.at, &b.cause));
    Ok(problems)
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

fn beyond_a_pod(entry: &Table, container: &ContainerConfig) -> Checked<Vec<Problem>> {
    let mut problems = Vec::new();
    let mut refuse = |node: Option<&Node>, cause: &str, remedy: &str| {
        problems.extend(node.map(|node| node.problem(cause, remedy)));
    };
    if !matches!(container.image, ImageSource::Registry(_) | ImageSource::Host) {
        let image = entry.get("package").or(entry.get("image"));
        refuse(image, "a pod's image must be in a registry", "push one, and name it as `image`");
    }
    for (node, volume) in volumes::nodes(entry)?.iter().zip(&container.volumes) {
        let host_path = matches!(volume.source, VolumeSource::Host(_)).then_some(node);
        refuse(host_path, "a pod cannot mount a host path", "use a named volume");
    }
    refuse(
        entry.get("pids"),
        "Kubernetes has no `pids` ceiling for one pod",
        "remove it, and set the kubelet's `podPidsLimit`",
    );
    refuse(
        entry.list("mounts", "[]")?.first(),
        "a live mount would need a privileged pod",
        "share a named volume, or place the tool and its agent on a provider with the embedded runtime",
    );
    Ok(problems)
}

fn unbound(node: &Node, agent: &AgentConfig, config: &Config) -> Vec<Problem> {
    let unbound =
        agents::taken(agent, &config.tools).filter(|it| !agent.bind.contains_key(it.name));
    let problems = unbound.map(|Taken { name, by, .. }| {
        node.problem(
            format!("{by} takes the secret {name}, which this agent does not bind"),
            format!(
                "add {name} = \"KEY\" to the agent's `bind` table, and run `purser vault set KEY`"
            ),
        )
    });
    problems.collect()
}

/// Compares `agent`'s bindings for `tool` with those of the earlier agents that share its container.
fn disagreement(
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
