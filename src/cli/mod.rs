//! The command line. Each command has a module with its arguments and its `run`.

mod add;
mod backup;
mod call;
mod check;
mod client_file;
mod completions;
mod config_file;
mod connect;
mod cp;
mod daemon;
mod db;
mod demo;
mod describe;
mod df;
mod diff;
mod disconnect;
mod doctor;
mod exec;
mod image;
mod import;
mod init;
mod input;
mod inside;
mod jobs;
mod lifecycle;
mod login;
mod logs;
mod man;
mod mcp;
pub(crate) mod output;
mod preset;
mod project;
mod provider;
mod ps;
mod remove;
mod reply;
mod report;
mod schema;
mod search;
mod send;
mod tighten;
mod tools;
mod trial;
mod up;
mod upgrade;
mod url;
mod vault;
mod volume;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use purser_daemon::api;
use purser_wire::payload::Failure;

use crate::config::ConfigError;
use crate::example;

/// Runs AI agents and their MCP tools in containers.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// The config file [default: $PURSER_CONFIG, or purser.toml in .purser, ., ~/.config/purser or /etc/purser]
    #[arg(short, long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a short demo with real containers, in a temporary folder
    Demo(demo::Args),
    /// Write a starter config
    Init(init::Args),
    /// List and print the coding agents that Purser knows how to run
    #[command(subcommand)]
    Preset(preset::Command),
    /// Add an MCP client's servers to the config, and their secrets to the vault
    Import(import::Args),
    /// Add Purser to an MCP client's config
    Connect(connect::Args),
    /// Put an MCP client's entries back as they were before `connect`
    Disconnect(disconnect::Args),
    /// Add a tool from its README's command line, its URL or the MCP registry, and try it
    Add(add::Args),
    /// Remove a tool from the config. Its secrets and its data are kept
    Remove(remove::Args),
    /// Stop a tool and hide it from its agents, but keep it in the config
    Disable(remove::Args),
    /// Undo `disable`
    Enable(remove::Args),
    /// Find servers in the MCP registry
    Search(search::Args),
    /// Show each tool's and agent's installed version beside the newest
    Outdated(upgrade::Outdated),
    /// Move tools and agents to their newest versions. A tool whose new version fails keeps the old
    Upgrade(upgrade::Upgrade),
    /// Show how a tool's definitions differ from those that were recorded
    Diff(diff::Args),
    /// Record a tool's changed definitions, which lets those of a pinned tool through
    Approve(diff::Approve),
    /// Show the hosts that tools and agents have used, and allow them only those
    Tighten(tighten::Args),
    /// Sign in to a tool's server
    Login(login::Login),
    /// Delete a tool's login, and have its issuer revoke it
    Logout(login::Owner),
    /// Check the config, and report what would keep an agent or a tool from starting
    Check,
    /// Check this host and the setup, and say how to fix each problem
    Doctor(doctor::Args),
    /// Run the daemon until SIGINT or SIGTERM
    Up(up::Args),
    /// Stop the daemon, and wait until it has exited
    Down(up::Down),
    /// Apply the changed config to the running daemon
    Reload,
    /// Show agents and their tools
    Ps(ps::Args),
    /// Send an agent a message, and print its reply
    Send(send::Args),
    /// List, follow and cancel the messages that agents were sent
    Jobs(jobs::Args),
    /// Run a command in the container of an agent or a tool
    Exec(exec::Args),
    /// Copy files into or out of a container
    Cp(cp::Args),
    /// List an agent's tools
    Tools(tools::Args),
    /// Show the description in an image's /DIVERGE.md
    Describe(describe::Args),
    /// Call one of an agent's tools
    Call(call::Args),
    /// Serve an agent's tools on standard input and output, for an MCP client
    Mcp(mcp::Args),
    /// Print the URL and the token of an agent's tools
    Url(url::Args),
    /// Show the daemon's log and the containers' output
    Logs(logs::Args),
    /// Stop an agent's container
    Stop(lifecycle::Stop),
    /// Replace the container of an agent or a tool
    Restart(lifecycle::Restart),
    /// Store, read and list secrets
    #[command(subcommand)]
    Vault(vault::Command),
    /// List, update and delete images
    #[command(subcommand)]
    Image(image::Command),
    /// List and delete named volumes
    #[command(subcommand)]
    Volume(volume::Command),
    /// Show what uses the disk: volumes, databases and images
    Df(df::Args),
    /// Write the vault, the volumes and the databases to an archive
    Backup(backup::Backup),
    /// Restore a backup, while the daemon is stopped
    Restore(backup::Restore),
    /// List, open and drop the databases of agents and tools
    #[command(subcommand)]
    Db(db::Command),
    /// Run containers for daemons on other machines, until SIGINT or SIGTERM
    Provider,
    /// Show the daemon's providers, and whether it can reach them
    Providers(provider::List),
    /// Write the man pages
    Man(man::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
    /// Print the JSON Schema of the config, for editors
    Schema,
    /// Run one of the example programs, which are meant for containers
    Example(example::Args),
    /// The program of a tool that has a `url`
    #[command(hide = true)]
    Bridge,
    /// The first init container of a pod
    #[cfg(feature = "kubernetes")]
    #[command(hide = true)]
    PreparePod {
        /// What the pod may connect to, as JSON
        network: String,
    },
}

