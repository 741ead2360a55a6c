//! `purser url`.

use std::path::Path;

use anyhow::Result;
use purser_daemon::api::methods::AgentsUrl;

use super::{daemon, output};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The agent
    agent: String,
    /// Replace the token, which locks out whoever has the old one
    #[arg(long)]
    renew: bool,
    /// Print `{"url","token"}`
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(Args { agent, renew, json }: Args, config: Option<&Path>) -> Result<()> {
    let access = daemon::connect(config).await?.one(AgentsUrl { agent, renew }).await?;
    if json {
        return output::json(&access);
    }
    output::line(format_args!(
        "{}\nAuthorization: Bearer {}",
        access.url,
        access.token.expose_text()
    ))
}
