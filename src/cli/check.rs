//! `purser check`.

use std::path::Path;

use anyhow::Result;

use super::{UsageError, output};
use crate::config::{self, Search};

pub(super) fn run(config: Option<&Path>) -> Result<()> {
    let (loaded, problems) = config::review(&config::locate(config, Search::Everywhere)?)?;
    if !problems.is_empty() {
        problems.iter().for_each(output::error);
        let summary = format!(
            "{} would keep an agent or a tool from starting",
            count(problems.len(), "problem")
        );
        return Err(UsageError(summary).into());
    }
    let (agents, tools) = (loaded.daemon.agents.len(), loaded.daemon.tools.len());
    output::line(format_args!(
        "{} is valid: {}, {}",
        loaded.path.display(),
        count(agents, "agent"),
        count(tools, "tool")
    ))
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
