//! Tells the daemon this command's folder. The daemon decides whether that folder can be a project.

use std::env;
use std::path::Path;

use anyhow::Result;
use purser_daemon::api::methods::{Folder, NoProject};
use purser_daemon::api::{Control, Mcp};

use super::output;

/// `None` if the path is not UTF-8.
pub(super) fn folder(path: &Path) -> Option<Folder> {
    let home = env::home_dir().and_then(|home| home.into_os_string().into_string().ok());
    Some(Folder { path: path.to_str()?.to_owned(), home })
}

pub(super) fn working_folder() -> Option<Folder> {
    folder(&env::current_dir().ok()?)
}

/// Connects to the agent's tools, with the working folder as the project.
pub(super) async fn tools_here(daemon: &Control, agent: String) -> Result<Mcp> {
    let mcp = daemon.mcp(agent, None, working_folder()).await?;
    mcp.no_project.iter().for_each(|NoProject { why, .. }| report_none(why));
    Ok(mcp)
}

pub(super) fn report_none(why: &str) {
    output::note(format_args!("note: tools with `project` run with no folder: {why}"));
}
