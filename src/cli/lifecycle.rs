//! `purser reload`, `stop` and `restart`. Each returns once the daemon has finished the change.

use std::path::Path;

use anyhow::Result;
use purser_daemon::api::methods;

use super::{daemon, output};
use crate::config::{self, Search};

#[derive(clap::Args)]
pub(super) struct Stop {
    /// The agent. Its transient tools stop with it, and its services stay
    agent: String,
}

#[derive(clap::Args)]
pub(super) struct Restart {
    /// An agent, a tool, or AGENT/TOOL for one agent's container of a tool
    name: String,
}

pub(super) async fn reload(config: Option<&Path>) -> Result<()> {
    daemon::connect(config).await?.all(methods::Reload {}).await?;
    if let Ok((_, problems)) = config::review(&config::locate(config, Search::Everywhere)?) {
        problems.iter().for_each(|problem| output::note(format_args!("warning: {problem}")));
    }
    output::line("reloaded")
}

pub(super) async fn stop(Stop { agent }: Stop, config: Option<&Path>) -> Result<()> {
    daemon::connect(config).await?.all(methods::AgentsStop { agent: agent.clone() }).await?;
    output::line(format_args!("agent {agent} is stopped"))
}

pub(super) async fn restart(Restart { name }: Restart, config: Option<&Path>) -> Result<()> {
    let restarted = daemon::connect(config).await?.all(methods::Restart { name }).await?;
    restarted.iter().try_for_each(|what| output::line(format_args!("{what} is running again")))
}
