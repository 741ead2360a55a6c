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

/// How long a start in the background may take, its wait for another one included.
const START_WAIT: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub(super) struct Args {
    /// Run it in the background, unless it is up already, and return once it answers
    #[arg(short, long)]
    detach: bool,
    /// Be the process that `--detach` starts.
    #[arg(long, hide = true)]
    detached: bool,
}

#[derive(clap::Args)]
pub(super) struct Down {
    /// Stop it even if that loses a rotated secret which the disk refuses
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

/// Has a daemon up. It is started through a process that ends, because editors kill all that
/// descends from a server of theirs.
pub(super) async fn ensure(address: &Address) -> Result<()> {
    if address.try_connect().await?.is_some() {
        return Ok(());
    }
    let start = up(&config::load(&address.config)?.path, "--detach")?.output().await?;
    start.status.success().then_some(()).ok_or_else(|| failure(&start.stderr))
}

async fn start_detached(loaded: &config::Loaded) -> Result<()> {
    let address = Address::of_loaded(loaded);
    // Editors that open together take turns. The state folder's own lock is what keeps out a second
    // daemon, so a file system that has no such locks costs only time.
    let turn = File::open(&loaded.path)?;
    while address.try_connect().await?.is_none() {
        if !matches!(turn.try_lock(), Err(TryLockError::WouldBlock)) {
            break;
        }
        sleep(RETRY_AFTER).await;
    }
    if address.try_connect().await?.is_some() {
        return output::line("the daemon is up already");
    }
    // Unlike a pipe, a file can be written to after this process has gone.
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
    // The outcome comes just before the exit, which closes the link. A refusal is followed by a finish.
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
