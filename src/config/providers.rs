//! The `[providers.NAME]` tables, and the `provider` key that places an entry on one.

use std::sync::Arc;

use purser_daemon::config::{Config, ContainerConfig, Placement, RemoteProvider};
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::sandbox::VolumeSource;

use super::error::Checked;
use super::locate::Location;
use super::nearest::suggest;
use super::node::{Node, Table};
use super::volumes;

pub(super) type Providers = Vec<Arc<RemoteProvider>>;

pub(super) fn read(root: &Table, location: &Location) -> Checked<Providers> {
    root.table("providers")?.nodes().map(|node| remote(node, location).map(Arc::new)).collect()
}

fn remote(node: &Node, location: &Location) -> Checked<RemoteProvider> {
    let table = node.table()?;
    table.allow(&[&["url", "token_key", "ca_file"]])?;
    if node.key == Placement::EMBEDDED {
        return Err(node.problem("this is the name of the daemon's own provider", "choose another"));
    }
    let missing = |key, example| {
        node.problem(format!("a provider needs a `{key}`"), format!("add {key} = {example:?}"))
    };
    let url = table.read("url", |url| url.parse(url.text()?).map_err(|it| url.hide_in(it)))?;
    let token_key = table.read("token_key", |key| key.parse(key.text()?))?;
    let remote = RemoteProvider {
        name: node.parse(&node.key)?,
        url: url.ok_or_else(|| missing("url", "wss://HOST:14979"))?,
        token_key: token_key.ok_or_else(|| missing("token_key", "providers/NAME"))?,
        ca_file: table.read("ca_file", |file| location.resolve(file, file.text()?))?,
    };
    match table.get("ca_file").filter(|_| !remote.url.is_tls()) {
        Some(file) => Err(file.problem("ws:// checks no certificate", "use wss:// in `url`")),
        None => Ok(remote),
    }
}

/// Moves `container` to the provider that its `entry` names, if that provider can run it.
fn place(entry: &Table, container: &mut ContainerConfig, providers: &Providers) -> Checked<()> {
    let Some(node) = entry.get("provider") else { return Ok(()) };
    let name = node.text()?;
    if name == Placement::EMBEDDED {
        return Ok(());
    }
    let remote = providers.iter().find(|remote| *remote.name == *name).ok_or_else(|| {
        let names: Vec<_> = providers.iter().map(|remote| &*remote.name).collect();
        let remedy = suggest(name, &names);
        let remedy = remedy.unwrap_or_else(|| "define it in a [providers.NAME] table".into());
        node.problem(format!("unknown provider {name:?}"), remedy)
    })?;
    if let (Some(image), ImageSource::Rootfs(_)) = (entry.get("image"), &container.image) {
        return Err(image.problem(
            format!("provider {name} cannot open a folder of this machine"),
            "use a registry's image, or `oci:` or an archive, which the daemon sends to it",
        ));
    }
    if let Some(package) = entry.get("package") {
        return Err(package.problem(
            format!("provider {name} installs no packages"),
            "use `image`, or remove `provider`",
        ));
    }
    if let Some(project) = entry.get("project") {
        return Err(project.problem(
            format!("provider {name} cannot mount a folder of this machine"),
            "remove `project` or `provider`",
        ));
    }
    let mut volumes = volumes::nodes(entry)?.iter().zip(&container.volumes);
    if let Some((volume, _)) = volumes.find(|(_, it)| matches!(it.source, VolumeSource::Host(_))) {
        return Err(volume.problem(
            format!("provider {name} cannot mount a host path"),
            "use a named volume, as in \"data:/data\", which the provider keeps",
        ));
    }
    container.placement = Placement::Remote(remote.clone());
    Ok(())
}

/// Places every tool and agent of `config`, which was read from `root`.
pub(super) fn place_all(root: &Table, config: &mut Config) -> Checked<()> {
    for (node, tool) in root.table("tools")?.nodes().zip(config.tools.values_mut()) {
        place(node.table()?, &mut tool.container, &config.providers)?;
    }
    for (node, agent) in root.table("agents")?.nodes().zip(config.agents.values_mut()) {
        if let Some(container) = &mut agent.container {
            place(&super::agents::keys(root, node)?, container, &config.providers)?;
        }
    }
    Ok(())
}
