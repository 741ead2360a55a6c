//! The `purser` command.

mod cli;
mod config;
mod example;
mod logging;
mod orchestrator;

fn main() -> std::process::ExitCode {
    purser_provider::runtime::embedded::run_launcher_if_asked();
    cli::main()
}
