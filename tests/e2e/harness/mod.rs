//! A [`Purser`] is a temporary folder with a config, the commands that run in it, and its daemon.
//!
//! Every wait has a deadline. A test that fails prints the journal. Every test also checks that its
//! daemon stops cleanly and leaves nothing behind.

mod client;
pub(crate) mod cluster;
mod commands;
mod company;
mod config;
mod disk;
mod fixtures;
mod http;
mod internet;
mod issuer;
mod logins;
mod oauth;
mod packages;
mod postgres;
mod process;
mod remote;
mod traces;
mod users;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

pub(crate) use rustix::process::Signal;
use tempfile::TempDir;

pub(crate) use self::client::{Client, Generation};
use self::cluster::Namespace;
pub(crate) use self::company::{Squid, Website};
pub(crate) use self::disk::{FileSystem, Mount};
pub(crate) use self::fixtures::{Registry, fixture};
pub(crate) use self::internet::Internet;
pub(crate) use self::issuer::Issuer;
pub(crate) use self::logins::LoginIssuer;
pub(crate) use self::oauth::OAuthIssuer;
pub(crate) use self::packages::REGISTRY_TOKEN;
pub(crate) use self::postgres::psql;
pub(crate) use self::process::{Process, Running, install_script};
pub(crate) use self::remote::{Machine, portable_image, portable_tool, token};
use self::traces::Traces;
pub(crate) use self::traces::{SMALL_DISK, small_disk_size};

/// Only a failing test waits this long, so it can allow for a busy machine.
pub(crate) const DEADLINE: Duration = Duration::from_secs(120);

/// In the emulated guest, `initdb` or an install alone can take minutes.
const GUEST_DEADLINE: Duration = Duration::from_secs(15 * 60);

const BINARY: &str = env!("CARGO_BIN_EXE_purser");

/// Polls until `attempt` returns `Some`.
#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    let deadline =
        if std::env::var_os("PURSER_GUEST").is_some() { GUEST_DEADLINE } else { DEADLINE };
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(start.elapsed() < deadline, "gave up waiting for {what}");
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(2), DEADLINE / 500));
    }
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

#[track_caller]
pub(crate) fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

