//! The two containers of an install. Each is a run of a stock agent whose program is a shell and
//! whose one message is the script. That keeps the settings out of command lines and off the disk.

use std::cell::RefCell;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::Fuse;
use futures_util::{FutureExt, StreamExt};
use purser_wire::Client;
use purser_wire::payload::adapter::RESERVED_MEMBER;
use purser_wire::payload::agent::{Chunk, Message};
use purser_wire::payload::image::{Image, ImageSource, Resolving};
use purser_wire::payload::package::{self, Ecosystem, Package, Source};
use purser_wire::payload::run::{RunResponse, Status};
use purser_wire::payload::sandbox::Sandbox;
use purser_wire::payload::{Failure, Kind, json, outcome, tagged_json};
use purser_wire::tags::provider::AGENTS_RUN;
use purser_wire::tags::{Channel, Tags};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::error::PackageError;
use super::host_volume;
use super::lock::Locked;
use super::reach::Reach;
use super::settings::Settings;
use super::toolchain::Toolchain;
use super::tree::Tree;

const TIME: Duration = Duration::from_secs(20 * 60);
const LOOK_UP_TIME: Duration = Duration::from_secs(2 * 60);
const MEMORY: u64 = 4 << 30;
const DISK: u64 = 4 << 30;
const PIDS: u64 = 2048;
const LONGEST_REPORT: usize = 8 << 20;

/// What the build prints. The package could have forged it, so it is used only for that package.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    /// Absent from the records of Purser 0.1.0.
    pub(super) name: Option<String>,
    /// For a repository, the commit.
    pub(super) version: String,
    pub(super) executables: Vec<String>,
}

pub(super) struct Installer<'a> {
    pub(super) provider: Client,
    /// The `host` image, with the toolchain and the new folder.
    pub(super) image: Image,
    pub(super) wanted: &'a Package,
    pub(super) toolchain: &'a Toolchain,
    /// The lock's entry, unless the newest versions are wanted.
    pub(super) locked: Option<&'a Locked>,
    pub(super) reach: RefCell<Reach>,
    pub(super) progress: &'a dyn Fn(Resolving),
}

