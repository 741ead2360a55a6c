//! The command line. Each command is a module with its `Args` and its `run`.

mod check;
mod init;
mod logs;
pub(crate) mod output;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::config::ConfigError;
use crate::example;

/// Runs AI agents and their MCP tools in containers.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// The config file [default: $PURSER_CONFIG, ./purser.toml, or ~/.config/purser/purser.toml]
    #[arg(short, long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a starter config
    Init(init::Args),
    /// Check the config, and say what would not start
    Check(check::Args),
    /// Show what actors logged and containers printed
    Logs(logs::Args),
    /// Run one of the example programs, which are meant for containers
    Example(example::Args),
}

/// A request that cannot be met as it was made. It exits with status 2, as a config error does.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct UsageError(pub(crate) String);

pub(crate) fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            output::error(format_args!("{error:#}"));
            ExitCode::from(if error.is::<ConfigError>() || error.is::<UsageError>() {
                2
            } else {
                1
            })
        }
    }
}

fn run(Cli { config, command }: Cli) -> Result<()> {
    let config = config.as_deref();
    match command {
        Command::Init(args) => init::run(args, config),
        Command::Check(args) => check::run(args, config),
        Command::Logs(args) => logs::run(args, config),
        Command::Example(args) => example::run(args),
    }
}
