//! `purser exec`.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use purser_wire::payload::exec::{Command, Size, Terminal};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};

use super::Exited;
use super::inside::Inside;

#[derive(clap::Args)]
pub(super) struct Args {
    /// An agent, or AGENT/TOOL. It is started if it is not running
    name: String,
    /// The command and its arguments [default: a shell]
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

pub(super) async fn run(Args { name, command }: Args, config: Option<&Path>) -> Result<()> {
    let (inside, command) = (Inside::enter(name, config).await?, Command::Words(command));
    let (stdin, stdout, stderr) = (tokio::io::stdin(), tokio::io::stdout(), tokio::io::stderr());
    let status = if io::stdin().is_terminal() && io::stdout().is_terminal() {
        let mut changes = signal(SignalKind::window_change())?;
        let sizes = stream::poll_fn(move |cx| changes.poll_recv(cx)).map(|()| size());
        let name = std::env::var("TERM").unwrap_or_else(|_| "xterm".to_owned());
        let terminal = (Terminal { size: size(), name }, sizes.boxed_local());
        // The terminal is put back even if this process is told to end.
        let mut terminated = signal(SignalKind::terminate())?;
        let _raw = RawMode::enter().context("cannot set the terminal to raw mode")?;
        tokio::select! {
            status = inside.run(command, Some(terminal), stdin, stdout, stderr) => status?,
            _ = terminated.recv() => 128 + libc::SIGTERM as u8,
        }
    } else {
        inside.run(command, None, stdin, stdout, stderr).await?
    };
    if status == 0 { Ok(()) } else { Err(Exited(status).into()) }
}

fn size() -> Size {
    let size = termios::tcgetwinsize(io::stdout()).map(|size| (size.ws_row, size.ws_col));
    let (rows, columns) = size.unwrap_or_default();
    Size { rows, columns }
}

/// While this exists, every key, such as Ctrl-C, goes to the container's terminal.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0).ok();
    }
}
