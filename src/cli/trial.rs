//! Finds out whether a tool answers.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use purser_daemon::api::methods::ToolsList;
use purser_daemon::api::{Control, State, ToolRow};
use purser_mcp::Server;
use purser_wire::tags::Exchange;
use tokio::time::{Instant, sleep};

const ASK_AFTER: Duration = Duration::from_millis(50);

/// Waits until the tool has started or failed, or `patience` has passed. Returns its last row,
/// which a tool that exists only while its agent runs may not have.
pub(super) async fn await_start(
    daemon: &Control,
    agent: &str,
    tool: &str,
    patience: Duration,
) -> Result<Option<ToolRow>> {
    let start = Instant::now();
    let is_it = |row: &ToolRow| row.name == tool && row.attached.iter().any(|it| &**it == agent);
    loop {
        let row = daemon.all(ToolsList {}).await?.into_iter().find(is_it);
        let is_starting = |row: &ToolRow| row.state == State::Starting && row.error.is_none();
        if !row.as_ref().is_some_and(is_starting) || start.elapsed() > patience {
            return Ok(row);
        }
        sleep(ASK_AFTER.max(start.elapsed() / 50)).await;
    }
}

/// Asks for the tool's list, as a client of `purser mcp AGENT --tool TOOL` would.
pub(super) async fn run(daemon: &Control, agent: &str, tool: &str) -> Result<()> {
    /// A first start includes the download of an image or a package.
    const PATIENCE: Duration = Duration::from_secs(10 * 60);
    let row = await_start(daemon, agent, tool, PATIENCE).await?;
    let (server, _open) = daemon.mcp_of(agent.into(), Some(tool.into())).await?;
    let list = server.exchange(Exchange::ListTools, "null".into()).await;
    list.map_err(|error| anyhow!(error.message))?;
    // A tool that is down may still have a list from an earlier run.
    if let Some(why) = row.and_then(|row| row.error) {
        bail!("tool {tool} is not running: {why}");
    }
    Ok(())
}
