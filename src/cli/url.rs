//! `purser url`.

use std::path::Path;

use anyhow::Result;
use purser_daemon::api::methods::{AgentsUrl, MetricsUrl};

use super::{daemon, output};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The agent
    #[arg(required_unless_present = "metrics")]
    agent: Option<String>,
    /// Print the URL and the token of the Prometheus metrics instead
    #[arg(long, conflicts_with = "agent")]
    metrics: bool,
    /// Replace the token; the old one stops working
    #[arg(long)]
    renew: bool,
    /// Print `{"url","token"}`
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(
    Args { agent, renew, json, .. }: Args,
    config: Option<&Path>,
) -> Result<()> {
    let daemon = daemon::connect(config).await?;
    let access = match agent {
        Some(agent) => daemon.one(AgentsUrl { agent, renew }).await?,
        None => daemon.one(MetricsUrl { renew }).await?,
    };
    if json {
        return output::json(&access);
    }
    output::line(format_args!(
        "{}\nAuthorization: Bearer {}",
        access.url,
        access.token.expose_text()
    ))
}
