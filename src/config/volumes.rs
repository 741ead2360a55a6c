//! An entry's `volumes` key, and the `[volumes.NAME]` tables.

use bytesize::ByteSize;
use purser_daemon::OwnVolumes;
use purser_daemon::config::{Config, ContainerConfig};
use purser_wire::payload::ContainerPath;
use purser_wire::payload::sandbox::{Volume, VolumeSource};

use super::error::Checked;
use super::locate::Location;
use super::node::{Node, Table};
use super::quantity;

pub(super) fn nodes(entry: &Table) -> Checked<&[Node]> {
    entry.list("volumes", "[\"./data:/data\"]")
}

pub(super) fn read(entry: &Table, location: &Location) -> Checked<Vec<Volume>> {
    let mut volumes = Vec::<Volume>::new();
    for node in nodes(entry)? {
        let volume = volume(node, location)?;
        if volumes.iter().any(|other| other.path == volume.path) {
            let cause = format!("two volumes are at {}", volume.path);
            return Err(node.problem(cause, "remove one, or give it another path"));
        }
        volumes.push(volume);
    }
    Ok(volumes)
}

/// Gives each entry the sizes of its own volumes only, so that changing a size restarts no other entry.
pub(super) fn read_sizes(volumes: &Table, config: &mut Config) -> Checked<()> {
    let sizes = volumes.read_all(|volume| {
        volume.table()?.allow(&[&["size"]])?;
        let size = volume.table()?.read("size", |node| quantity::size(node, ByteSize::mib(1)))?;
        size.ok_or_else(|| volume.problem("it sets nothing", "add size = \"10GiB\""))
    })?;
    if sizes.is_empty() {
        return Ok(());
    }
    let own = OwnVolumes::of(config);
    let owner = |volume: &str| own.owner(volume).map(|it| it.entry.name.clone());
    let sizes: Vec<_> = sizes.into_iter().map(|(name, size)| (owner(&name), name, size)).collect();
    let tools = config.tools.values_mut().map(|tool| &mut tool.container);
    for entry in tools.chain(config.agents.values_mut().filter_map(|it| it.container.as_mut())) {
        let own = sizes.iter().filter(|(owner, name, _)| {
            owner.as_ref() == Some(&entry.entry.name) || lists(entry, name)
        });
        entry.volume_sizes = own.map(|(_, name, size)| (name.clone(), *size)).collect();
    }
    Ok(())
}

fn lists(entry: &ContainerConfig, volume: &str) -> bool {
    entry.volumes.iter().any(|it| matches!(&it.source, VolumeSource::Named(name) if name == volume))
}

fn volume(node: &Node, location: &Location) -> Checked<Volume> {
    let text = node.text()?.trim();
    let (source, path, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
        [source, path] | [source, path, "rw"] => (source, path, false),
        [source, path, "ro"] => (source, path, true),
        _ => {
            return Err(node.problem(
                format!("{text:?} is not a volume"),
                "write \"HOST_PATH:/inside\" or \"NAME:/inside\", with `:ro` after it if it is read-only",
            ));
        }
    };
    let path: ContainerPath = node.parse(path)?;
    if path.is_root() {
        return Err(node.problem("a volume cannot be at /", "mount it at a folder such as /data"));
    }
    let source = if source.starts_with(['/', '.', '~', '$']) {
        VolumeSource::Host(location.resolve(node, source)?)
    } else if is_name(source) {
        VolumeSource::Named(source.into())
    } else {
        return Err(node.problem(
            format!("{source:?} is neither a volume's name nor a host path"),
            "a name has only letters, digits and `_.-`; a path starts with `./`, `~/` or `/`",
        ));
    };
    Ok(Volume { source, path, read_only })
}

fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}