pub(crate) fn as_windows_saves(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

pub(crate) struct Purser {
    daemon: Option<Running>,
    traces: Traces,
    namespace: Option<Namespace>,
    /// The start of every command line, before the binary.
    wrapper: Vec<String>,
    folder: TempDir,
}

impl Purser {
    /// A folder with no config yet. Its `shared/` is `/shared` in the containers of [`config`].
    pub(crate) fn empty() -> Self {
        let folder = tempfile::Builder::new().prefix("e2e-").tempdir().unwrap();
        let namespace = cluster::is_in_use().then(|| Namespace::create(folder.path()));
        fs::create_dir_all(folder.path().join("shared")).unwrap();
        Self { daemon: None, traces: Traces::of(folder.path()), namespace, wrapper: vec![], folder }
    }

    #[cfg(feature = "kubernetes")]
    pub(crate) fn namespace(&self) -> &Namespace {
        self.namespace.as_ref().expect("this test runs under tests/kubernetes/run")
    }

    /// A folder with this config and no daemon yet. See [`config`] for the shorthands.
    pub(crate) fn new(config: &str) -> Self {
        let purser = Self::empty();
        purser.configure(config);
        purser
    }

    /// A folder with this config, these vault keys and a running daemon.
    #[track_caller]
    pub(crate) fn start(config: &str, vault: &[(&str, &str)]) -> Self {
        let mut purser = Self::new(config);
        vault.iter().for_each(|(key, value)| purser.vault_set(key, value));
        purser.up();
        purser
    }

    pub(crate) fn configure(&self, config: &str) {
        self.write("purser.toml", &config::expand(config));
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    #[track_caller]
    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    #[track_caller]
    pub(crate) fn wait_for_file(&self, name: &str) {
        wait_until(name, || self.path(name).exists());
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut words = self.wrapper.iter().map(String::as_str).chain([BINARY]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(arguments).current_dir(&self.folder);
        command.env("HOME", self.folder.path()).env("TMPDIR", self.folder.path());
        command.envs(self.namespace.iter().map(|it| ("KUBECONFIG", it.kubeconfig())));
        // No test reads this machine's logins or reaches its engine.
        command.env("DOCKER_CONFIG", self.path("docker"));
        command.env("REGISTRY_AUTH_FILE", self.path("auth.json"));
        command.env("DOCKER_HOST", format!("unix://{}", self.path("docker.sock").display()));
        let authority = Some(self.path("authority.pem")).filter(|file| file.exists());
        command.envs(authority.map(|file| ("SSL_CERT_FILE", file)));
        let path = std::env::var("PATH").unwrap_or_default();
        command.env("PATH", format!("{}:{path}", self.path("bin").display()));
        for variable in [
            "PURSER_CONFIG",
            "RUST_LOG",
            "XDG_CONFIG_HOME",
            "XDG_STATE_HOME",
            "CODEX_HOME",
            "CLAUDE_CONFIG_DIR",
            "GEMINI_CLI_HOME",
        ] {
            command.env_remove(variable);
        }
        for (variable, _) in std::env::vars().filter(|(it, _)| packages::steers_installs(it)) {
            command.env_remove(variable);
        }
        command
    }

    /// Starts a command. [`Running::ok`] and [`Running::fails`] wait for it.
    pub(crate) fn run(&self, arguments: &[&str]) -> Running {
        Running::spawn(self.command(arguments))
    }

    /// Starts the daemon, and waits until it answers.
    #[track_caller]
    pub(crate) fn up(&mut self) {
        self.up_with(&[]);
    }

    /// Like [`up`](Self::up), with more variables in the daemon's environment.
    #[track_caller]
    pub(crate) fn up_with(&mut self, variables: &[(&str, &str)]) {
        assert!(self.daemon.is_none(), "the daemon is up already");
        let mut daemon = self.command(&["up"]);
        daemon.envs(variables.iter().copied());
        let mut daemon = Running::spawn(daemon);
        wait_until("the daemon to answer", || {
            assert!(daemon.is_running(), "the daemon ended:\n{}", daemon.stderr());
            self.run(&["ps"]).wait().success()
        });
        self.daemon = Some(daemon);
    }

    pub(crate) fn daemon(&self) -> &Running {
        self.daemon.as_ref().expect("the daemon is up")
    }

    /// The daemon's descendants, without the one that stays to fork its launchers.
    pub(crate) fn processes(&self) -> Vec<Process> {
        let all = self.daemon().process().descendants().into_iter();
        all.filter(|it| it.file("comm") != "purser-spawner\n").collect()
    }

    /// Whether this daemon or provider is the one that runs the container.
    pub(crate) fn runs(&self, container: Process) -> bool {
        match &self.namespace {
            Some(namespace) => namespace.has(container),
            None => self.daemon().process().descendants().contains(&container),
        }
    }

    /// Waits for the exit of a daemon that has already been signalled.
    #[track_caller]
    pub(crate) fn wait_for_exit(mut self) {
        self.daemon.take().expect("the daemon is up").ok();
    }

    /// Ends the daemon, and checks that nothing of it is left. Returns its standard error.
    #[track_caller]
    pub(crate) fn down(&mut self, signal: Signal) -> String {
        self.down_while(signal, |_| ())
    }

    /// Like [`down`](Self::down), but runs `meanwhile` between the signal and the exit.
    #[track_caller]
    pub(crate) fn down_while(
        &mut self,
        signal: Signal,
        meanwhile: impl FnOnce(&Running),
    ) -> String {
        let mut daemon = self.daemon.take().expect("the daemon is up");
        assert!(daemon.is_running(), "the daemon ended by itself:\n{}", daemon.stderr());
        self.traces.note(daemon.process());
        daemon.process().signal(signal);
        meanwhile(&daemon);
        let (status, log) = (daemon.wait(), daemon.stderr());
        assert!(status.success() || signal == Signal::KILL, "{status}:\n{log}");
        assert!(!log.contains("panicked"), "{log}");
        self.traces.wait_until_gone();
        self.namespace.iter().for_each(Namespace::wait_until_nothing_runs);
        log
    }
}

/// When dropped, stops a daemon that was started in the background.
pub(crate) struct Detached<'a>(pub(crate) &'a Purser);

impl Drop for Detached<'_> {
    fn drop(&mut self) {
        self.0.run(&["down"]).wait();
    }
}

impl Drop for Purser {
    fn drop(&mut self) {
        if thread::panicking() {
            if let Ok(journal) = self.command(&["logs", "-n", "100"]).output() {
                eprintln!("The journal:\n{}", String::from_utf8_lossy(&journal.stdout));
            }
            let log = self.daemon.as_ref().map(Running::stderr).unwrap_or_default();
            log.find("panicked").inspect(|&at| eprintln!("The daemon {}", &log[at..]));
        } else if self.daemon.is_some() {
            self.down(Signal::TERM);
        } else {
            self.traces.wait_until_gone();
        }
    }
}