impl Installer<'_> {
    /// Fetches and builds the package. Returns `None` without building if `is_installed` accepts
    /// the tree and the commit that the fetch found. The commit is empty for a registry's package.
    pub(super) async fn run(
        &self,
        settings: Settings,
        is_installed: impl Fn(&Tree, &str) -> bool,
    ) -> Result<Option<(Report, Tree)>, PackageError> {
        let steps = async {
            let printed = self.fetch(&settings).await?;
            let (commit, tree) = printed.split_once('\n').unwrap_or((&printed, ""));
            let tree = match self.locked_tree() {
                Some((tree, true)) => tree.clone(),
                _ => self.parse(tree)?,
            };
            if is_installed(&tree, commit) {
                return Ok(None);
            }
            let report = self.step("build", &settings.for_package_code()).await;
            let report = serde_json::from_str(&report.map_err(PackageError::Build)?).ok();
            let report = report.filter(|it: &Report| self.wanted.at(&it.version).is_ok());
            let unreadable = || PackageError::Build(failure("it left no readable package"));
            Ok(Some((report.ok_or_else(unreadable)?, tree)))
        };
        let outcome = tokio::time::timeout(TIME, steps).await;
        outcome.unwrap_or(Err(PackageError::TimedOut(TIME))).map_err(|error| self.blame(error))
    }

    async fn fetch(&self, settings: &Settings) -> Result<String, PackageError> {
        self.step("fetch", settings).await.map_err(|failure| {
            let error = match settings.is_guarded() {
                true => PackageError::GuardedFetch(settings.scrub(&failure)),
                false => PackageError::Fetch(failure),
            };
            if self.locked.is_some() { PackageError::Locked(error.into()) } else { error }
        })
    }

    /// Reads the tree of a finished install. This installer's image must be that install.
    pub(super) async fn survey(&self) -> Result<Tree, PackageError> {
        self.parse(&self.look_up("survey", &Settings::default()).await?)
    }

    fn parse(&self, tree: &str) -> Result<Tree, PackageError> {
        let unreadable = || PackageError::Fetch(failure("its tree cannot be read"));
        Tree::parse(self.wanted.ecosystem(), tree).ok_or_else(unreadable)
    }

    /// The tree to install, and whether its hashes apply. A tree that was locked on another
    /// platform has other files, so only its versions apply.
    fn locked_tree(&self) -> Option<(&Tree, bool)> {
        let trees = &self.locked?.trees;
        let own = trees.get(&self.toolchain.platform(self.wanted.ecosystem()));
        own.map(|it| (it, it.has_hashes())).or(trees.values().next().map(|it| (it, false)))
    }

    /// Adds the hosts that were refused, since they are the likely cause.
    fn blame(&self, error: PackageError) -> PackageError {
        match self.reach.borrow().refusal() {
            Some(refusal) => PackageError::Refused(refusal, error.into()),
            None => error,
        }
    }

    async fn look_up(&self, function: &str, settings: &Settings) -> Result<String, PackageError> {
        let printed = tokio::time::timeout(LOOK_UP_TIME, self.step(function, settings)).await;
        let printed = printed.unwrap_or_else(|_| Err(failure("it did not answer in time")));
        printed.map_err(|failure| self.blame(PackageError::Fetch(settings.scrub(&failure))))
    }

    /// Records the hosts that were used or refused, and reports warnings. A refusal is reworded,
    /// because the provider's text would suggest a `network` line that includes the registries.
    fn note(&self, status: Status, settings: &Settings) {
        let mut reach = self.reach.borrow_mut();
        let line = match status {
            Status::Used(host) if !purser_net::allows(&settings.registries(), &host) => {
                reach.used.insert(settings.mask(&host));
                None
            }
            Status::Warning { refused: Some(host), .. } => {
                reach.refused.insert(settings.mask(&host)).then(|| reach.refusal()).flatten()
            }
            Status::Warning { text, .. } => Some(settings.mask(&text)),
            _ => None,
        };
        line.into_iter().for_each(|line| (self.progress)(Resolving::Output(line)));
    }

    /// The version or commit that an install would get now. Nothing is installed.
    pub(super) async fn newest(&self, settings: Settings) -> Result<String, PackageError> {
        let printed = self.look_up("newest", &settings).await?;
        let version = printed.trim();
        let is_version = self.wanted.at(version).is_ok_and(|it| it.version() == Some(version));
        let unknown = || PackageError::Fetch(failure("no version of it was found"));
        is_version.then(|| version.to_owned()).ok_or_else(unknown)
    }

    /// Runs one function of the script, and returns what it printed once its container is gone.
    async fn step(&self, function: &str, settings: &Settings) -> Result<String, Failure> {
        let message = Message::text(function.to_owned(), &self.script(function, settings));
        let (run, mut events) = self.provider.open(self.request(settings));
        let tags = Tags::run_client(Kind::Agent);
        let (mut printed, mut outcome) = (String::new(), None);
        let mut output = run.open(tags.request(Channel::Output, &[])).fuse();
        let mut reports = run.open(tags.request(Channel::Status, &[])).fuse();
        let mut checkpoint = pin!(Fuse::terminated());
        loop {
            let response = tokio::select! {
                biased;
                Some(line) = output.next() => {
                    let line = String::from_utf8_lossy(line.get(1..).unwrap_or_default());
                    (self.progress)(Resolving::Output(settings.mask(&line)));
                    continue;
                }
                Some(report) = reports.next() => {
                    let status = outcome::decode(&report).ok();
                    let status = status.and_then(|it| serde_json::from_slice(&it).ok());
                    status.into_iter().for_each(|status| self.note(status, settings));
                    continue;
                }
                _ = &mut checkpoint => {
                    run.open_in_order(tags.request(Channel::Stop, &[]));
                    continue;
                }
                response = events.next_response() => response,
            };
            let Some(response) = response else { break };
            match RunResponse::decode(Kind::Agent, &response) {
                Some(RunResponse::Running(_)) => {
                    run.open_in_order(tags.request(Channel::Enqueue, &json(&message)));
                }
                Some(RunResponse::Chunk(chunk)) => match serde_json::from_slice(&chunk) {
                    Ok(Chunk::AssistantTextContent { text }) if printed.len() < LONGEST_REPORT => {
                        printed += &text;
                    }
                    Ok(Chunk::Notification { is_fatal: true, message }) => {
                        outcome = Some(Err(message));
                    }
                    _ => {}
                },
                Some(RunResponse::Inactive(_)) => {
                    outcome.get_or_insert(Ok(()));
                    // The proxy sends the last lines of output before it answers this.
                    checkpoint.set(run.open(tags.request(Channel::Checkpoint, &[])).one().fuse());
                }
                Some(RunResponse::Error(error)) => outcome = Some(Err(Failure::decode(&error))),
                Some(RunResponse::Active) | None => {}
            }
        }
        outcome.unwrap_or_else(|| Err(failure("its container ended early"))).map(|()| printed)
    }

    fn request(&self, settings: &Settings) -> bytes::Bytes {
        let sandbox = Sandbox {
            name: Some("install".to_owned()),
            pids: Some(PIDS),
            network: self.reach.borrow().and(&settings.hosts),
            authorities: settings.authorities.iter().cloned().collect(),
            image: Some(ImageSource::Package(self.wanted.clone())),
            volumes: settings.paths().filter_map(|path| host_volume(path)).collect(),
            ..Sandbox::default()
        };
        let shell = ["sh", "-euc", r#"eval "$(cat)""#];
        let entry = json!({ "name": "install", "program": "command", "command": shell });
        let request = json!({
            "image": self.image, "template": "install", "memory": MEMORY, "disk": DISK,
            "arguments": { RESERVED_MEMBER: entry }, "sandbox": sandbox,
        });
        tagged_json(AGENTS_RUN, &request)
    }

    /// Builds the script that calls `function`. The function runs in the package's folder, and its
    /// arguments are the other packages to install. With `$guarded`, no code of a package may run.
    /// `$locked` is `hashes` or `versions` if that much of the tree in `/tmp/locked` applies.
    /// `fetch` prints a line with the commit, and the tree.
    fn script(&self, function: &str, settings: &Settings) -> String {
        let functions = match self.wanted.ecosystem() {
            Ecosystem::Npm => include_str!("npm.sh"),
            Ecosystem::Pypi => include_str!("pypi.sh"),
        };
        let (repository, folder) = match self.wanted.source() {
            Source::Git { url, folder } => (url.as_str(), folder.as_deref().unwrap_or(".")),
            Source::Registry(_) => ("", ""),
        };
        let (tree, locked) = match self.locked_tree() {
            Some((tree, true)) => (tree.text(), "hashes"),
            Some((tree, false)) => (tree.text(), "versions"),
            None => (String::new(), ""),
        };
        let inputs = [
            ("locked", locked),
            ("repository", repository),
            ("folder", folder),
            ("reference", self.wanted.version().unwrap_or("HEAD")),
            ("name", self.wanted.name()),
            ("requirement", &self.wanted.requirement()),
            ("interpreter", &self.toolchain.executable.to_string_lossy()),
            ("guarded", if settings.is_guarded() { "yes" } else { "" }),
        ]
        .map(|(name, value)| format!("{name}={}\n", quoted(value)));
        let variables =
            settings.variables.iter().map(|(name, it)| format!("export {name}={}\n", quoted(it)));
        let files = settings.files.iter().map(|(path, text)| (&**path, text));
        let files = files.chain([("/tmp/locked", &tree)]).map(|(path, text)| {
            format!("mkdir -p \"$(dirname {path})\"\nprintf %s {} >{path}\n", quoted(text))
        });
        let prelude: String = inputs.into_iter().chain(variables).chain(files).collect();
        let others: Vec<_> = self.wanted.others().iter().map(|it| quoted(it)).collect();
        let (git, others) = (include_str!("git.sh"), others.join(" "));
        format!("{prelude}{git}{functions}\ncd {}\n{function} {others}\n", package::FOLDER)
    }
}

fn failure(text: &str) -> Failure {
    Failure::new("image", text)
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
