//! The server that Purser runs itself: started at its first use, and again whenever it is killed.

mod folder;
mod process;
mod programs;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::Signal;
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{Instrument, error, error_span, info, warn};

use self::folder::Folder;
pub use self::folder::PrivateData;
use self::process::Process;
pub(super) use self::programs::OLDEST_VERSION;
use super::error::{DatabaseError, StartError};
use super::server::socket_path;

pub(super) const ADMINISTRATOR: &str = "purser";

/// The port is only part of the socket's name. The server does not listen on TCP.
pub(super) const PORT: u16 = 5432;

/// The least time from one start to the next.
const START_PAUSE: Duration = Duration::from_secs(1);

/// How long a shutdown may take to write its checkpoint. Without one, the next start recovers.
const STOP_TIME: Duration = Duration::from_secs(10);

const SETTINGS: &[&str] = &[
    "listen_addresses=",
    "max_connections=500",
    // End a query when the container that sent it has gone.
    "client_connection_check_interval=2s",
    // Errors and statements would quote the scopes' data.
    "log_min_messages=log",
    "log_min_error_statement=panic",
];

#[derive(Clone)]
enum Phase {
    Unused,
    Starting,
    /// The server's process exists, but may not be listening yet.
    Up {
        programs: PathBuf,
    },
    /// The start failed. After [`START_PAUSE`], the next connection tries again.
    Failed(StartError),
    Stopped,
}

#[derive(Clone)]
pub(super) struct Private {
    folder: PathBuf,
    programs: Option<PathBuf>,
    phase: watch::Sender<Phase>,
    is_ending: watch::Sender<bool>,
}

impl Private {
    pub(super) fn new(state_dir: &Path, programs: Option<PathBuf>) -> Self {
        let (phase, is_ending) = (watch::Sender::new(Phase::Unused), watch::Sender::new(false));
        Self { folder: state_dir.join(PrivateData::FOLDER), programs, phase, is_ending }
    }

    pub(super) fn socket_folder(&self) -> PathBuf {
        self.folder.join(folder::SOCKET)
    }

    pub(super) async fn connect(&self) -> Result<UnixStream, DatabaseError> {
        let begin = |phase: &mut Phase| {
            matches!(phase, Phase::Unused).then(|| *phase = Phase::Starting).is_some()
        };
        if self.phase.send_if_modified(begin) {
            let span = error_span!(parent: None, "actor", actor = "database");
            actix::spawn(self.clone().supervise().instrument(span));
        }
        match self.wait_for_phase(|phase| !matches!(phase, Phase::Starting)).await {
            Phase::Failed(error) => return Err(error.into()),
            Phase::Stopped => return Err(StartError::ShuttingDown.into()),
            _ => {}
        }
        // A socket's address holds only 107 bytes, and a state folder's path can be longer.
        let folder = File::open(self.socket_folder())?;
        let short = format!("/proc/self/fd/{}", folder.as_raw_fd());
        Ok(UnixStream::connect(socket_path(short.as_ref(), PORT)).await?)
    }

    pub(super) fn has_data(&self) -> bool {
        self.folder.join(folder::DATA).exists()
    }

    /// Copies the data of a server that is up.
    pub(super) async fn copy_to(&self, target: &Path) -> Result<(), DatabaseError> {
        let Phase::Up { programs } = self.phase.borrow().clone() else {
            return Err(DatabaseError::Copy("their server has just ended".into()));
        };
        let mut copy = Command::new(programs.join("pg_basebackup"));
        copy.env_clear().current_dir(self.socket_folder()).arg("--host=/proc/self/cwd");
        copy.args(["--port", &PORT.to_string(), "--username", ADMINISTRATOR, "--no-password"]);
        copy.args(["--checkpoint=fast", "--no-manifest", "--no-sync", "--pgdata"]).arg(target);
        Process::run(copy).await.map_err(|error| DatabaseError::Copy(error.to_string()))
    }

    pub(super) async fn shut_down(&self) {
        self.is_ending.send_replace(true);
        self.wait_for_phase(|phase| !matches!(phase, Phase::Starting | Phase::Up { .. })).await;
        self.phase.send_replace(Phase::Stopped);
    }

    async fn wait_for_phase(&self, is_reached: impl Fn(&Phase) -> bool) -> Phase {
        let mut phases = self.phase.subscribe();
        phases.wait_for(is_reached).await.map_or(Phase::Stopped, |phase| phase.clone())
    }

    async fn ending(&self) {
        self.is_ending.subscribe().wait_for(|&is_ending| is_ending).await.ok();
    }

    async fn supervise(self) {
        let failure = loop {
            let next_start = Instant::now() + START_PAUSE;
            if let Err(failure) = self.run().await {
                break failure;
            }
            self.phase.send_replace(Phase::Starting);
            sleep_until(next_start).await;
        };
        if !matches!(failure, StartError::ShuttingDown) {
            error!("{failure}");
            self.phase.send_replace(Phase::Failed(failure));
            sleep(START_PAUSE).await;
        }
        let is_ending = *self.is_ending.borrow();
        self.phase.send_replace(if is_ending { Phase::Stopped } else { Phase::Unused });
    }

    /// Starts the server and waits for it to end. `Ok` if it was stopped from outside and should
    /// restart.
    async fn run(&self) -> Result<(), StartError> {
        let (mut server, programs) = tokio::select! {
            biased;
            () = self.ending() => return Err(StartError::ShuttingDown),
            server = self.start() => server?,
        };
        self.phase.send_replace(Phase::Up { programs });
        tokio::select! {
            status = server.wait() => match status? {
                status if status.code().is_some_and(|code| code != 0) => Err(server.failure(status).into()),
                status => {
                    warn!("the private server ended ({status}); starting it again");
                    Ok(())
                }
            },
            () = self.ending() => {
                for signal in [Signal::INT, Signal::QUIT] {
                    server.signal(signal);
                    timeout(STOP_TIME, server.wait()).await.ok();
                }
                Err(StartError::ShuttingDown)
            }
        }
    }

    async fn start(&self) -> Result<(Process, PathBuf), StartError> {
        let path = self.folder.clone();
        let folder = blocking(move || Folder::claim(path)).await?;
        let programs = programs::find(self.programs.as_deref(), &folder).await?;
        let folder = match folder.version {
            Some(_) => folder,
            None => {
                let mut initdb = folder.command(&programs.join("initdb"));
                initdb.args(["--pgdata", &folder.inside(folder::NEW_DATA)]);
                initdb.args(["--username", ADMINISTRATOR, "--auth=reject"]);
                initdb.args(["--encoding=UTF8", "--locale=C.UTF-8"]);
                Process::run(initdb).await?;
                blocking(move || folder.adopt_new_data().map(|()| folder)).await?
            }
        };
        let mut postgres = folder.command(&programs.join("postgres"));
        postgres.args(["-D", &folder.inside(folder::DATA), "-k", &folder.inside(folder::SOCKET)]);
        postgres.arg(format!("--hba_file={}", folder.inside(folder::ACCESS_RULES)));
        postgres.arg(format!("--port={PORT}"));
        postgres.args(SETTINGS.iter().map(|setting| format!("--{setting}")));
        let server = Process::spawn(postgres)?;
        info!("started the private server from {}", programs.display());
        Ok((server, programs))
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
