//! `purser remove`, `disable` and `enable`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use purser_daemon::api::methods::StateForgetDefinitions;
use purser_wire::payload::sandbox::VolumeSource;

use super::config_file::ConfigFile;
use super::output;
use crate::clients::Served;
use crate::config::{Loaded, edit};
use crate::import;
use crate::logging::printable;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The tool
    name: String,
}

pub(super) async fn remove(Args { name }: Args, config: Option<&Path>) -> Result<()> {
    let config = ConfigFile::open(config)?;
    config.tool(&name)?;
    let (text, after) = config.edited(|document| edit::remove_tool(document, &name))?;
    let copy = config.file.back_up()?;
    config.save(&text).await?;

    let mut lines = vec![format!("removed {name}; the earlier config is in {}", copy.display())];
    if let Err(error) = forget_definitions(&config, &name).await {
        lines.push(format!("The record of its definitions is kept: {error:#}"));
    }
    let ([keys, volumes], [used_keys, used_volumes]) = (stored(&config.loaded), stored(&after));
    lines.extend(keys.difference(&used_keys).map(|key| {
        format!("The vault key {key} is kept; `purser vault rm {key} --purge` erases it.")
    }));
    lines.extend(volumes.difference(&used_volumes).map(|volume| {
        format!("The volume {volume} is kept; `purser volume rm {volume}` deletes it.")
    }));
    lines.push(format!(
        "Its home folder, database and sign-in, if it has any, are kept for the next tool named {name}; \
         see `purser volume ls`, `purser db ls` and `purser vault ls`."
    ));
    lines.extend(entries(&config.loaded, &name).into_iter().map(|entry| {
        format!("{entry} runs it, and now fails. Delete that entry, or run `purser disconnect` to get the client's own servers back.")
    }));
    lines.iter().try_for_each(|line| output::line(printable(line)))
}

async fn forget_definitions(config: &ConfigFile, tool: &str) -> Result<()> {
    if config.loaded.daemon.state_dir.exists() {
        let state = config.address().connect_or_open().await?;
        state.all(StateForgetDefinitions { tool: tool.into() }).await?;
    }
    Ok(())
}

pub(super) async fn set_enabled(args: Args, is_enabled: bool, config: Option<&Path>) -> Result<()> {
    let (name, config) = (args.name, ConfigFile::open(config)?);
    let state = if is_enabled { "enabled" } else { "disabled" };
    if config.tool(&name)?.is_enabled == is_enabled {
        return output::line(format_args!("{name} is {state} already"));
    }
    let (text, _) = config.edited(|document| edit::set_enabled(document, &name, is_enabled))?;
    config.save(&text).await?;
    if is_enabled {
        return output::line(format_args!("{name} is {state}"));
    }
    output::line(format_args!("{name} is {state}; `purser enable {name}` brings it back"))?;
    entries(&config.loaded, &name).iter().try_for_each(|entry| {
        output::line(printable(&format!("{entry} fails until then; switch it off in its client.")))
    })
}

/// The vault keys that a config binds, and the named volumes that it mounts.
fn stored(Loaded { daemon, .. }: &Loaded) -> [BTreeSet<String>; 2] {
    let keys = daemon.agents.values().flat_map(|agent| agent.bind.values());
    let volumes = daemon.containers().flat_map(|(_, it)| &it.volumes);
    let volumes = volumes.filter_map(|volume| match &volume.source {
        VolumeSource::Named(name) => Some(name.to_string()),
        VolumeSource::Host(_) => None,
    });
    [keys.map(ToString::to_string).collect(), volumes.collect()]
}

/// Describes each entry in the clients' files that runs this one tool.
fn entries(config: &Loaded, tool: &str) -> Vec<String> {
    let is_it = |served: Served| {
        served.tool.as_deref() == Some(tool)
            && served.config.is_none_or(|path| Path::new(&path) == config.path)
    };
    let mut found = Vec::new();
    for (file, _) in super::import::client_files() {
        let content = super::import::parse(&file).unwrap_or_default();
        let servers = import::list(&content).unwrap_or_default().into_iter();
        let servers = servers.filter(|server| Served::by(server.entry).is_some_and(is_it));
        found.extend(servers.map(|it| format!("The entry {:?} in {}", it.name, file.display())));
    }
    found
}
