//! `purser describe`.

use std::path::Path;

use anyhow::Result;
use purser_daemon::api::methods::Describe;

use super::{daemon, output};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A tool or an agent. Its program is not started
    name: String,
    /// Print `{"schema","body"}`
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(Args { name, json }: Args, config: Option<&Path>) -> Result<()> {
    let description = daemon::connect(config).await?.one(Describe { name }).await?;
    if json {
        return output::json(&description);
    }
    let (body, schema) = (description.body.trim(), description.schema.get().trim());
    output::untrusted(&format!("{body}\n\nThe schema of its `arguments`:\n{schema}\n"))
}
