//! PID 1 of every container.

use std::process::ExitCode;

fn main() -> ExitCode {
    eprintln!("purser-proxy: this build serves no program");
    ExitCode::FAILURE
}
