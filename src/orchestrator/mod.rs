//! A daemon and its embedded provider in one process, joined by in-memory links.

mod proxy;
pub(crate) mod pulls;
pub(crate) mod service_manager;
mod standalone;
mod trial;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, future, io};

use anyhow::{Context, Result};
use futures_util::FutureExt;
use purser_daemon::config::Config;
use purser_daemon::{Daemon, StateFolder, StoreError, Wiring};
use purser_provider::images::LockFile;
use purser_provider::runtime::Runtime;
use purser_provider::runtime::embedded::{Embedded, Settings, ensure_delegated_cgroup};
use purser_provider::{Identity, Provider};
use purser_wire::Link;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::info;

pub(crate) use self::proxy::PROXY;
pub(crate) use self::standalone::provide;
pub(crate) use self::trial::try_container;
use crate::config::{self, Loaded, ProviderConfig, RuntimeConfig};
use crate::logging;

/// How long to wait for a `purser vault` command that has the state folder locked.
const LOCK_WAIT: Duration = Duration::from_secs(2);

/// How long an exit waits for the last containers to be cleaned up.
const CLEANUP_WAIT: Duration = Duration::from_secs(5);

pub(crate) struct Orchestrator {
    daemon: Daemon,
    provider: Provider,
    signals: Signals,
    _logging: logging::Guard,
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Signal,
    /// How many times SIGINT or SIGTERM has come.
    stops: u32,
}

impl Signals {
    fn new() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: signal(SignalKind::hangup())?,
            stops: 0,
        })
    }

    /// Waits for SIGINT or SIGTERM, tells systemd, and returns the signal's name.
    async fn until_stop(&mut self, on_hangup: impl Fn()) -> &'static str {
        let signal = self.next_stop(on_hangup).await;
        service_manager::report_stopping();
        signal
    }

    async fn until_second_stop(&mut self) {
        while self.stops < 2 {
            self.next_stop(|| ()).await;
        }
    }

    async fn next_stop(&mut self, on_hangup: impl Fn()) -> &'static str {
        let signal = loop {
            tokio::select! {
                _ = self.interrupt.recv() => break "SIGINT",
                _ = self.terminate.recv() => break "SIGTERM",
                _ = self.hangup.recv() => on_hangup(),
            }
        };
        self.stops += 1;
        signal
    }
}

impl Orchestrator {
    /// Logs go to the journal and, with `console`, to standard error.
    pub(crate) async fn start(loaded: Loaded, console: bool) -> Result<Self> {
        let signals = Signals::new()?;
        // Lock the state folder first, because every later step assumes that no other process uses
        // it.
        let state = open_state(&loaded.daemon).await?;
        let logging = logging::start(&loaded.log, &loaded.daemon.state_dir, console)?;
        let provider = start_provider(&loaded).await?;
        let Loaded { path, daemon: config, .. } = loaded;
        let wiring = Wiring {
            provider: dial(provider.clone()),
            budget: provider.budget().clone(),
            pulls: pulls::observer(),
            reread: reread(path),
        };
        Ok(Self {
            daemon: Daemon::start(config, state, wiring).await?,
            provider,
            signals,
            _logging: logging,
        })
    }

    /// Reloads at each SIGHUP, and returns at SIGINT, SIGTERM or `purser down`.
    pub(crate) async fn until_signalled(&mut self) {
        service_manager::report_ready(self.daemon.health_check());
        let signal = tokio::select! {
            signal = self.signals.until_stop(|| self.daemon.reload()) => signal,
            () = self.daemon.shutdown().requested() => "`purser down`",
        };
        info!(actor = "daemon", "shutting down on {signal}");
    }

    /// Waits for every rotation to reach the disk, unless a second SIGINT or SIGTERM comes.
    pub(crate) async fn shut_down(mut self) -> Result<()> {
        let force = async {
            self.signals.until_second_stop().await;
            self.daemon.shutdown().force();
            future::pending().await
        };
        let stopped = tokio::select! {
            stopped = self.daemon.shut_down() => stopped.map_err(anyhow::Error::from),
            never = force => never,
        };
        let cleaned = tokio::time::timeout(CLEANUP_WAIT, self.provider.drained()).await;
        let outcome = stopped.and(cleaned.context("a container did not stop in time"));
        match &outcome {
            Ok(()) => info!(actor = "daemon", "stopped"),
            // Nobody reads the standard error of a daemon in the background.
            Err(error) => tracing::error!(actor = "daemon", "{error}"),
        }
        self.daemon.report_exit(outcome.as_ref().copied().map_err(ToString::to_string)).await;
        outcome
    }
}

/// The caller holds the state folder's lock.
async fn start_provider(loaded: &Loaded) -> Result<Provider> {
    let lock = LockFile::of(&loaded.path, &loaded.daemon.state_dir);
    let runtime: Arc<dyn Runtime> = match &loaded.runtime {
        RuntimeConfig::Embedded => Arc::new(embedded(loaded, &lock)?),
        #[cfg(feature = "kubernetes")]
        RuntimeConfig::Kubernetes(settings) => {
            use purser_provider::runtime::kubernetes::Kubernetes;
            Arc::new(Kubernetes::connect(settings.clone()).await?)
        }
    };
    proxy::unmap();
    Ok(Provider::new(&loaded.daemon.state_dir, runtime)?.with_lock(lock))
}

fn embedded(
    Loaded { path, daemon: config, provider, .. }: &Loaded,
    lock: &LockFile,
) -> Result<Embedded> {
    let served = provider.iter().flat_map(ProviderConfig::secret_files);
    ensure_delegated_cgroup();
    Ok(Embedded::new(Settings {
        state_dir: config.state_dir.clone(),
        proxy: PROXY,
        hidden: served
            .chain([config.vault_key_file.clone()])
            .chain(service_manager::vault_key())
            .collect(),
        read_only: [path.clone()].into_iter().chain(lock.paths()).collect(),
    })?)
}

async fn open_state(config: &Config) -> Result<StateFolder, StoreError> {
    let deadline = Instant::now() + LOCK_WAIT;
    let key_file = service_manager::vault_key().unwrap_or_else(|| config.vault_key_file.clone());
    loop {
        match StateFolder::open(&config.state_dir, &key_file) {
            Err(StoreError::InUse(_)) if Instant::now() < deadline => {
                tokio::time::sleep(LOCK_WAIT / 100).await
            }
            opened => return opened,
        }
    }
}

fn dial(provider: Provider) -> purser_daemon::Dial {
    Box::new(move || {
        let (near, far) = Link::pair();
        provider.serve(far, Identity::embedded());
        future::ready(Ok(near)).boxed_local()
    })
}

fn reread(path: PathBuf) -> purser_daemon::Reread {
    fn read(path: &Path) -> Result<Config, String> {
        // An editor that saves in place leaves the file empty for a moment. Loading that would
        // remove every agent and tool.
        if fs::metadata(path).is_ok_and(|file| file.len() == 0) {
            return Err(format!("{} is empty; save it again, then reload", path.display()));
        }
        config::load(path).map(|loaded| loaded.daemon).map_err(|error| error.to_string())
    }
    Box::new(move || {
        let path = path.clone();
        tokio::task::spawn_blocking(move || read(&path))
            .map(|read| read.map_err(|error| error.to_string())?)
            .boxed_local()
    })
}
