//! `purser preset`.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::output;
use crate::config::PRESETS;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the presets
    Ls,
    /// Print a preset's keys
    Show {
        /// The preset
        #[arg(value_parser = names())]
        name: String,
    },
}

pub(super) fn names() -> impl TypedValueParser<Value = String> {
    PossibleValuesParser::new(PRESETS.iter().map(|(name, _)| name))
}

pub(super) fn run(command: Command) -> Result<()> {
    match command {
        Command::Ls => output::columns(PRESETS.iter().map(|(name, text)| {
            let heading = text.lines().next().unwrap_or_default().trim_start_matches("# ");
            [name.to_string(), heading.to_owned()]
        })),
        Command::Show { name } => {
            let mut chosen = PRESETS.iter().filter(|(preset, _)| *preset == name);
            chosen.try_for_each(|(_, text)| output::write(text.as_bytes()))
        }
    }
}
