//! Two stock programs, for the demo and the starter config. They know nothing of the daemon.

mod agent;
mod tool;

use anyhow::Result;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    program: Program,
}

#[derive(clap::Subcommand)]
enum Program {
    /// An MCP server on standard input and output, with `echo`, `add` and `spend`
    Tool,
    /// An agent that makes the tool calls that its message spells out
    Agent,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        match args.program {
            Program::Tool => tool::serve().await,
            Program::Agent => agent::answer().await,
        }
    })
}
