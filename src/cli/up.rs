//! `purser up` and `purser down`.

use std::env;
use std::fs::{File, TryLockError};
use std::io::{self, Seek};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use purser_daemon::api::Control;
use purser_daemon::api::methods::ShutDown;
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use super::daemon::Address;
use super::output;
use crate::config::{self, Search};
use crate::orchestrator::Orchestrator;

/// How long a start in the background may take, including any wait for a concurrent start.
const START_WAIT: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub(super) struct Args {
    /// Start the daemon in the background, unless it is up already, and return once it answers
    #[arg(short, long)]
    pub(super) detach: bool,
    /// Set by `--detach` on the process that it starts.
    #[arg(long, hide = true)]
    detached: bool,
}

#[derive(clap::Args)]
pub(super) struct Down {
    /// Stop even if a rotated secret cannot be written to disk and would be lost
    #[arg(long)]
    force: bool,
}

pub(super) async fn run(Args { detach, detached }: Args, config: Option<&Path>) -> Result<()> {
    let loaded = config::load(&config::locate(config, Search::Everywhere)?)?;
    if detach {
        let late = "the daemon has not answered within a minute; see `purser logs`";
        return timeout(START_WAIT, start_detached(&loaded)).await.context(late)?;
    }
    if detached {
        rustix::process::setsid().context("cannot leave the terminal's session")?;
    }
    let mut orchestrator = Orchestrator::start(loaded, !detached).await?;
    orchestrator.until_signalled().await;
    orchestrator.shut_down().await
}

/// Starts a daemon unless one is up. An intermediate process starts it and exits, because editors
/// kill all the descendants of their MCP servers.
pub(super) async fn ensure_running(address: &Address) -> Result<()> {
    if address.try_connect().await?.is_some() {
        return Ok(());
    }
    let start = up(&config::load(&address.config)?.path, "--detach")?.output().await?;
    start.status.success().then_some(()).ok_or_else(|| failure(&start.stderr))
}

async fn start_detached(loaded: &config::Loaded) -> Result<()> {
    let address = Address::of_loaded(loaded);
    // Lock the config file so that concurrent starts wait for each other. This only saves time: the
    // state folder's lock is what prevents a second daemon, so a failure to lock is ignored.
    let lock = File::open(&loaded.path)?;
    while address.try_connect().await?.is_none() {
        if !matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            break;
        }
        sleep(RETRY_AFTER).await;
    }
    if address.try_connect().await?.is_some() {
        return output::line("the daemon is up already");
    }
    // The daemon can still write to a file after this process has exited, but not to a pipe.
    let mut errors = tempfile::tempfile()?;
    let mut daemon = up(&loaded.path, "--detached")?;
    let mut daemon = daemon.stdout(Stdio::null()).stderr(errors.try_clone()?).spawn()?;
    loop {
        let has_ended = daemon.try_wait()?.is_some();
        if address.try_connect().await?.is_some() {
            return output::line("the daemon is up; `purser down` stops it");
        }
        if has_ended {
            errors.rewind()?;
            return Err(failure(io::read_to_string(errors)?.as_bytes()));
        }
        sleep(RETRY_AFTER).await;
    }
}

fn up(config: &Path, flag: &str) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.arg("-c").arg(config).args(["up", flag]).current_dir("/").stdin(Stdio::null());
    Ok(command)
}

/// The error that another `purser` printed.
fn failure(stderr: &[u8]) -> anyhow::Error {
    match String::from_utf8_lossy(stderr).trim().trim_start_matches("error: ") {
        "" => anyhow!("the daemon ended at its start; run `purser up` to see why"),
        error => anyhow!("{error}"),
    }
}

pub(super) async fn down(Down { force }: Down, config: Option<&Path>) -> Result<()> {
    let address = Address::of(config, Search::Everywhere)?;
    let Some(daemon) = address.try_connect().await? else {
        return output::line("no daemon is up");
    };
    // The daemon sends the outcome and then exits, which closes the link. If it refuses to stop, it
    // finishes the scope instead.
    let (mut responses, mut outcome) = (daemon.call(ShutDown { force }), None);
    loop {
        match responses.next().await {
            Ok(Some(())) => outcome = Some(Ok(())),
            Err(failure) if failure.kind() != Some("closed") => outcome = Some(Err(failure)),
            Ok(None) | Err(_) => break,
        }
    }
    // A daemon that was already exiting may not have read the request.
    ensure!(
        outcome.transpose()?.is_some() || Control::was_stopped(&address.paths.state_dir),
        "the daemon died before it had shut down; see `purser logs`, and `purser vault ls` for logins that may be spent"
    );
    output::line("the daemon has stopped")
}
