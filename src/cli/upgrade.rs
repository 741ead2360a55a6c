//! `purser outdated` and `purser upgrade`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use purser_daemon::api::methods::{ImagesList, ImagesPull, ImagesVersions, ToolsList};
use purser_daemon::api::{Control, Pull, State, ToolRow, VersionRow};
use purser_daemon::config::{Config, ContainerConfig};
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::package::Package;

use super::config_file::ConfigFile;
use super::image::{Pulls, short};
use super::{UsageError, output, trial};
use crate::logging::printable;

#[derive(clap::Args)]
pub(super) struct Outdated {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(super) struct Upgrade {
    /// The tool or agent. A tool's version that the config names is changed too [default: all others]
    name: Option<String>,
}

pub(super) async fn outdated(Outdated { json }: Outdated, config: Option<&Path>) -> Result<()> {
    let file = ConfigFile::open(config)?;
    let (_, rows) = versions(&file, None).await?;
    if json {
        output::json(&rows)?;
    } else {
        let cells = rows.iter().map(|row| {
            let [installed, newest] = shown(row);
            [row.name.clone(), row.image.clone(), installed, newest, remark(row, &file)]
        });
        output::table(["NAME", "SOURCE", "INSTALLED", "NEWEST", ""], cells)?;
    }
    let errors: Vec<_> = rows.iter().filter_map(|row| row.error.as_deref()).collect();
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}

pub(super) async fn upgrade(Upgrade { name }: Upgrade, config: Option<&Path>) -> Result<()> {
    let file = ConfigFile::open(config)?;
    let (daemon, rows) = versions(&file, name.as_deref()).await?;
    if let (Some(name), []) = (&name, &rows[..]) {
        bail!(UsageError(format!("{name} has no package and no image of a registry to upgrade")));
    }
    let mut failed = Vec::new();
    for row in &rows {
        // A package's dependencies may have newer versions even if the package has none.
        let agent = agent(&file, &row.name);
        let entry = agent.map_or_else(|| file.tool(&row.name).map(|tool| &tool.container), Ok)?;
        let is_package = matches!(entry.image, ImageSource::Package(_));
        let is_newest = row.installed == row.newest;
        let is_done = is_newest && (!is_package || row.installed.is_none());
        let moved = match &row.error {
            Some(error) => Err(anyhow::anyhow!("{error}")),
            None if is_done || row.pinned && name.is_none() => Ok(None),
            // An agent's `package` may come from its template, so its version is not rewritten.
            None if row.pinned && !is_newest && agent.is_some() => Ok(None),
            None if row.pinned && !is_newest => move_pin(&daemon, row, config).await.map(Some),
            None => install(&daemon, row, &file).await,
        };
        match moved {
            Ok(None) => output::line(printable(&format!("{}: {}", row.name, remark(row, &file))))?,
            Ok(Some(what)) => {
                output::line(printable(&format!("{}: {what}", row.name)))?;
                super::diff::report(&daemon, &file, &row.name).await?;
            }
            Err(error) => {
                output::note(format_args!("{}: {error:#}", row.name));
                let version = row.installed.as_deref().map_or("its version".into(), short);
                failed.push(format!("{} stays at {version}", row.name));
            }
        }
    }
    ensure!(failed.is_empty(), "{}", failed.join(", "));
    Ok(())
}

/// The container of the agent with this name, unless a tool has the name too.
fn agent<'a>(config: &'a ConfigFile, name: &str) -> Option<&'a ContainerConfig> {
    let daemon = &config.loaded.daemon;
    daemon.agents.get(name).filter(|_| !daemon.tools.contains_key(name))?.container.as_ref()
}

/// The versions of one entry, or of the enabled tools and the agents. This starts the daemon.
async fn versions(config: &ConfigFile, only: Option<&str>) -> Result<(Control, Vec<VersionRow>)> {
    let Config { tools, agents, .. } = &config.loaded.daemon;
    let names = match only {
        Some(name) if agents.contains_key(name) => vec![name.to_owned()],
        Some(name) => config.tool(name).map(|_| vec![name.to_owned()])?,
        None => {
            let tools = tools.iter().filter(|(_, it)| it.is_enabled).map(|(name, _)| &**name);
            let agents = agents.keys().map(|name| &**name).filter(|it| agent(config, it).is_some());
            tools.chain(agents).map(String::from).collect()
        }
    };
    let daemon = trial::daemon(&config.loaded).await?;
    let rows = daemon.all(ImagesVersions { names }).await?;
    Ok((daemon, rows))
}

