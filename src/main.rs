//! The `purser` command.

mod cli;
#[expect(dead_code, reason = "only the daemon loads the whole config")]
mod config;
mod example;
#[expect(dead_code, reason = "only the daemon starts logging")]
mod logging;

fn main() -> std::process::ExitCode {
    cli::main()
}
