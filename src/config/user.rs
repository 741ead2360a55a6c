//! The key `user`.

use std::os::unix::fs::MetadataExt;

use purser_daemon::config::ContainerConfig;
use purser_wire::payload::sandbox::{Volume, VolumeSource};

use super::error::Checked;
use super::node::{Node, Table};

/// Stands for an ordinary user who owns the files in `/workspace`.
const OF_WORKSPACE: &str = "@workspace";

/// That user, if the files are in a named volume or belong to root.
const ORDINARY: &str = "1000:1000";

/// `container.volumes` must already be set.
pub(super) fn read(entry: &Table, container: &mut ContainerConfig) -> Checked<()> {
    let Some(node) = entry.get("user") else { return Ok(()) };
    let user = match node.scalar()? {
        OF_WORKSPACE => match workspace_owner(&container.volumes) {
            Some((uid @ 1.., gid)) => format!("{uid}:{gid}"),
            owner => {
                container.user_owns_roots_files = owner.is_some();
                ORDINARY.to_owned()
            }
        },
        _ => name(node)?,
    };
    container.user = Some(user);
    Ok(())
}

fn workspace_owner(volumes: &[Volume]) -> Option<(u32, u32)> {
    let volume = volumes.iter().find(|volume| volume.path.to_string() == "/workspace")?;
    let VolumeSource::Host(folder) = &volume.source else { return None };
    folder.metadata().ok().map(|found| (found.uid(), found.gid()))
}

fn name(node: &Node) -> Checked<String> {
    let user = node.scalar()?;
    let is_name = |name: &str| {
        name.starts_with(|c| c != '-')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    };
    let is_valid = user.splitn(2, ':').all(is_name);
    is_valid
        .then(|| user.into())
        .ok_or_else(|| node.expected("a name or a number, as in \"node\" or \"1000:1000\""))
}
