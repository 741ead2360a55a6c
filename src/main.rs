//! The `purser` command.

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
    purser_wire::Allocator::bound_the_heap();
    cli::main()
}
