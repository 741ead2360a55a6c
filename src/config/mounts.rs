//! The `mounts` key of a tool.

use purser_daemon::config::{AgentConfig, ContainerConfig, Lifetime, MountConfig};
use purser_wire::payload::ContainerPath;
use purser_wire::payload::adapter::{Entry, Program};
use purser_wire::payload::fuse::{FileKind, MAX_MOUNTS};

use super::agents::listed;
use super::error::Checked;
use super::node::{Node, Table};
use super::tools::Tools;

const KEYS: &[&str] = &["agent", "tool", "kind"];
const KINDS: &[(&str, FileKind)] = &[("directory", FileKind::Directory), ("file", FileKind::File)];

pub(super) fn read(
    tool: &Table,
    container: &ContainerConfig,
    lifetime: Lifetime,
) -> Checked<Vec<MountConfig>> {
    let mut mounts = Vec::<MountConfig>::new();
    for node in tool.list("mounts", "[{ agent = \"/workspace\", tool = \"/data\" }]")? {
        if lifetime != Lifetime::Transient {
            return Err(node.problem(
                "a service outlives its agents' runs, so it cannot mount their files",
                "set type = \"transient\", or use `volumes`",
            ));
        }
        if mounts.len() == MAX_MOUNTS {
            let cause = format!("a tool can have {MAX_MOUNTS} mounts");
            return Err(node.problem(cause, "mount a folder that holds several of them"));
        }
        let mount = mount(node)?;
        let volumes = container.volumes.iter().map(|volume| &volume.path);
        let mut covered = volumes.chain(secret_files(container));
        let mut others = mounts.iter().map(|other| &other.tool);
        let clash = covered.find(|path| path.starts_with(&mount.tool)).or_else(|| {
            others.find(|other| other.starts_with(&mount.tool) || mount.tool.starts_with(other))
        });
        if let Some(other) = clash {
            let cause = format!("{} overlaps {other}, which the tool also has", mount.tool);
            return Err(node.problem(cause, "give the mount a `tool` path of its own"));
        }
        let Entry { program, workdir, .. } = &container.entry;
        if matches!(program, Program::Native { .. })
            && workdir.as_ref().is_some_and(|workdir| workdir.starts_with(&mount.tool))
        {
            return Err(node.problem(
                "a native program starts before its mounts are made, so it would work in the folder that this one hides",
                "set `workdir` to a folder outside the mount",
            ));
        }
        mounts.push(mount);
    }
    Ok(mounts)
}

fn mount(node: &Node) -> Checked<MountConfig> {
    let table = node.table()?;
    table.allow(&[KEYS])?;
    let path = |key: &str| {
        let missing = || {
            node.problem(format!("the mount has no `{key}` path"), format!("add {key} = \"/PATH\""))
        };
        let value = table.get(key).ok_or_else(missing)?;
        let path: ContainerPath = value.parse(value.text()?)?;
        if path.is_root() {
            return Err(value.problem("a mount cannot be from or to /", "name a path below it"));
        }
        Ok(path)
    };
    let kind = table.read("kind", |kind| kind.one_of(KINDS))?.unwrap_or_default();
    Ok(MountConfig { agent: path("agent")?, tool: path("tool")?, kind })
}

/// Checks that the agent's tools may mount its paths. `keys` is the agent's table.
pub(super) fn check_agent(keys: &Table, agent: &AgentConfig, tools: &Tools) -> Checked<()> {
    for (node, name) in listed(keys, &agent.tools)? {
        for MountConfig { agent: source, .. } in &tools[name].mounts {
            let Some(container) = &agent.container else {
                return Err(node.problem(
                    format!("{name} mounts its agent's {source}, and an outside agent has no files to mount"),
                    "give the agent an `image`, or list a tool that has `volumes` instead",
                ));
            };
            let secrets = container.entry.secrets.values().filter(|spec| !spec.is_copy);
            let mut files = secrets.filter_map(|spec| spec.file.as_ref());
            if let Some(secret) = files.find(|file| file.starts_with(source)) {
                return Err(node.problem(
                    format!(
                        "{name} mounts {source}, which would show it the agent's secret in {secret}"
                    ),
                    "keep that file elsewhere, or mount a path that does not hold it",
                ));
            }
        }
    }
    Ok(())
}

fn secret_files(container: &ContainerConfig) -> impl Iterator<Item = &ContainerPath> {
    container.entry.secrets.values().filter_map(|spec| spec.file.as_ref())
}
