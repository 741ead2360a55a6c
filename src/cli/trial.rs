//! Finds out whether a tool answers.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;
use purser_daemon::api::methods::{Folder, NoProject, ProjectsEnter, Reload, Restart, ToolsGet};
use purser_daemon::api::{Control, Mcp, State, ToolRow};
use purser_mcp::Server;
use purser_wire::payload::Failure;
use purser_wire::tags::Exchange;
use tokio::time::{Instant, sleep};

use super::daemon::Address;
use super::{output, project};
use crate::config::Loaded;
use crate::logging::printable;
use crate::orchestrator::pulls;

const ASK_AFTER: Duration = Duration::from_millis(50);

/// A daemon that runs the config as it is now. It is started if none is up.
pub(super) async fn daemon(loaded: &Loaded) -> Result<Control> {
    let address = Address::of_loaded(loaded);
    super::up::ensure_running(&address).await?;
    let daemon = address.connect().await?;
    daemon.all(Reload {}).await.context("the daemon did not take the present config")?;
    Ok(daemon)
}

/// A row for each container that the tool has for this agent.
pub(super) async fn rows_of(daemon: &Control, agent: &str, tool: &str) -> Result<Vec<ToolRow>> {
    let mut rows = match daemon.all(ToolsGet { tool: tool.into() }).await {
        Err(failure) if failure == Failure::missing() => Vec::new(),
        rows => rows?,
    };
    rows.retain(|row| row.name == tool && row.attached.iter().any(|it| &**it == agent));
    Ok(rows)
}

/// Waits until the tool has started or failed, `is_enough` accepts its row, or `patience` has passed.
/// Returns the last row. A transient tool may have no row, since it exists only while its agent runs.
pub(super) async fn await_start(
    daemon: &Control,
    agent: &str,
    tool: &str,
    project: Option<&Folder>,
    patience: Duration,
    is_enough: fn(&ToolRow) -> bool,
) -> Result<Option<ToolRow>> {
    let start = Instant::now();
    let is_it =
        |row: &ToolRow| row.project.as_ref().zip(project).is_none_or(|(path, it)| it.path == *path);
    loop {
        let rows = rows_of(daemon, agent, tool).await?.into_iter().filter(is_it);
        let row = rows.max_by_key(|row| row.project.is_some());
        let is_starting =
            |row: &ToolRow| row.state == State::Starting && row.error.is_none() && !is_enough(row);
        if !row.as_ref().is_some_and(is_starting) || start.elapsed() > patience {
            return Ok(row);
        }
        sleep(ASK_AFTER.max(start.elapsed() / 50)).await;
    }
}

/// Asks for the tool's list, as a client of `purser mcp AGENT --tool TOOL` would.
///
/// A tool that needs a project is tried in `project`. If that is `None`, the tool is tried in an
/// empty project, and then in the working folder if it fails there.
pub(super) async fn run(
    daemon: &Control,
    agent: &str,
    tool: &str,
    project: Option<&Path>,
) -> Result<()> {
    let mcp = daemon.mcp(agent.into(), Some(tool.into()), None).await?;
    let Some(NoProject { client, .. }) = mcp.no_project else {
        return list(daemon, &mcp, agent, tool, None).await;
    };
    let try_in = async |path: &Path| {
        let folder = project::folder(&path.canonicalize().context("its project is missing")?);
        daemon.all(ProjectsEnter { client, folder: folder.clone() }).await?;
        list(daemon, &mcp, agent, tool, folder.as_ref()).await
    };
    if let Some(project) = project {
        return try_in(project).await;
    }
    let empty = empty_project(tool).context("cannot make a project to try the tool in")?;
    let Err(error) = try_in(&empty).await else { return Ok(()) };
    try_in(Path::new(".")).await.map_err(|_| error)
}

/// A git repository with no files. Each tool has its own, since a tool may write to it.
fn empty_project(tool: &str) -> Result<PathBuf> {
    // The daemon does not reuse a list for other projects if it mentions its project's name. Most
    // lists mention the tool's name, so the folder needs a different one.
    let folder = Xdg::new()?.cache_dir().join("purser/trial").join(format!("trial-of-{tool}"));
    let git = folder.join(".git");
    if !folder.exists() {
        ["objects", "refs"].iter().try_for_each(|part| fs::create_dir_all(git.join(part)))?;
        fs::write(git.join("HEAD"), "ref: refs/heads/main\n")?;
    }
    Ok(folder)
}

async fn list(
    daemon: &Control,
    mcp: &Mcp,
    agent: &str,
    tool: &str,
    project: Option<&Folder>,
) -> Result<()> {
    /// A first start includes the download of an image or a package.
    const PATIENCE: Duration = Duration::from_secs(10 * 60);
    /// A request that wakes a tool and changes nothing.
    const COMPLETION: &str =
        r#"{"ref":{"type":"ref/prompt","name":""},"argument":{"name":"","value":""}}"#;
    let started = async || await_start(daemon, agent, tool, project, PATIENCE, |_| false).await;
    let mut row = started().await?;
    let server = &mcp.server;
    // A stored list does not show that the tool still starts.
    if row.as_ref().is_some_and(|row| row.state == State::Sleeping && row.run.is_none()) {
        server.exchange(Exchange::Complete, COMPLETION.into()).await.ok();
        row = started().await?;
    }
    let list = server.exchange(Exchange::ListTools, "null".into()).await;
    list.map_err(|error| anyhow!(error.message))?;
    // A tool that is down may still have a list from an earlier run.
    if let Some(why) = row.and_then(|row| row.error) {
        bail!("tool {tool} is not running: {why}");
    }
    Ok(())
}

/// As [`run`], but ends a back-off first, and shows what the tool is waiting for.
pub(super) async fn watched(daemon: &Control, agent: &str, tool: &str) -> Result<()> {
    let row = || await_start(daemon, agent, tool, None, Duration::ZERO, |_| false);
    let trial = async {
        if row().await?.is_some_and(|row| row.state == State::Backoff) {
            daemon.all(Restart { name: format!("{agent}/{tool}") }).await?;
        }
        run(daemon, agent, tool, None).await
    };
    let show = async {
        let (spinner, mut has_said) = (pulls::bar(tool, 0), false);
        loop {
            if let Some(what) = row().await?.and_then(|row| row.waiting) {
                let text = format!("Waiting for {}", printable(&what));
                if spinner.is_hidden() && !std::mem::replace(&mut has_said, true) {
                    output::note(&text);
                }
                spinner.set_message(text);
            }
            sleep(4 * ASK_AFTER).await;
        }
    };
    tokio::select! {
        tried = trial => tried,
        failed = show => failed,
    }
}