impl Command {
    /// Whether it runs containers, or reads and writes their volumes, in its own process.
    fn handles_containers_files(&self) -> bool {
        use Command::*;
        matches!(
            self,
            Up(up::Args { detach: false, .. })
                | Provider
                | Doctor(_)
                | Backup(_)
                | Restore(_)
                | Df(_)
        )
    }
}

/// A mistake in a command's arguments or input. The exit status is 2, as for a config error.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct UsageError(pub(crate) String);

/// Makes the command exit with this status, without printing an error.
#[derive(Debug, thiserror::Error)]
#[error("exit status {0}")]
struct Exited(u8);

pub(crate) fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            if let Some(Exited(status)) = error.downcast_ref() {
                return ExitCode::from(*status);
            }
            output::error(format_args!("{error:#}"));
            ExitCode::from(if is_usage(&error) { 2 } else { 1 })
        }
    }
}

fn run(Cli { config, command }: Cli) -> Result<()> {
    let config = config.as_deref();
    if command.handles_containers_files() {
        purser_provider::runtime::embedded::join_subordinate_ids();
    }
    match command {
        Command::Init(args) => init::run(args, config),
        Command::Preset(command) => preset::run(command),
        Command::Check => check::run(config),
        Command::Logs(args) => logs::run(args, config),
        Command::Man(args) => man::run(args, Cli::command()),
        Command::Example(args) => example::run(args),
        Command::Doctor(args) => with_actors(doctor::run(args, config)),
        Command::Bridge => with_actors(crate::bridge::run()),
        #[cfg(feature = "kubernetes")]
        Command::PreparePod { network } => Ok(purser_provider::runtime::kubernetes::prepare_pod(
            crate::orchestrator::PROXY,
            &serde_json::from_str(&network)?,
        )?),
        Command::Demo(args) => with_actors(demo::run(args)),
        Command::Import(args) => with_actors(import::run(args, config)),
        Command::Connect(args) => with_actors(connect::run(args, config)),
        Command::Login(args) => with_actors(login::login(args, config)),
        Command::Logout(args) => with_actors(login::logout(args, config)),
        Command::Disconnect(args) => disconnect::run(args),
        Command::Add(args) => with_actors(add::run(args, config)),
        Command::Remove(args) => with_actors(remove::remove(args, config)),
        Command::Disable(args) => with_actors(remove::set_enabled(args, false, config)),
        Command::Enable(args) => with_actors(remove::set_enabled(args, true, config)),
        Command::Search(args) => with_actors(search::run(args)),
        Command::Outdated(args) => with_actors(upgrade::outdated(args, config)),
        Command::Upgrade(args) => with_actors(upgrade::upgrade(args, config)),
        Command::Diff(args) => with_actors(diff::diff(args, config)),
        Command::Approve(args) => with_actors(diff::approve(args, config)),
        Command::Tighten(args) => with_actors(tighten::run(args, config)),
        Command::Completions(args) => completions::run(args),
        Command::Schema => schema::run(),
        Command::Up(args) => with_actors(up::run(args, config)),
        Command::Down(args) => with_actors(up::down(args, config)),
        Command::Reload => with_actors(lifecycle::reload(config)),
        Command::Ps(args) => with_actors(ps::run(args, config)),
        Command::Send(args) => with_actors(send::run(args, config)),
        Command::Jobs(args) => with_actors(jobs::run(args, config)),
        Command::Exec(args) => with_actors(exec::run(args, config)),
        Command::Cp(args) => with_actors(cp::run(args, config)),
        Command::Tools(args) => with_actors(tools::run(args, config)),
        Command::Describe(args) => with_actors(describe::run(args, config)),
        Command::Call(args) => with_actors(call::run(args, config)),
        Command::Mcp(args) => with_actors(mcp::run(args, config)),
        Command::Url(args) => with_actors(url::run(args, config)),
        Command::Stop(args) => with_actors(lifecycle::stop(args, config)),
        Command::Restart(args) => with_actors(lifecycle::restart(args, config)),
        Command::Image(command) => with_actors(image::run(command, config)),
        Command::Db(command) => with_actors(db::run(command, config)),
        Command::Volume(command) => with_actors(volume::run(command, config)),
        Command::Df(args) => with_actors(df::run(args, config)),
        Command::Backup(args) => with_actors(backup::backup(args, config)),
        Command::Restore(args) => backup::restore(args, config),
        Command::Provider => with_actors(provider::run(config)),
        Command::Providers(args) => with_actors(provider::list(args, config)),
        Command::Vault(command) => with_actors(vault::run(command, config)),
    }
}

fn with_actors(command: impl Future<Output = Result<()>>) -> Result<()> {
    let system = actix_rt::System::new();
    let result = system.block_on(command);
    // Dropping the runtime would wait for a read of standard input that may never end.
    std::mem::forget(system);
    result
}

fn is_usage(error: &anyhow::Error) -> bool {
    let is_usage_failure = |failure: &Failure| failure.kind() == Some(api::USAGE);
    error.is::<ConfigError>()
        || error.is::<UsageError>()
        || error.downcast_ref().is_some_and(is_usage_failure)
}
