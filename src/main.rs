//! The `purser` command.

#[cfg(target_env = "gnu")]
mod allocator;
mod bridge;
mod cli;
mod clients;
mod config;
mod example;
mod import;
mod logging;
mod login;
mod orchestrator;
mod pasted;
mod registry;
mod rewrite;
mod stdio;
mod tighten;

#[global_allocator]
static ALLOCATOR: purser_wire::Allocator = purser_wire::Allocator;

fn main() -> std::process::ExitCode {
    purser_provider::runtime::embedded::run_launcher_if_asked();
    #[cfg(target_env = "gnu")]
    allocator::return_large_buffers();
    cli::main()
}