/// Has the daemon install the tool anew, and go back to the old version if that does not start.
/// Returns a description of the result. `None` if it was up to date.
async fn install(
    daemon: &Control,
    row: &VersionRow,
    config: &ConfigFile,
) -> Result<Option<String>> {
    // The daemon tries only tools that run, and a transient tool or a tool with `project` does not
    // run until it has a client. So start it first.
    let runs = |it: &ToolRow| it.name == row.name && it.state != State::Stopped;
    if let Some(agent) = config.loaded.daemon.agents_of(&row.name).first()
        && !daemon.all(ToolsList {}).await?.iter().any(runs)
    {
        trial::watched(daemon, agent, &row.name).await.ok();
    }
    let (digest, is_new, is_tried) = pull(daemon, &row.name, true).await?;
    // A range in `with` can keep the install below the newest version.
    let (images, _) = daemon.call(ImagesList {}).gather().await;
    let image = images.into_iter().find(|it| it.image.digest == digest);
    let newest = image.and_then(|it| it.image.version).or(Some(digest));
    let [version, _] = shown(row);
    let outcome = match agent(config, &row.name) {
        Some(_) => format!("untried; if it is running, run `purser restart {}`", row.name),
        None => tried(is_tried).into(),
    };
    Ok(Some(match newest == row.installed {
        false => change(&VersionRow { newest, ..row.clone() }, &outcome),
        true if is_new => format!("{version} has the newest dependencies now, {outcome}"),
        true if is_tried => format!("restarted on {version}, {outcome}"),
        true if row.installed == row.newest => return Ok(None),
        true => format!("stays at {version}, the newest that its config allows"),
    }))
}

/// Returns the digest, whether it is a new one, and whether a tool was restarted on it.
async fn pull(daemon: &Control, tool: &str, restart: bool) -> Result<(String, bool, bool)> {
    match Pulls::start(daemon, ImagesPull { names: vec![tool.into()], restart }).next().await? {
        Some(Pull::Done { earlier, digest, is_tried, .. }) => {
            let is_new = earlier.as_ref() != Some(&digest);
            Ok((digest, is_new, is_tried))
        }
        Some(Pull::Failed(why)) => bail!(why),
        _ => bail!("the daemon pulled nothing; run this again"),
    }
}

/// Writes the newest version into the config, and puts the old one back if that does not start.
async fn move_pin(daemon: &Control, row: &VersionRow, config: Option<&Path>) -> Result<String> {
    let (name, file) = (&*row.name, ConfigFile::open(config)?);
    let tool = file.tool(name)?;
    let ImageSource::Package(old) = &tool.container.image else { bail!("it has no package") };
    let old_version = old.version().unwrap_or_default();
    let agent = file.loaded.daemon.agents_of(name).into_iter().next().filter(|_| tool.is_enabled);
    let start = async || match agent {
        Some(agent) => trial::watched(daemon, agent, name).await.map(|_| true),
        None => pull(daemon, name, false).await.map(|_| false),
    };
    set_version(config, name, row.newest.as_deref().unwrap_or(old_version)).await?;
    let started = start().await;
    if started.is_err() {
        set_version(config, name, old_version).await.context("the old version was not put back")?;
        if agent.is_some() {
            start().await.ok();
        }
    }
    Ok(change(row, tried(started?)))
}

async fn set_version(config: Option<&Path>, tool: &str, version: &str) -> Result<()> {
    let config = ConfigFile::open(config)?;
    let (text, _) = config.edited(|document| {
        let Some(value) = document["tools"][tool]["package"].as_value_mut() else { return };
        let old = value.as_str().and_then(|text| text.trim().parse::<Package>().ok());
        if let Some(new) = old.and_then(|package| package.at(version).ok()) {
            let comments = value.decor().clone();
            *value = new.to_string().into();
            *value.decor_mut() = comments;
        }
    })?;
    config.save(&text).await
}

fn change(row: &VersionRow, outcome: &str) -> String {
    match shown(row) {
        [_, newest] if row.installed.is_none() => format!("installed {newest}, {outcome}"),
        [installed, newest] => format!("upgraded from {installed} to {newest}, {outcome}"),
    }
}

fn tried(is_tried: bool) -> &'static str {
    if is_tried { "and it answers" } else { "untried, since it is not running" }
}

fn remark(row: &VersionRow, config: &ConfigFile) -> String {
    match &row.installed {
        _ if row.error.is_some() => "could not be looked up".into(),
        None => "not installed yet".into(),
        installed if *installed == row.newest => "up to date".into(),
        _ if row.pinned && agent(config, &row.name).is_some() => {
            "pinned in the config; change its `package` there".into()
        }
        _ if row.pinned => format!("pinned in the config; run `purser upgrade {}`", row.name),
        _ => "outdated".into(),
    }
}

fn shown(row: &VersionRow) -> [String; 2] {
    [&row.installed, &row.newest].map(|version| version.as_deref().map_or("-".into(), short))
}
